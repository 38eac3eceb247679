//! A Node that has lost its kernel's state, and has no controller to ask.

use anyhow::{Result, ensure};
use seine_e2e::Setup::Tuned;
use seine_e2e::matrix::{Matrix, Outcome, Party, Port};
use seine_e2e::{
    AWAY, Arrivals, Cluster, HOME, Objects, PodSpec, Server, Stack, Suite, eventually, packet,
    repeating,
};
use serde_json::json;

use super::{is_saved, waiting_pod};
use crate::policy::dialler::{connects, dialling, has_dialled};

pub fn register(suite: &mut Suite) {
    suite.last(
        &[Tuned],
        a_rebooted_nodes_pods_are_isolated_or_wait_while_any_policy_exists,
    );
}

/// Default deny, but for one port to and from the backends. No policy selects those, so it is the
/// rebooted Node that judges.
fn default_deny(port: u16) -> String {
    format!(
        "
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{namespace: closed, name: default-deny}}
spec:
  podSelector: {{}}
  ingress:
  - from: &backends [{{namespaceSelector: {{}}, podSelector: {{matchLabels: {{app: backend}}}}}}]
    ports: [{{port: {port}}}]
  egress: [{{to: *backends, ports: [{{port: {port}}}]}}]"
    )
}

/// How many datagrams have reached a closed port of the sandbox since it was made.
fn strays(pod: &Stack) -> Result<u64> {
    Ok(pod.counter("UdpNoPorts")? + pod.counter("Udp6NoPorts")?)
}

fn a_rebooted_nodes_pods_are_isolated_or_wait_while_any_policy_exists(
    cluster: &Cluster,
) -> Result<()> {
    let (near, controllers) = (&cluster.near, cluster.controllers());
    let (allowed, forbidden) = (Server::start(near)?, Server::start(near)?);
    let servers = [&allowed, &forbidden];
    let dialler = |stem| dialling(PodSpec::new(stem, AWAY).in_namespace("closed"), &servers);
    let leaks = Arrivals::at(near, forbidden.port)?;
    let is_confined = |pod: &Stack| {
        has_dialled(pod, &servers)?;
        connects(pod, &allowed)?;
        let _server = Server::on_port(pod, allowed.port)?;
        let party = |name, stack| Party::new(name, stack);
        let inwards = Matrix {
            sources: vec![party("near", near), party("client", &cluster.client)],
            ..Matrix::among(&[party("pod", pod)], &[Port::Tcp(allowed.port)])
        };
        inwards.is(|path| Outcome::dropped_if(path.from("client")))?;
        leaks.none()
    };
    cluster.apply(&[
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "closed"}}),
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": "closed", "name": "default"}}),
    ])?;

    Objects::during(cluster, |objects| {
        objects.apply(&default_deny(allowed.port))?;
        let [old] = cluster.pods([dialler("survivor")])?;
        is_confined(&old)?;
        controllers.stop()?;
        is_saved(cluster, AWAY, "default-deny", true)?;

        let knock = || {
            for &from in &forbidden.addresses {
                let to = (old.address_for(from), forbidden.port).into();
                packet::send(near, to, &packet::udp(from, to, b"knock")?)?;
            }
            Ok(())
        };
        repeating(knock, || {
            cluster.lab.reboot(AWAY)?;
            let late = dialler("late");
            waiting_pod(cluster, &late, &["no controller answers"])?;
            let survivor = cluster.pod_in("closed", &old.name)?;
            assert_eq!(survivor.addresses, old.addresses);
            assert_eq!(
                cluster.pod(&cluster.far.name)?.addresses,
                cluster.far.addresses
            );
            is_confined(&survivor)?;

            cluster.kubectl(&format!("cordon {HOME}"))?;
            controllers.scale(1)?;
            assert_eq!(controllers.leader()?.node, AWAY);
            is_confined(&cluster.pod_in("closed", late.name())?)?;
            assert_eq!(strays(&survivor)?, 0);

            objects.clear()?;
            eventually("the knocks to arrive without the policy", || {
                ensure!(strays(&survivor)? > 0, "none has");
                Ok(())
            })
        })
    })?;

    is_saved(cluster, AWAY, "default-deny", false)?;
    controllers.stop()?;
    cluster.agent(AWAY).kill()?;
    let [free] = cluster.pods([dialler("free")])?;
    connects(&free, &forbidden)?;
    assert!(leaks.take_addresses()?.contains(&free.addresses[0]));
    Ok(())
}
