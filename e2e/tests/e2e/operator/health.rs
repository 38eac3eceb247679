//! `seine status`, `version`, `log-level` and `supportbundle`, the two kinds of Info, and Events.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::{Dual, Tuned};
use seine_e2e::{AWAY, Cluster, HOME, Objects, Server, Service, Suite, eventually, program};
use serde_json::{Value, json};

use super::has_line;
use crate::egress::objects::{Pods, egress, unserved_pool};
use crate::policy::webhook::without_validation;
use crate::policy::yaml::default_policy;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual],
        each_program_gives_its_release_gates_gossip_and_info,
    );
    suite.shared(&[Dual], a_support_bundle_has_logs_and_state_and_no_secret);
    suite.alone(
        &[Dual],
        a_silent_agent_shows_in_status_and_in_the_policy_that_it_lacks,
    );
    suite.alone(&[Dual], the_log_level_is_set_on_one_node_while_it_runs);
    suite
        .alone(&[Dual], what_needs_a_user_makes_an_event)
        .extended();
    suite
        .with_values(
            &[Tuned],
            &["logFormat=json"],
            logs_are_json_and_quiet_while_all_is_well,
        )
        .extended();
}

fn each_program_gives_its_release_gates_gossip_and_info(cluster: &Cluster) -> Result<()> {
    let versions = cluster.seine("version")?.ends(0)?;
    for component in ["agent", "controller"] {
        has_line(&versions, &format!("{component} {VERSION} {HOME},{AWAY}"))?;
    }
    let gates = cluster.seine("get featuregates")?.ends(0)?;
    for words in [
        "agent NodePortLocal Enabled",
        "controller AntreaPolicy Enabled",
        "agent BGPPolicy Unsupported",
    ] {
        has_line(&gates, words)?;
    }
    eventually("both to hear each other", || {
        has_line(
            &cluster.seine("get memberlist")?.ends(0)?,
            &format!("Alive {HOME},{AWAY}"),
        )
    })?;

    let leader = cluster.controllers().leader()?;
    eventually("both kinds of Info to be current", || {
        let agents = cluster.kubectl("get aai --output=wide")?;
        has_line(&agents, &format!("{AWAY} True"))?;
        has_line(&agents, &cluster.pod_cidrs(AWAY)?[0].to_string())?;
        let controller = cluster.kubectl("get aci antrea-controller --output=wide")?;
        has_line(&controller, &format!("{VERSION} {} 2", leader.node))
    })?;
    let owner = cluster.kubectl(&format!(
        "get aai {AWAY} --output=jsonpath={{.metadata.ownerReferences[0].uid}}"
    ))?;
    assert_eq!(
        cluster.get(&format!("node/{AWAY}"))?["metadata"]["uid"],
        owner.trim()
    );
    Ok(())
}

fn a_support_bundle_has_logs_and_state_and_no_secret(cluster: &Cluster) -> Result<()> {
    let planted = "a-secret-in-an-annotation-of-another-project";
    cluster.kubectl(&format!(
        "annotate --overwrite node {HOME} example.com/token={planted}"
    ))?;
    let folder = tempfile::tempdir()?;
    let line = format!(
        "supportbundle {HOME} --since 1h -d {}",
        folder.path().join("new").display()
    );
    let paths = cluster.seine(&line)?.ends(0)?;
    assert_eq!(paths.lines().count(), 4, "{paths}");
    let unpack = |path| program::run(Command::new("tar").args(["-xzOf", path]), "");
    let all = paths.lines().map(unpack).collect::<Result<String>>()?;
    let pod = format!(r#""name":"{}""#, cluster.client.name);
    for part in [
        "serving agents",
        "table inet seine",
        "seine_drops_total",
        "antrea-agent.conf",
        "kind: Tier",
        &pod,
    ] {
        ensure!(all.contains(part), "there is no {part:?}");
    }

    let mut secrets = vec![planted.to_owned()];
    for name in ["seine-ca", "seine-memberlist-keys"] {
        let template = "{{range .data}}{{.}} {{base64decode .}} {{end}}";
        let get = [
            "get",
            "secret",
            name,
            "--namespace=kube-system",
            "--output=go-template",
            "--template",
            template,
        ];
        secrets.push(cluster.lab.kubectl().run(get)?);
    }
    let root = format!(
        "/proc/{}/root/var/run/secrets",
        cluster.lab.agent_pid(HOME)?
    );
    for token in ["seine/token", "kubernetes.io/serviceaccount/token"] {
        secrets.push(fs::read_to_string(format!("{root}/{token}"))?);
    }
    for secret in &secrets {
        let long = Vec::from_iter(secret.split_whitespace().filter(|it| it.len() > 30));
        ensure!(
            !long.is_empty() && !long.iter().any(|it| all.contains(it)),
            "a secret is in it"
        );
    }
    Ok(())
}

fn a_silent_agent_shows_in_status_and_in_the_policy_that_it_lacks(cluster: &Cluster) -> Result<()> {
    let well = eventually("all to be well", || cluster.seine("status")?.ends(0))?;
    let datapath = format!("{:?}", cluster.datapath()).to_lowercase();
    has_line(
        &well,
        &format!("{AWAY} ready {VERSION} {datapath} connected"),
    )?;
    has_line(&well, &format!("leader {VERSION} 2"))?;
    Objects::during(cluster, |objects| {
        let spec = "  {priority: 1, appliedTo: [{podSelector: {matchLabels: {app: backend}}}], ingress: [{action: Allow}]}";
        cluster.agent(AWAY).freeze()?;
        objects.submit(&default_policy("lagging", spec))?;
        let status = cluster.start_seine("status --request-timeout 3s -o json")?;
        let listing = eventually("the lag to be named", || {
            let listing = cluster
                .seine(&format!("get networkpolicy lagging --node {HOME}"))?
                .ends(0)?;
            has_line(&listing, &format!("{AWAY}: its agent is")).map(|()| listing)
        })?;
        has_line(&listing, "AntreaNetworkPolicy:default/lagging Realizing")?;
        let status: String = std::iter::from_fn(|| status.next_line().ok()).collect();
        let status: Value = serde_json::from_str(&status)?;
        ensure!(
            status["healthy"] == false && status["agents"][0]["ready"] == true,
            "{status:#}"
        );
        has_line(
            &status["problems"].to_string(),
            &format!("{AWAY}: it did not answer in 3s"),
        )?;
        cluster.agent(AWAY).restart()
    })
}

fn the_log_level_is_set_on_one_node_while_it_runs(cluster: &Cluster) -> Result<()> {
    // A Pod's status lags behind an earlier test's kill.
    eventually("all to be well", || cluster.seine("status")?.ends(0))?;
    cluster
        .seine(&format!("log-level 4 --node {HOME} --component agent"))?
        .ends(0)?;
    let levels = cluster.seine("log-level")?.ends(0)?;
    assert_eq!(levels.matches("info").count(), 3, "{levels}");
    has_line(&levels, &format!("agent {HOME} debug"))?;
    let service = Service::of(cluster, &[&Server::start(&cluster.near)?])?;
    let written = format!("row=service {}", service.addresses[0]);
    eventually("a line at that level", || {
        has_line(&cluster.agent(HOME).log(), &written)
    })?;
    ensure!(!cluster.agent(AWAY).log().contains(&written));
    cluster
        .seine("log-level loud")?
        .complains(2, "use error, warn")?;
    cluster.seine("log-level info")?.ends(0).map(drop)
}

fn what_needs_a_user_makes_an_event(cluster: &Cluster) -> Result<()> {
    let shows = |object: &str, words: &str| {
        eventually(&format!("an Event on {object}"), || {
            let text = cluster.kubectl(&format!("describe {object}"))?;
            has_line(text.split_once("\nEvents:").context("no Events")?.1, words)
        })
    };
    Objects::during(cluster, |objects| {
        let spec = "  {priority: 1, appliedTo: [{podSelector: {matchLabels: {app: none}}}], egress: [{action: Drop, to: [{fqdn: a.example}]}]}";
        without_validation(cluster, || objects.submit(&default_policy("by-name", spec)))?;
        shows("annp by-name", "Warning NetworkPolicyInvalid")?;
        has_line(
            &cluster.seine("get networkpolicy by-name")?.ends(0)?,
            "spec.egress[0].to[0].fqdn",
        )?;
        has_line(
            &cluster.seine("status")?.ends(1)?,
            "policies that are Failed or Pending: 1",
        )?;

        let pool = unserved_pool("unserved", json!([{"cidr": "203.0.113.64/29"}]));
        let in_pool = |name, pool| egress(name, Pods::None, json!({"externalIPPool": pool}));
        objects.submit(
            &[
                pool,
                in_pool("lost", "absent"),
                in_pool("homeless", "unserved"),
            ]
            .concat(),
        )?;
        shows("egress lost", "Warning AllocationError")?;
        shows("egress homeless", "Warning AssignmentError")
    })?;

    cluster.controllers().stop()?;
    shows(&format!("node {HOME}"), "Warning ControllerUnreachable")?;
    let connected =
        "--output=jsonpath={.agentConditions[?(@.type=='ControllerConnectionUp')].status}";
    assert_eq!(
        cluster
            .kubectl(&format!("get aai {HOME} {connected}"))?
            .trim(),
        "False"
    );
    has_line(&cluster.seine("status")?.ends(1)?, "no controller leads")?;
    cluster.controllers().start()
}

fn logs_are_json_and_quiet_while_all_is_well(cluster: &Cluster) -> Result<()> {
    let logs = || {
        let logs = cluster.kubectl(
            "logs --namespace=kube-system --selector=component!=seine-ovs,app=seine --tail=-1",
        )?;
        // The Pods come in any order.
        std::collections::BTreeSet::from_iter(logs.lines())
            .into_iter()
            .map(|it| Ok(serde_json::from_str(it)?))
            .collect::<Result<Vec<Value>>>()
    };
    let beat = || {
        cluster.kubectl(&format!(
            "get aai {HOME} --output=jsonpath={{.agentConditions[0].lastHeartbeatTime}}"
        ))
    };
    let next_beat = || {
        let last = beat()?;
        seine_e2e::within(std::time::Duration::from_secs(120), "a heartbeat", || {
            ensure!(beat()? != last, "it is {last}");
            Ok(())
        })
    };
    next_beat()?;
    let before = logs()?;
    ensure!(
        before
            .iter()
            .any(|it| it["message"] == "starting" && it["version"] == VERSION),
        "{before:?}"
    );
    cluster.client.reaches(&Server::start(&cluster.far)?)?;
    cluster.seine("status")?.ends(0)?;
    next_beat()?;
    assert_eq!(logs()?, before);
    Ok(())
}
