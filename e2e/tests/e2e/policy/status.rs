//! Status says when a policy is in force, on how many Nodes, and is written only when that changes.

use std::thread;

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome::{self, Connected};
use seine_e2e::matrix::Path;
use seine_e2e::matrix::Port::Tcp;
use seine_e2e::{AWAY, Api, Cluster, Grid, HOME, Object, PodSpec, Suite, eventually};
use seine_lab::Controller;
use serde_json::{Value, json};

use super::progress::{line, reaches};
use super::yaml::{antrea_policy, closing, cluster_group, cluster_policy, group};

/// A leader renews its Lease every 1.5 s, so these outlast the 6 s for which a new one holds back.
const RENEWALS: usize = 5;
const WRITES: &str = "status_writes_total";

pub fn register(suite: &mut Suite) {
    suite.on_grid(&[Dual], the_counts_follow_pods_and_labels);
    suite.on_grid(&[Dual], every_generation_is_realized_whatever_it_changes);
    suite.on_grid(&[Dual], a_policy_that_is_made_again_starts_afresh);
    suite.on_grid(&[Dual], an_overwritten_status_is_repaired);
    suite.on_grid(
        &[Dual],
        a_policy_is_pending_while_its_group_can_leave_the_namespace,
    );
    suite.alone(&[Dual], an_edit_waits_for_a_stopped_agent_under_any_leader);
    suite.alone(&[Dual], a_deleted_node_leaves_the_counts);
    suite
        .alone(&[Dual], a_new_leader_writes_nothing_until_something_changes)
        .extended();
}

fn submit(grid: &Grid, text: &str) -> Result<Object> {
    let object = grid.objects.submit(&grid.expand(text))?.pop();
    object.context("nothing was applied")
}

/// Each pair has Pods, and the port of theirs that is closed.
fn closed(pairs: &[(&str, u16)]) -> impl Fn(&Path) -> Outcome {
    move |path| {
        let hits = |&(pods, port): &(&str, u16)| path.to(pods) && path.port == Tcp(port);
        Outcome::dropped_if(pairs.iter().any(hits))
    }
}

fn is_closed(grid: &Grid, pairs: &[(&str, u16)]) -> Result<()> {
    grid.matrix_on(&[Tcp(80), Tcp(81)]).is(closed(pairs))
}

fn the_counts_follow_pods_and_labels(grid: &Grid) -> Result<()> {
    let spec = "
        priority: 1
        appliedTo:
        - namespaceSelector: {matchLabels: {grid: $grid, counted: here}}
        - namespaceSelector: {matchLabels: {grid: $grid}}
          podSelector: {matchLabels: {counted: here}}
        ingress: [{action: Drop, ports: [{port: 80}]}]";
    let policy = submit(grid, &cluster_policy("counted", spec))?;
    let spans = |nodes: u8| {
        let expected = format!("Realized {nodes}/{nodes} at 1");
        reaches(grid.cluster, &policy, &expected)
    };
    let realizable = &spans(0)?["status"]["conditions"][0];
    assert_eq!(realizable["type"], "Realizable");
    assert_eq!(realizable["status"], "True");

    // Two Pods on one Node.
    grid.kubectl("label namespace/$z counted=here")?;
    spans(1)?;
    is_closed(grid, &[("z/*", 80)])?;
    grid.kubectl("label --namespace=$x pod/b counted=here")?;
    spans(2)?;
    is_closed(grid, &[("z/* x/b", 80)])?;
    grid.kubectl("label --namespace=$x pod/b counted-")?;
    spans(1)?;

    let pod = PodSpec::new("counted", AWAY).in_namespace(&grid.expand("$z"));
    let [pod] = grid.cluster.pods([pod])?;
    spans(2)?;
    grid.kubectl(&format!("delete --namespace=$z pod/{}", pod.name))?;
    spans(1)?;
    grid.kubectl("label namespace/$z counted-")?;
    spans(0).map(drop)
}

fn every_generation_is_realized_whatever_it_changes(grid: &Grid) -> Result<()> {
    let policy = submit(grid, &closing("x/edited", "", 80))?;
    reaches(grid.cluster, &policy, "Realized 2/2 at 1")?;

    let same_pods = json!({"matchExpressions": [{"key": "pod", "operator": "Exists"}]});
    let no_pods = json!({"matchLabels": {"pod": "none"}});
    let harmless = [
        // The first gives the Nodes the very rules that they have.
        json!({"tier": "Application"}),
        json!({"priority": 2}),
        json!({"appliedTo": [{"podSelector": same_pods}]}),
        json!({"egress": [{"action": "Drop", "to": [{"podSelector": no_pods}]}]}),
    ];
    let edit = |spec, generation| {
        let patch = json!({"spec": spec});
        grid.cluster.patch(&policy.to_string(), &patch)?;
        let expected = format!("Realized 2/2 at {generation}");
        reaches(grid.cluster, &policy, &expected)
    };
    for (spec, generation) in harmless.into_iter().zip(2..) {
        edit(spec, generation)?;
    }
    is_closed(grid, &[("x/*", 80)])?;

    edit(json!({"ingress": [], "egress": []}), 6)?;
    is_closed(grid, &[])
}

fn a_policy_that_is_made_again_starts_afresh(grid: &Grid) -> Result<()> {
    let policy = submit(grid, &closing("x/again", "", 80))?;
    reaches(grid.cluster, &policy, "Realized 2/2 at 1")?;

    // One command deletes and creates, so that the controller may see both at once.
    let replace = |text: &str| {
        let words = "replace --force --wait=false --validate=false --filename=-".split(' ');
        let kubectl = grid.cluster.lab.kubectl();
        kubectl.run_with_input(words, &grid.expand(text))
    };
    replace(&closing("x/again", "", 81))?;
    reaches(grid.cluster, &policy, "Realized 2/2 at 1")?;
    is_closed(grid, &[("x/*", 81)])?;

    replace(&closing("x/again", "pod: a", 80))?;
    reaches(grid.cluster, &policy, "Realized 1/1 at 1")?;
    let matrix = grid.matrix_on(&[Tcp(80), Tcp(81)]);
    matrix.becomes(closed(&[("x/a", 80)]))
}

fn an_overwritten_status_is_repaired(grid: &Grid) -> Result<()> {
    let members = group("x/repaired", "  podSelector: {}");
    let objects = grid.apply(&(closing("x/repaired", "", 80) + &members))?;
    let [policy, members] = [&objects[0], &objects[1]];
    let wrong = |kind| json!({"conditions": [{"type": kind, "status": "False"}]});
    let status = |object: &Object| {
        let mut status = grid.cluster.get(&object.to_string())?["status"].take();
        if let Some(time) = status.pointer_mut("/conditions/0/lastTransitionTime") {
            time.take();
        }
        anyhow::Ok(status)
    };
    for (object, overwritten) in [
        (policy, json!({"phase": "Failed"})),
        (policy, json!({"currentNodesRealized": 7})),
        (policy, json!({"observedGeneration": 9})),
        (policy, wrong("Realizable")),
        (policy, Value::Null),
        (members, wrong("GroupMembersComputed")),
        (members, Value::Null),
    ] {
        let right = status(object)?;
        let patch = json!({"status": overwritten});
        let answer = grid.kubectl(&format!(
            "patch {object} --subresource=status --type=merge --patch={patch}"
        ))?;
        ensure!(!answer.contains("no change"), "{patch}: {answer}");
        eventually(&format!("{patch} to be undone"), || {
            let status = status(object)?;
            ensure!(status == right, "it has {status}");
            Ok(())
        })?;
    }
    Ok(())
}

const FAR_REACHING: &str = "  namespaceSelector: {matchLabels: {grid: $grid}}";
const ON_GROUP: &str = "  {priority: 1, appliedTo: [{group: subjects}], ingress: [{action: Drop}]}";

fn a_policy_is_pending_while_its_group_can_leave_the_namespace(grid: &Grid) -> Result<()> {
    grid.apply(&group("x/subjects", FAR_REACHING))?;
    let policy = submit(grid, &antrea_policy("x/pending", ON_GROUP))?;
    let stored = reaches(grid.cluster, &policy, "Pending 0/0 at 1")?;
    let condition = &stored["status"]["conditions"][0];
    assert_eq!(condition["type"], "Realizable");
    assert_eq!(condition["status"], "False");
    let reason = "NetworkPolicyAppliedToUnsupportedGroup";
    assert_eq!(condition["reason"], reason);
    let message = condition["message"].to_string();
    assert!(message.contains("subjects"), "{message}");
    // Once this is in, so is whatever the Nodes were told of the other.
    grid.apply(&closing("y/later", "pod: a", 82))?;
    grid.apply(&closing("z/later", "", 82))?;
    grid.matrix().is(|_| Connected)?;

    grid.apply(&group("x/subjects", "  podSelector: {}"))?;
    let stored = reaches(grid.cluster, &policy, "Realized 2/2 at 1")?;
    assert_eq!(stored["status"]["conditions"][0]["status"], "True");
    grid.matrix().is(|path| Outcome::dropped_if(path.to("x/*")))
}

fn metric(cluster: &Cluster, controller: &Controller, name: &str) -> Result<u64> {
    let pod = format!(
        "/api/v1/namespaces/kube-system/pods/https:{}:10349",
        controller.pod
    );
    let page = cluster.kubectl(&format!("get --raw {pod}/proxy/metrics"))?;
    let series = format!("seine_controller_{name} ");
    let value = page.lines().find_map(|line| line.strip_prefix(&series));
    Ok(value.with_context(|| format!("no {series}"))?.parse()?)
}

/// Deletes the leader's Pod, and waits until the standby serves that many agents. Returns a way to
/// count the statuses that it has tried to write since.
fn change_leader(cluster: &Cluster, agents: u64) -> Result<impl Fn() -> Result<u64>> {
    let controllers = cluster.controllers();
    let (old, standby) = (controllers.leader()?, controllers.standby()?);
    // It may have led before.
    let earlier = metric(cluster, &standby, WRITES)?;
    let delete = "delete --namespace=kube-system --wait=false pod";
    cluster.kubectl(&format!("{delete} {}", old.pod))?;
    assert_eq!(controllers.successor(&old)?, standby);
    eventually("the agents to follow", || {
        let following = metric(cluster, &standby, "agents")?;
        ensure!(following == agents, "{following} do");
        Ok(())
    })?;
    Ok(move || Ok(metric(cluster, &standby, WRITES)? - earlier))
}

/// Waits until a new leader no longer defers to what it found written.
fn outlast_grace(cluster: &Cluster) -> Result<()> {
    let mut seen = Vec::new();
    eventually("the leader to renew its Lease", || {
        let mut lease = cluster.get("--namespace=kube-system lease/seine-controller")?;
        seen.push(lease["spec"]["renewTime"].take());
        seen.dedup();
        ensure!(seen.len() > RENEWALS, "it was renewed at {seen:?}");
        Ok(())
    })
}

fn stored(cluster: &Cluster, objects: &[Object]) -> Result<Vec<Value>> {
    let get = |object: &Object| cluster.get(&object.to_string());
    objects.iter().map(get).collect()
}

fn an_edit_waits_for_a_stopped_agent_under_any_leader(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        let untouched = closing("x/untouched", "", 82);
        let first = closing("x/moved", "", 80) + &closing("y/narrowed", "", 80) + &untouched;
        let policies = grid.apply(&first)?;
        let (moved, narrowed) = (&policies[0], &policies[1]);
        let before = stored(cluster, &policies)?;

        let agent = cluster.agent(AWAY);
        agent.freeze()?;
        submit(grid, &closing("x/moved", "", 81))?;
        // This takes the stopped Node out of the span, with the old rule still in its kernel.
        submit(grid, &closing("y/narrowed", "pod: b", 80))?;
        reaches(cluster, moved, "Realizing 1/2 at 2")?;
        reaches(cluster, narrowed, "Realizing 1/1 at 2")?;
        is_closed(grid, &[("x/a", 81), ("x/b y/*", 80)])?;

        let waiting = stored(cluster, &policies)?;
        assert_eq!(waiting[2], before[2]);
        let writes = change_leader(cluster, 1)?;
        outlast_grace(cluster)?;
        assert_eq!(stored(cluster, &policies)?, waiting);
        assert_eq!(writes()?, 0);
        let api = Api::connect(cluster)?;
        for old in &before[..2] {
            let lines = Vec::from_iter(api.versions_since(old)?.iter().map(line));
            let early = |line: &String| line.starts_with("Realized") && line.ends_with("at 2");
            ensure!(!lines.iter().any(early), "{lines:?}");
        }

        // The probes follow the status, not the agent's return.
        thread::scope(|scope| {
            let restart = scope.spawn(|| agent.restart());
            reaches(cluster, moved, "Realized 2/2 at 2")?;
            reaches(cluster, narrowed, "Realized 1/1 at 2")?;
            is_closed(grid, &[("x/*", 81), ("y/b", 80)])?;
            restart.join().expect("a restart does not panic")
        })
    })?;
    Ok(cluster.lab.wait_ready()?)
}

fn a_deleted_node_leaves_the_counts(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        let policy = submit(grid, &closing("x/spread", "", 80))?;
        reaches(cluster, &policy, "Realized 2/2 at 1")?;

        // A machine that is gone for good: its objects are there, and no agent ever reports.
        let node = submit(
            grid,
            "---\n{apiVersion: v1, kind: Node, metadata: {name: lost}}",
        )?;
        grid.kubectl(
            r#"run stranded --namespace=$x --image=none
            --overrides={"spec":{"nodeName":"lost","serviceAccountName":"a"}}"#,
        )?;
        reaches(cluster, &policy, "Realizing 2/3 at 1")?;
        grid.objects.delete(&node)?;
        reaches(cluster, &policy, "Realized 2/2 at 1")?;
        // This fails if Kubernetes collected the Pod, which would have shrunk the span too.
        grid.kubectl("delete --force --namespace=$x pod/stranded")
            .map(drop)
    })
}

fn a_new_leader_writes_nothing_until_something_changes(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        let of_all_sorts = [
            closing("x/both", "", 80),
            closing("z/one", "", 82),
            closing("z/none", "pod: none", 82),
            cluster_group("kept", FAR_REACHING),
            group("y/subjects", FAR_REACHING),
        ];
        let mut objects = grid.apply(&of_all_sorts.concat())?;
        let pending = submit(grid, &antrea_policy("y/pending", ON_GROUP))?;
        reaches(cluster, &pending, "Pending 0/0 at 1")?;
        objects.push(pending);
        let before = stored(cluster, &objects)?;

        let writes = change_leader(cluster, 2)?;
        // None of these changes a status.
        grid.kubectl("label --namespace=$x pod/a noise=some")?;
        grid.kubectl("label --namespace=$x pod/a noise-")?;
        cluster.agent(HOME).kill()?;
        outlast_grace(cluster)?;
        cluster.lab.wait_ready()?;
        assert_eq!(stored(cluster, &objects)?, before);
        // A write of the same status would leave the resourceVersion alone.
        assert_eq!(writes()?, 0);

        let edited = submit(grid, &closing("x/both", "", 81))?;
        reaches(cluster, &edited, "Realized 2/2 at 2")?;
        is_closed(grid, &[("x/*", 81)])?;
        assert_ne!(writes()?, 0);
        Ok(())
    })
}
