//! The leader tells a Node's view to that Node's agent, and to nobody else.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use seine_api::protocol::{AGENT_ACCOUNT, TOKEN_AUDIENCE};
use seine_e2e::Setup::Dual;
use seine_e2e::{AWAY, Caller, Cluster, Grid, HOME, Suite};
use seine_lab::{Controller, Node};
use tonic::Code::{self, PermissionDenied, Unauthenticated, Unavailable};

use super::progress::reaches;
use super::yaml::closing;

pub fn register(suite: &mut Suite) {
    suite.shared(&[Dual], a_caller_without_the_nodes_own_token_gets_no_data);
    suite.shared(&[Dual], a_standby_turns_an_agent_away);
    suite.alone(&[Dual], an_agents_token_gets_its_own_nodes_view_alone);
}

/// Has the lab's API server issue one. `options` are those of `kubectl create token`.
pub fn token(cluster: &Cluster, account: &str, options: &str) -> Result<String> {
    let line = format!("create token --namespace=kube-system {account} {options}");
    Ok(cluster.kubectl(&line)?.trim().into())
}

fn bound_to(kind: &str, name: &str) -> String {
    format!("--bound-object-kind={kind} --bound-object-name={name}")
}

pub fn bound_to_agent(cluster: &Cluster, node: Node) -> Result<String> {
    let pod = cluster.kubectl(&format!(
        "get pods --namespace=kube-system --selector=component=seine-agent \
         --field-selector=spec.nodeName={node} --output=jsonpath={{.items[0].metadata.name}}"
    ))?;
    Ok(bound_to("Pod", &pod))
}

/// Such as kubelet gives to the agent on `node`.
pub fn agents_token(cluster: &Cluster, node: Node) -> Result<String> {
    let binding = bound_to_agent(cluster, node)?;
    let options = format!("--audience={TOKEN_AUDIENCE} {binding}");
    token(cluster, AGENT_ACCOUNT, &options)
}

/// Checks the answer to a request for the view of [`HOME`].
fn refuses(
    caller: &Caller,
    controller: &Controller,
    token: Option<&str>,
    (code, cause): (Code, &str),
) -> Result<()> {
    match caller.follow(controller, token, HOME)? {
        Err(status) if status.code() == code && status.message().contains(cause) => Ok(()),
        other => bail!("{code:?} with {cause:?} was due, not {other:?}"),
    }
}

fn a_caller_without_the_nodes_own_token_gets_no_data(cluster: &Cluster) -> Result<()> {
    let (caller, leader) = (Caller::new(cluster)?, cluster.controllers().leader()?);
    refuses(&caller, &leader, None, (Unauthenticated, "no bearer token"))?;

    // Each is wrong in one way only.
    let audience = format!("--audience={TOKEN_AUDIENCE}");
    let binding = bound_to_agent(cluster, HOME)?;
    let of_agent = |options: &str| token(cluster, AGENT_ACCOUNT, options);
    let mut controllers = cluster.lab.controllers()?.into_iter();
    let Some(neighbour) = controllers.find(|controller| controller.node == HOME) else {
        bail!("{HOME} has no controller");
    };
    let neighbours = format!("{audience} {}", bound_to("Pod", &neighbour.pod));
    let nodes = format!("{audience} {}", bound_to("Node", &HOME.to_string()));
    let invalid = (Unauthenticated, "not meant for the controller");
    let unbound = (PermissionDenied, "not bound to a Pod");
    for (token, refusal) in [
        ("garbage".into(), invalid),
        (of_agent(&binding)?, invalid),
        (of_agent(&format!("--audience=other {binding}"))?, invalid),
        (
            token(cluster, "seine-controller", &neighbours)?,
            (PermissionDenied, "ServiceAccount"),
        ),
        (of_agent(&audience)?, unbound),
        (of_agent(&nodes)?, unbound),
        (
            agents_token(cluster, AWAY)?,
            (PermissionDenied, "another Node"),
        ),
    ] {
        refuses(&caller, &leader, Some(&token), refusal)?;
    }
    Ok(())
}

fn a_standby_turns_an_agent_away(cluster: &Cluster) -> Result<()> {
    let (caller, standby) = (Caller::new(cluster)?, cluster.controllers().standby()?);
    let token = agents_token(cluster, HOME)?;
    let refusal = (Unavailable, "not the leader");
    refuses(&caller, &standby, Some(&token), refusal)
}

fn an_agents_token_gets_its_own_nodes_view_alone(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        let home = closing("x/home", "pod: a", 80);
        grid.apply(&(home + &closing("x/away", "pod: b", 80) + &closing("x/both", "", 80)))?;
        let (caller, leader) = (Caller::new(cluster)?, cluster.controllers().leader()?);
        let view = caller.follow(&leader, Some(&agents_token(cluster, AWAY)?), AWAY)??;

        let policies = view.policies.values().map(|policy| &*policy.name.name);
        assert_eq!(BTreeSet::from_iter(policies), ["away", "both"].into());
        // No rule has a peer, so the Node needs no other's addresses.
        assert!(view.members.is_empty(), "{:?}", view.members);
        let pods = view.pods.values();
        let pods = BTreeSet::from_iter(pods.map(|pod| format!("{}/{}", pod.namespace, pod.name)));
        for here in ["$x/b", "$y/a", &format!("default/{}", cluster.far.name)] {
            assert!(pods.contains(&grid.expand(here)), "{here}: {pods:?}");
        }
        let elsewhere = cluster.kubectl(&format!(
            "get pods --all-namespaces --field-selector=spec.nodeName={HOME} --no-headers \
             --output=custom-columns=:metadata.namespace,:metadata.name"
        ))?;
        assert!(elsewhere.contains(&cluster.near.name), "{elsewhere}");
        for row in elsewhere.lines() {
            let pod = Vec::from_iter(row.split_whitespace()).join("/");
            assert!(!pods.contains(&pod), "{AWAY} was told of {pod}");
        }

        // The agent, whose stream that replaced, comes back by itself.
        let edited = grid.apply(&closing("x/away", "pod: b", 81))?;
        reaches(cluster, &edited[0], "Realized 1/1 at 2").map(drop)
    })
}
