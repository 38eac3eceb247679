//! The files in `examples/egress`, unchanged, on the Pods and Nodes that they name.

use std::fs;
use std::net::IpAddr;

use anyhow::Result;
use seine_e2e::Setup::Egress;
use seine_e2e::{AWAY, Cluster, HOME, Objects, PodSpec, Server, Suite, eventually};

use super::objects::allocated;
use super::sources::{comes_to_leave_from, leaves_from};
use super::{THIRD, link};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/egress");

pub fn register(suite: &mut Suite) {
    suite.with_policy(&[Egress], each_does_what_it_says);
}

fn each_does_what_it_says(cluster: &Cluster) -> Result<()> {
    let files = fs::read_dir(FOLDER)?.map(|entry| Ok(entry?.file_name()));
    let mut files = files.collect::<Result<Vec<_>>>()?;
    files.sort();
    assert_eq!(files, ["dual-stack.yaml", "pool.yaml", "static.yaml"]);

    let server = Server::start(&cluster.outside)?;
    let to = &server.addresses;
    cluster.kubectl(&format!("label node {THIRD} network-role=egress-gateway"))?;
    cluster.kubectl("create namespace shop")?;
    eventually("a ServiceAccount", || {
        cluster.get("--namespace=shop serviceaccount/default")
    })?;
    Objects::during(cluster, |objects| {
        for file in &files {
            objects.apply(&fs::read_to_string(format!("{FOLDER}/{}", file.display()))?)?;
        }
        let pod = |app| PodSpec::new(app, HOME).app(app);
        let [payments, elsewhere, mail, reports] = cluster.pods([
            pod("payments").in_namespace("shop"),
            pod("payments"),
            pod("mail"),
            pod("reports"),
        ])?;

        let address = allocated(cluster, "payments")?;
        comes_to_leave_from(&payments, &to[..1], &[address])?;
        assert_eq!(link::holders(cluster, address)?, [THIRD]);
        leaves_from(&elsewhere, to, &cluster.lab.addresses(HOME)?)?;
        let both: [IpAddr; 2] = ["198.18.0.247".parse()?, "fd5e:0:0:18::247".parse()?];
        comes_to_leave_from(&mail, to, &both)?;
        comes_to_leave_from(&reports, &to[..1], &cluster.lab.addresses(AWAY)?[..1])?;

        let row = cluster.kubectl("get egress payments --no-headers")?;
        let cells = Vec::from_iter(row.split_whitespace());
        assert!(
            cells.contains(&&*address.to_string()) && cells.contains(&"node3"),
            "{row}"
        );
        Ok(())
    })
}
