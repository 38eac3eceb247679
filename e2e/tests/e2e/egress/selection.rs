//! Which Pods leave from which address.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use seine_e2e::Setup::Egress;
use seine_e2e::{Arrivals, Cluster, PodSpec, Server, Suite, eventually};
use seine_lab::Node;
use serde_json::json;

use super::objects::{Pods, egress};
use super::pool::Pool;
use super::sources::{comes_to_leave_from, leaves_from, node_addresses, pods_everywhere};
use crate::policy::dialler::dialling;

pub fn register(suite: &mut Suite) {
    suite.with_policy(
        &[Egress],
        the_first_packets_of_thirty_pods_carry_the_egress_ip,
    );
    suite.with_policy(&[Egress], the_older_egress_wins_and_labels_are_followed);
}

fn the_first_packets_of_thirty_pods_carry_the_egress_ip(cluster: &Cluster) -> Result<()> {
    const PODS: u8 = 30;
    let server = Server::start(&cluster.outside)?;
    Pool::during(cluster, json!({}), |pool| {
        let egress = pool.egress(Pods::App("newcomer"))?;
        egress.owners()?;
        let arrivals = Arrivals::at(&cluster.outside, server.port)?;
        let pods = (0..PODS).map(|index| {
            let pod = PodSpec::new("newcomer", Node(1 + index % 3)).app("newcomer");
            dialling(pod, &[&server]).object().clone()
        });
        cluster.apply(&Vec::from_iter(pods))?;

        let mut seen = BTreeSet::new();
        let list = format!("ss -HOtn state established sport = :{}", server.port);
        let connected = eventually("every Pod to connect", || {
            seen.append(&mut arrivals.take_addresses()?);
            let open = cluster.outside.run(&list)?.lines().count();
            ensure!(
                open == usize::from(PODS) * server.addresses.len(),
                "{open} connections are open"
            );
            Ok(())
        });
        seen.append(&mut arrivals.take_addresses()?);
        assert_eq!(Vec::from_iter(seen), egress.addresses);
        connected
    })
}

fn the_older_egress_wins_and_labels_are_followed(cluster: &Cluster) -> Result<()> {
    let server = Server::start(&cluster.outside)?;
    let to = &server.addresses;
    Pool::during(cluster, json!({}), |pool| {
        let older = pool.egress(Pods::App("rival"))?;
        let created = |name: &str| {
            let egress = cluster.get(&format!("egress/{name}"))?;
            anyhow::Ok(egress["metadata"]["creationTimestamp"].to_string())
        };
        let first = created(&older.names[0])?;
        // Creation times are whole seconds. This name would win a tie.
        let (name, address) = ("a-younger", pool.block.next(to[0].ip())?);
        let spec = json!({"externalIPPool": pool.name, "egressIP": address});
        eventually("a later second", || {
            cluster.kubectl(&format!("delete egress --ignore-not-found {name}"))?;
            pool.objects
                .apply(&egress(name, Pods::None, spec.clone()))?;
            ensure!(created(name)? > first, "it is still {first}");
            Ok(())
        })?;
        pool.objects
            .apply(&egress(name, Pods::App("rival"), spec))?;
        older.owners()?;

        // A Pod starts only once its Node has heard of it, and so of all that came before.
        let pods = pods_everywhere(cluster, "rival")?;
        for pod in &pods {
            leaves_from(pod, to, &older.addresses)?;
        }
        older.delete()?;
        for pod in &pods {
            // The younger has only IPv4.
            let sources = [address, node_addresses(cluster, pod)?[1]];
            comes_to_leave_from(pod, to, &sources)?;
        }
        older.comes_to_be_held_by(&[])?;

        let [pod, ..] = &pods;
        let label = |app| cluster.kubectl(&format!("label --overwrite pod {} app={app}", pod.name));
        label("other")?;
        comes_to_leave_from(pod, to, &node_addresses(cluster, pod)?)?;
        label("rival")?;
        comes_to_leave_from(pod, &to[..1], &[address])
    })
}
