//! `seine status`.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use seine_api::query::{AgentStatus, ControllerStatus, Request};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Ending;
use super::api::{Among, code_of, resource};
use super::fleet::{Program, Role};
use super::output::{Table, clean, or_blank, some};
use super::session::Session;

/// With more Nodes than this, the table has only those that are not well.
const SCREENFUL: usize = 30;

#[derive(Serialize)]
pub struct Status {
    pub healthy: bool,
    controllers: Vec<Entry<ControllerStatus>>,
    pub agents: Vec<Entry<AgentStatus>>,
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub struct Entry<T> {
    pub node: String,
    pod: Option<String>,
    #[serde(flatten)]
    pub status: Option<T>,
    /// Why there is no status.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

async fn entries<T: DeserializeOwned + 'static>(
    session: &Session,
    programs: &[Program],
) -> Result<Vec<Entry<T>>> {
    let answers = session.ask_each(programs, &Request::Status).await?;
    let entries = answers.into_iter().map(|(program, answer)| Entry {
        node: program.node.clone(),
        pod: program.pod.as_ref().map(ResourceExt::name_any),
        error: answer.as_ref().err().map(|error| format!("{error:#}")),
        status: answer.ok().and_then(|mut one| one.pop()),
    });
    Ok(entries.collect())
}

/// None for a caller who may not list them.
async fn nodes_without_agent(session: &Session, agents: &[Program]) -> Result<Vec<String>> {
    if session.beside.is_some() || !session.globals.nodes.is_empty() {
        return Ok(Vec::new());
    }
    let mut names = Vec::new();
    let mut note = |node: serde_json::Value| {
        names.extend(node["metadata"]["name"].as_str().map(str::to_owned))
    };
    let (api, nodes) = (session.api().await?, resource::<Node>());
    match api.visit(&nodes, Among::default(), &mut note).await {
        Err(error) if code_of(&error) != Some(403) => return Err(error),
        _ => {}
    }
    names.retain(|name| agents.binary_search_by(|it| it.node.cmp(name)).is_err());
    Ok(names)
}

pub async fn gather(session: &Session) -> Result<Status> {
    let agents = session.programs(Role::Agent).await?;
    let controllers = session.all_programs(Role::Controller).await?;
    if agents.is_empty() && controllers.is_empty() {
        bail!(session.not_installed().await?);
    }
    let bare = nodes_without_agent(session, &agents).await?;
    let (mut agents, controllers): (Vec<Entry<AgentStatus>>, Vec<Entry<ControllerStatus>>) =
        tokio::try_join!(entries(session, &agents), entries(session, &controllers))?;
    agents.extend(bare.into_iter().map(|node| {
        Entry {
            node,
            pod: None,
            status: None,
            error: Some(
                "it has no agent's Pod: see agent.nodeSelector and the DaemonSet seine-agent"
                    .to_owned(),
            ),
        }
    }));

    let mut problems = Vec::new();
    let mut statuses = controllers.iter().filter_map(|it| it.status.as_ref());
    match statuses.find(|it| it.leading) {
        None if session.beside.is_none() => {
            problems.push("no controller leads, so changes of policy and Egress wait".to_owned());
        }
        Some(leader) if leader.failed + leader.pending > 0 => problems.push(format!(
            "policies that are Failed or Pending: {}. `seine get networkpolicy` says why",
            leader.failed + leader.pending
        )),
        _ => {}
    }
    for controller in &controllers {
        let name = controller.pod.as_ref().unwrap_or(&controller.node);
        problems.extend(
            controller
                .error
                .iter()
                .map(|error| format!("{name}: {error}")),
        );
    }
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for agent in &agents {
        let own = agent.status.iter().flat_map(|it| &it.problems);
        for problem in agent.error.iter().chain(own.map(|it| &it.message)) {
            nodes.entry(problem).or_default().push(&agent.node);
        }
    }
    problems.extend(
        nodes
            .iter()
            .map(|(problem, nodes)| format!("{}: {problem}", some(nodes))),
    );
    Ok(Status {
        healthy: problems.is_empty(),
        controllers,
        agents,
        problems,
    })
}

pub async fn run(session: &Session) -> Result<Ending> {
    let status = gather(session).await?;
    session.globals.output.show(&status, text)?;
    Ok(Ending::bad_if(!status.healthy))
}

fn add_agent(table: &mut Table, entry: &Entry<AgentStatus>) {
    let Some(it) = &entry.status else {
        let state = if entry.pod.is_some() {
            "no answer"
        } else {
            "missing"
        };
        return table.row(&[&entry.node, &state]);
    };
    let fullest = it.tables.iter().rev().max_by_key(|table| table.percent());
    table.row(&[
        &entry.node,
        &if it.ready { "ready" } else { "not ready" },
        &it.version,
        &format!(
            "{}{}",
            it.datapath,
            if it.datapath_up { "" } else { " (down)" }
        ),
        &if it.controller_connected {
            "connected"
        } else {
            "disconnected"
        },
        &match it.gossip {
            None => "off".to_owned(),
            Some(it) if it.known == 0 => "starting".to_owned(),
            Some(it) => format!("{}/{} alive", it.alive, it.known),
        },
        &it.pods,
        &it.policies,
        &or_blank(fullest.map(|it| format!("{} {}%", it.name, it.percent()))),
    ]);
}

fn add_controller(table: &mut Table, entry: &Entry<ControllerStatus>) {
    let pod = or_blank(entry.pod.as_ref());
    let Some(it) = &entry.status else {
        return table.row(&[&pod, &entry.node, &"no answer"]);
    };
    let role = if it.leading { "leader" } else { "standby" };
    let unrealized = it.realizing + it.pending + it.failed;
    table.row(&[
        &pod,
        &entry.node,
        &role,
        &it.version,
        &it.agents,
        &it.policies,
        &unrealized,
    ]);
}

fn text(status: &Status) -> String {
    let mut parts = Vec::new();
    if !status.controllers.is_empty() {
        let headings = [
            "CONTROLLER",
            "NODE",
            "ROLE",
            "VERSION",
            "AGENTS",
            "POLICIES",
            "NOT REALIZED",
        ];
        parts.push(Table::of(&headings, &status.controllers, add_controller).to_string());
    }
    let is_well =
        |it: &Entry<AgentStatus>| it.status.as_ref().is_some_and(|it| it.problems.is_empty());
    let count = status.agents.len();
    let shown = status
        .agents
        .iter()
        .filter(|it| count <= SCREENFUL || !is_well(it));
    let shown = Vec::from_iter(shown.take(SCREENFUL));
    if !shown.is_empty() {
        #[rustfmt::skip]
        let headings = ["NODE", "AGENT", "VERSION", "DATAPATH", "CONTROLLER", "GOSSIP", "PODS", "POLICIES", "FULLEST TABLE"];
        parts.push(Table::of(&headings, shown.iter().copied(), add_agent).to_string());
    }
    if shown.len() < count {
        let well = status.agents.iter().filter(|it| is_well(it)).count();
        parts.push(format!(
            "{well} of {count} Nodes are well. See any with --node NAME, or all with -o yaml.\n"
        ));
    }
    let mut problems = match status.problems.len() {
        0 => "No problems.\n".to_owned(),
        count => format!("Problems ({count}):\n"),
    };
    for problem in status.problems.iter().take(SCREENFUL) {
        let _ = writeln!(problems, "  {}", clean(problem));
    }
    parts.push(problems);
    parts.join("\n")
}
