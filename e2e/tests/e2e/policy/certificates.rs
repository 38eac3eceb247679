//! The controllers renew their CA and certificates, and put back what is taken away.

use std::thread;

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::{Dual, Tuned};
use seine_e2e::{AWAY, Api, Caller, Cluster, Objects, Suite, eventually};

use super::progress::reaches;
use super::webhook::{MUTATING, POLICY, VALIDATING, answers, object};

pub fn register(suite: &mut Suite) {
    suite.alone(&[Dual], a_lost_ca_or_copy_of_it_is_put_right);
    suite
        .with_values(
            &[Tuned],
            &["controller.certificateLifetime=20s"],
            renewal_needs_no_restart_and_interrupts_nothing,
        )
        .extended();
}

/// Writes a policy with that priority, which takes both webhooks, and waits for both agents.
fn realize(cluster: &Cluster, objects: &Objects, priority: u32) -> Result<()> {
    let rest = "appliedTo: [{podSelector: {matchLabels: {app: backend}}}]";
    let spec = format!("priority: {priority}, {rest}, ingress: [{{action: Allow}}]");
    let policy = objects.submit(&object(POLICY, "renewed", &spec))?.remove(0);
    let expected = format!("Realized 2/2 at {}", policy.generation);
    reaches(cluster, &policy, &expected).map(drop)
}

/// The containers of every agent and controller.
fn containers(cluster: &Cluster) -> Result<String> {
    let ids = "--output=jsonpath={.items[*].status.containerStatuses[*].containerID}";
    let parts = "--selector=component in (seine-agent,seine-controller)";
    let get = ["get", "pods", "--namespace=kube-system", parts, ids];
    let ids = cluster.lab.kubectl().run(get)?;
    ensure!(ids.split(' ').count() == 4, "the containers are {ids}");
    Ok(ids)
}

/// A caller with the CAs that are published now, one of which each replica must sign with.
fn trusting_both(cluster: &Cluster) -> Result<Caller<'_>> {
    let (controllers, caller) = (cluster.lab.controllers()?, Caller::new(cluster)?);
    ensure!(controllers.len() == 2, "there are {controllers:?}");
    for controller in &controllers {
        caller.certificate(controller)?;
    }
    Ok(caller)
}

/// Fails unless the published CAs are all others than `old` trusts, and both replicas use them.
fn replaced(cluster: &Cluster, old: &Caller) -> Result<()> {
    let new = trusting_both(cluster)?;
    let mut kept = new.authorities;
    kept.retain(|ca| old.authorities.contains(ca));
    ensure!(kept.is_empty(), "an old CA is still published");
    for controller in cluster.lab.controllers()? {
        let stale = old.certificate(&controller).is_ok();
        ensure!(!stale, "{} signs with an old key", controller.pod);
    }
    Ok(())
}

/// Makes both agents dial again: one as a new process, and one that has only learnt the new CA.
fn reconnect(cluster: &Cluster) -> Result<()> {
    let controllers = cluster.controllers();
    let leader = controllers.leader()?;
    controllers.kill(&leader)?;
    cluster.agent(AWAY).kill()?;
    controllers.successor(&leader)?;
    Ok(cluster.lab.wait_ready()?)
}

fn renewal_needs_no_restart_and_interrupts_nothing(cluster: &Cluster) -> Result<()> {
    let started = containers(cluster)?;
    let old = eventually("a CA that signs", || trusting_both(cluster))?;
    Objects::during(cluster, |objects| {
        let api = Api::connect(cluster)?;
        let mut priorities = 1..;
        let mut edit = || realize(cluster, objects, priorities.next().context("no priority")?);
        thread::scope(|scope| {
            let renewal = scope.spawn(|| eventually("new CAs", || replaced(cluster, &old)));
            while !renewal.is_finished() {
                (0..5).try_for_each(|_| answers(&api))?;
                edit()?;
            }
            renewal.join().expect("the wait does not panic")
        })?;
        assert_eq!(containers(cluster)?, started);

        reconnect(cluster)?;
        edit()
    })
}

fn a_lost_ca_or_copy_of_it_is_put_right(cluster: &Cluster) -> Result<()> {
    let (started, old) = (containers(cluster)?, trusting_both(cluster)?);
    let api = Api::connect(cluster)?;

    cluster.kubectl("delete --namespace=kube-system --wait=false configmap/seine-ca")?;
    let copy = eventually("the ConfigMap to come back", || Caller::new(cluster))?;
    assert_eq!(copy.authorities, old.authorities);

    let bundle = |webhook| {
        let mut configuration = cluster.get(webhook)?;
        anyhow::Ok(configuration["webhooks"][0]["clientConfig"]["caBundle"].take())
    };
    for webhook in [MUTATING, VALIDATING] {
        let right = bundle(webhook)?;
        let clear = r#"[{"op":"remove","path":"/webhooks/0/clientConfig/caBundle"}]"#;
        cluster.kubectl(&format!("patch {webhook} --type=json --patch={clear}"))?;
        eventually(&format!("the caBundle of {webhook}"), || {
            ensure!(bundle(webhook)? == right, "it is not the one it had");
            Ok(())
        })?;
    }

    cluster.kubectl("delete --namespace=kube-system --wait=false secret/seine-ca")?;
    eventually("a new CA", || replaced(cluster, &old))?;
    eventually("admission under the new CA", || {
        (0..20).try_for_each(|_| answers(&api))
    })?;
    assert_eq!(containers(cluster)?, started);
    cluster.agent(AWAY).restart()?;
    Objects::during(cluster, |objects| realize(cluster, objects, 1))
}
