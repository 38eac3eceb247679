//! Endpoints that are shutting down, while a load balancer still sends to their Node.

use anyhow::Result;
use seine_e2e::Expected::{Refusal, Silence};
use seine_e2e::Setup::{Dual, Reference};
use seine_e2e::{Cluster, Endpoint, Expected, Exposed, HOME, Server, Suite, Survey};
use serde_json::json;

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Reference],
        a_terminating_endpoint_serves_while_no_ready_one_can,
    );
}

pub fn terminating(server: &Server, serving: bool) -> Endpoint<'_> {
    let conditions = json!({"ready": false, "serving": serving, "terminating": true});
    Endpoint::with(server, json!({"conditions": conditions}))
}

fn a_terminating_endpoint_serves_while_no_ready_one_can(cluster: &Cluster) -> Result<()> {
    let (home, outside) = (cluster.node(HOME)?, &cluster.outside);
    super::let_kube_proxy_refuse(cluster)?;
    let [near, far] = Server::group([&cluster.near, &cluster.far])?;
    let local = Exposed::load_balancer(cluster, json!({"externalTrafficPolicy": "Local"}))?;
    let spread = Exposed::load_balancer(cluster, json!({}))?;
    // What outside clients get under `Local`, and what all others get.
    let step = |label, endpoints: &[Endpoint], kept: Expected, others: Expected| {
        local.set_endpoints(endpoints)?;
        spread.set_endpoints(endpoints)?;
        let mut survey = Survey::of(&[&near, &far]);
        for (service, from_outside) in [(&local, &kept), (&spread, &others)] {
            for to in [&service.balancer, &service.at(&home)] {
                survey.row(label, outside, to, from_outside.clone());
            }
            survey.row(label, &home, &service.at(&home), others.clone());
            survey.row(label, &cluster.client, &service.balancer, others.clone());
        }
        survey.becomes()
    };
    let (to_near, to_far) = (|| Expected::answer(&near), || Expected::answer(&far));
    let kept = || Expected::seen_as(&near, &outside.addresses);

    step(
        "all terminate",
        &[terminating(&near, true)],
        kept(),
        to_near(),
    )?;
    let mut open = Vec::new();
    for &to in [&local.balancer, &spread.balancer].into_iter().flatten() {
        open.push(outside.connect(to)?);
    }
    let beside = |serving| [terminating(&near, serving), Endpoint::ready(&far)];
    step("another Node has one", &beside(true), kept(), to_far())?;
    step("it stops serving", &beside(false), Silence, to_far())?;
    step("all are gone", &[], Refusal, Refusal)?;
    Ok(open.iter().try_for_each(|open| open.echo(10_000))?)
}
