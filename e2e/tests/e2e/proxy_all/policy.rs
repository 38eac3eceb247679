//! Policy on what comes through node ports and load balancers.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use seine_e2e::Expected::Silence;
use seine_e2e::Setup::Dual;
use seine_e2e::{
    AWAY, Cluster, Expected, Exposed, HOME, Objects, PORT, PodSpec, Routed, Server, Suite, Survey,
    unique, with_port,
};
use serde_json::{Value, json};

use super::gateway;

pub fn register(suite: &mut Suite) {
    suite.with_policy(&[Dual], ingress_rules_judge_the_address_that_the_pod_sees);
    suite.with_policy(&[Dual], egress_rules_judge_the_endpoint_and_the_service);
}

/// An Antrea policy for the Pods with the label `app`.
fn policy(app: &str, direction: &str, rules: Value) -> String {
    let applied_to = json!([{"podSelector": {"matchLabels": {"app": app}}}]);
    let object = json!({
        "apiVersion": "crd.antrea.io/v1beta1",
        "kind": "NetworkPolicy",
        "metadata": {"namespace": "default", "name": app},
        "spec": {"priority": 1, "appliedTo": applied_to, direction: rules},
    });
    object.to_string()
}

fn blocks(addresses: &[IpAddr]) -> Vec<Value> {
    let block = |&address| json!({"ipBlock": {"cidr": IpNet::from(address)}});
    addresses.iter().map(block).collect()
}

fn ingress_rules_judge_the_address_that_the_pod_sees(cluster: &Cluster) -> Result<()> {
    let (home, away, outside) = (cluster.node(HOME)?, cluster.node(AWAY)?, &cluster.outside);
    let (app, gateway) = (unique("guarded"), gateway(cluster, HOME)?);
    let spec = |node| PodSpec::new("guarded", node).app(&app);
    let [here, there, pod] = cluster.pods([spec(HOME), spec(AWAY), PodSpec::new("pod", HOME)])?;
    let [here, there] = Server::group([&here, &there])?;
    let mut services = Vec::new();
    for (policy, server) in [("Cluster", &here), ("Cluster", &there), ("Local", &here)] {
        let service = Exposed::load_balancer(cluster, json!({"externalTrafficPolicy": policy}))?;
        service.set_servers(&[server])?;
        services.push((policy, service, server));
    }

    Objects::during(cluster, |objects| {
        for allowed in [&outside.addresses, &gateway, &pod.addresses] {
            let rules = json!([{"action": "Allow", "from": blocks(allowed)}, {"action": "Drop"}]);
            objects.apply(&policy(&app, "ingress", rules))?;
            let mut survey = Survey::of(&[&here, &there]);
            for (policy, service, server) in &services {
                let label = format!("{policy} to {}, allowing {}", server.name, allowed[0]);
                let judged =
                    |seen: &[IpAddr]| Expected::seen_as(server, seen).only_if(seen == allowed);
                let beyond = |own| judged(if *policy == "Local" { own } else { &gateway });
                let node_port = service.at(&home);
                survey.row(&label, &away, &node_port, beyond(&away.addresses));
                for to in [&node_port, &service.balancer] {
                    survey.row(&label, outside, to, beyond(&outside.addresses));
                    survey.row(&label, &pod, to, judged(&pod.addresses));
                    // A Node always reaches its own Pods.
                    let exempt = server.node == Some(HOME);
                    let admitted = exempt || *allowed == gateway;
                    survey.row(
                        &label,
                        &home,
                        to,
                        Expected::answer(server).only_if(admitted),
                    );
                }
            }
            survey.becomes()?;
        }
        Ok(())
    })
}

fn egress_rules_judge_the_endpoint_and_the_service(cluster: &Cluster) -> Result<()> {
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let (app, routed) = (unique("dialler"), Routed::to_home(cluster)?);
    let [pod] = cluster.pods([PodSpec::new("dialler", HOME).app(&app)])?;
    let [near, far] = Server::group([&cluster.near, &cluster.far])?;
    let mut services = Vec::new();
    for server in [&near, &near, &far] {
        let external = routed.fresh();
        let service = Exposed::load_balancer(cluster, json!({"externalIPs": external}))?;
        service.set_servers(&[server])?;
        let addresses = [
            service.addresses.clone(),
            service.at(&home),
            service.balancer.clone(),
            with_port(&external, PORT),
        ];
        services.push((service, addresses, server));
    }
    let first = json!([{"namespace": "default", "name": services[0].0.name}]);
    let (drop, peers) = (json!({"action": "Drop"}), blocks(&cluster.near.addresses));

    Objects::during(cluster, |objects| {
        for (label, rules, admitted) in [
            (
                "Drop toServices",
                json!([{"action": "Drop", "toServices": first}]),
                [false, true, true],
            ),
            (
                "Allow toServices",
                json!([{"action": "Allow", "toServices": first}, drop]),
                [true, false, false],
            ),
            (
                "Allow an endpoint",
                json!([{"action": "Allow", "to": peers}, drop]),
                [true, true, false],
            ),
        ] {
            objects.apply(&policy(&app, "egress", rules))?;
            let mut survey = Survey::of(&[&near, &far]);
            for ((service, addresses, server), admitted) in services.iter().zip(admitted) {
                for to in addresses {
                    survey.row(label, &pod, to, Expected::answer(server).only_if(admitted));
                }
                // Its own Node cannot know what another makes of this, and sees a Node's address.
                if label.starts_with("Allow") {
                    survey.row(label, &pod, &service.at(&away), Silence);
                }
            }
            survey.becomes()?;
        }
        Ok(())
    })
}
