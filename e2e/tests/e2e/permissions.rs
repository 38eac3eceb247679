//! The agent's ServiceAccount can do what the agent needs, and no more.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use seine_e2e::Setup::Dual;
use seine_e2e::{Cluster, Suite};
use serde_json::{Value, json};

pub fn register(suite: &mut Suite) {
    suite.shared(&[Dual], the_agent_may_only_list_and_watch_what_it_follows);
}

/// What the agent may do beyond what any ServiceAccount may, each as `VERB RESOURCE`, sorted.
pub fn of_agent(cluster: &Cluster) -> Result<Vec<String>> {
    let (agent, anyone) = (of(cluster, "seine-agent")?, of(cluster, "nobody")?);
    Ok(agent.difference(&anyone).cloned().collect())
}

fn of(cluster: &Cluster, account: &str) -> Result<BTreeSet<String>> {
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": "kube-system"},
    });
    let user = format!("--as=system:serviceaccount:kube-system:{account}");
    let create = [
        "create",
        &user,
        "--validate=false",
        "--filename=-",
        "--output=json",
    ];
    let answer = cluster
        .lab
        .kubectl()
        .run_with_input(create, &review.to_string())?;
    let answer: Value = serde_json::from_str(&answer)?;

    let mut allowed = BTreeSet::new();
    for (rules, objects) in [
        ("resourceRules", "resources"),
        ("nonResourceRules", "nonResourceURLs"),
    ] {
        for rule in answer["status"][rules].as_array().context("no rules")? {
            let list = |field: &str| serde_json::from_value::<Vec<String>>(rule[field].clone());
            for verb in list("verbs")? {
                allowed.extend(
                    list(objects)?
                        .iter()
                        .map(|object| format!("{verb} {object}")),
                );
            }
        }
    }
    Ok(allowed)
}

fn the_agent_may_only_list_and_watch_what_it_follows(cluster: &Cluster) -> Result<()> {
    let needed = [
        "list endpointslices",
        "list nodes",
        "list services",
        "watch endpointslices",
        "watch nodes",
        "watch services",
    ];
    assert_eq!(of_agent(cluster)?, needed);
    Ok(())
}
