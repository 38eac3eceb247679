//! What is refused, and with which words.

use anyhow::{Result, bail, ensure};
use seine_e2e::Setup::Egress;
use seine_e2e::{Admission, Api, Cluster, Objects, Suite};
use serde_json::{Value, json};

use super::objects::{Pods, egress, unserved_pool};
use crate::policy::webhook::refused;

pub fn register(suite: &mut Suite) {
    suite.with_policy(&[Egress], a_refusal_names_its_cause);
}

fn a_refusal_names_its_cause(cluster: &Cluster) -> Result<()> {
    let api = Api::connect(cluster)?;
    let range = |start: &str, end: &str| json!([{"start": start, "end": end}]);
    let pool = |ranges| unserved_pool("refused", ranges);
    let wish = |spec: Value| egress("refused", Pods::None, spec);
    let with_subnet = pool(json!([{"cidr": "198.19.41.0/24"}])).replace(
        r#""ipRanges""#,
        r#""subnetInfo":{"gateway":"198.19.41.1","prefixLength":24},"ipRanges""#,
    );
    let cases = [
        (pool(json!([{"cidr": "198.19.40.16/30"}])), "198.19.40.17"),
        (pool(range("198.19.40.20", "198.19.40.30")), "overlap"),
        (pool(range("198.19.41.9", "198.19.41.1")), "ipRanges[0]"),
        (
            pool(range("198.19.41.1", "fd5e:41::1")),
            "different IP families",
        ),
        (pool(json!([{"cidr": "junk"}])), "ipRanges[0]"),
        (with_subnet, "subnetInfo"),
        (
            wish(json!({"externalIPPool": "standing", "egressIP": "198.19.40.21"})),
            "198.19.40.21",
        ),
        (
            wish(json!({"externalIPPool": "standing", "egressIP": "198.19.40.15"})),
            "another Egress has",
        ),
        (wish(json!({"egressIP": "junk"})), "egressIP"),
        (wish(json!({})), "egressIP"),
        (
            wish(json!({"externalIPPool": "standing", "bandwidth": {"rate": "1M", "burst": "1M"}})),
            "bandwidth",
        ),
        (wish(json!({"egressIPs": ["198.19.40.11"]})), "egressIPs"),
        (
            wish(json!({"externalIPPools": ["standing"]})),
            "externalIPPools",
        ),
    ];
    Objects::during(cluster, |objects| {
        let standing = |start, end| objects.submit(&unserved_pool("standing", range(start, end)));
        standing("198.19.40.10", "198.19.40.20")?;
        let taken = json!({"externalIPPool": "standing", "egressIP": "198.19.40.15"});
        objects.submit(&egress("standing", Pods::None, taken))?;
        for (document, cause) in &cases {
            match api.dry_run(document)? {
                Admission::RefusedByCrd(message) | Admission::RefusedByWebhook(message) => {
                    ensure!(
                        message.contains(cause),
                        "{document}{message:?} lacks {cause:?}"
                    );
                }
                Admission::Admitted(_) => bail!("{document}was admitted"),
            }
        }
        for document in [
            pool(range("198.19.40.21", "198.19.40.30")),
            wish(json!({"externalIPPool": "standing", "egressIP": "198.19.40.20"})),
            wish(json!({"externalIPPool": "yet-to-come"})),
        ] {
            let answer = api.dry_run(&document)?;
            ensure!(
                matches!(answer, Admission::Admitted(_)),
                "{document}{answer:?}"
            );
        }
        refused(standing("198.19.40.11", "198.19.40.20"), "shrink")?;
        standing("198.19.40.5", "198.19.40.20").map(drop)
    })
}
