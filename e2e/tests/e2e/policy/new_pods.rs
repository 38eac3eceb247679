//! A Pod's very first packet obeys its own policies, and those of the Pod that it dials.

use std::{array, fs};

use anyhow::{Result, ensure};
use seine_e2e::Setup::Dual;
use seine_e2e::{Arrivals, Cluster, HOME, Objects, PodSpec, Server, Suite, eventually};

use super::dialler::{connects_at_first_try, dialling, has_dialled};
use super::yaml::default_policy;

pub fn register(suite: &mut Suite) {
    suite.alone(
        &[Dual],
        the_first_packets_of_thirty_pods_and_a_static_one_obey,
    );
}

fn the_first_packets_of_thirty_pods_and_a_static_one_obey(cluster: &Cluster) -> Result<()> {
    let far = &cluster.far;
    let servers = [
        Server::start(far)?,
        Server::start(far)?,
        Server::start(far)?,
    ];
    // `forbidden` is denied by the client's Node alone, and `shunned` by the server's.
    let [allowed, forbidden, shunned] = &servers;
    let servers = servers.each_ref();
    let dialler = |app| dialling(PodSpec::new("dialler", HOME).app(app), &servers);
    let denied = [
        Arrivals::at(far, forbidden.port)?,
        Arrivals::at(far, shunned.port)?,
    ];

    let [witness] = cluster.pods([dialler("witness")])?;
    for server in servers {
        connects_at_first_try(&witness, server)?;
    }
    cluster.kubectl(&format!("delete pod {}", witness.name))?;
    for arrivals in &denied {
        assert!(arrivals.take_addresses()?.iter().eq(&witness.addresses));
    }

    let (open, shut) = (allowed.port, shunned.port);
    let egress = format!(
        "
        priority: 1
        appliedTo: [{{podSelector: {{matchLabels: {{app: newcomer}}}}}}]
        egress:
        - {{action: Allow, ports: [{{port: {open}}}, {{port: {shut}}}]}}
        - {{action: Drop}}"
    );
    let ingress = format!(
        "
        priority: 1
        appliedTo: [{{podSelector: {{matchLabels: {{app: backend}}}}}}]
        ingress:
        - action: Allow
          from: &newcomers [{{podSelector: {{matchLabels: {{app: newcomer}}}}}}]
          ports: [{{port: {open}}}]
        - {{action: Drop, ports: [{{port: {open}}}]}}
        - {{action: Drop, from: *newcomers, ports: [{{port: {shut}}}]}}"
    );
    let manifests = cluster
        .lab
        .node_root(HOME)?
        .join("etc/kubernetes/manifests");
    let manifest = manifests.join("newcomer.json");
    Objects::during(cluster, |objects| {
        objects
            .apply(&(default_policy("egress", &egress) + &default_policy("ingress", &ingress)))?;
        let unmanaged = dialler("newcomer");
        // kubelet ignores a name that starts with a dot, and so never reads half of the file.
        fs::write(manifests.join(".new"), unmanaged.object().to_string())?;
        fs::rename(manifests.join(".new"), &manifest)?;
        let mut pods = Vec::from(cluster.pods::<30>(array::from_fn(|_| dialler("newcomer")))?);
        pods.push(cluster.pod(&format!("{}-{HOME}", unmanaged.name()))?);

        for pod in &pods {
            has_dialled(pod, &servers)?;
            connects_at_first_try(pod, allowed)?;
        }
        denied.iter().try_for_each(Arrivals::none)
    })?;

    fs::remove_file(manifest)?;
    cluster.kubectl("delete pods --selector=app=newcomer --wait=false")?;
    eventually("the Pods to go", || {
        let left = cluster.kubectl("get pods --selector=app=newcomer --output=name")?;
        ensure!(left.is_empty(), "{} are left", left.lines().count());
        Ok(())
    })
}
