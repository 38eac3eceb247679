//! Pods' links, Services, connections and feature gates.

use std::collections::BTreeMap;

use anyhow::Result;
use seine_api::query::{
    Connection, FeatureGate, GateStatus, PodInterface, Request, Scope, ServicePort,
};
use serde::Serialize;

use super::unless_missing;
use crate::operator::fleet::{AT_ONCE, Role};
use crate::operator::output::{Table, or_blank, some};
use crate::operator::session::Session;
use crate::operator::{Ending, Misuse, words};

pub async fn interfaces(session: &Session, scope: Scope) -> Result<Ending> {
    let (mut all, ending) = session
        .of_agents::<PodInterface>(&Request::PodInterfaces)
        .await?;
    all.retain(|it| scope.holds(it.item.pod.as_ref()));
    all.sort_by(|a, b| a.item.pod.cmp(&b.item.pod));
    session.globals.output.list(&all, |all| {
        let headings = [
            "NAMESPACE",
            "NAME",
            "NODE",
            "INTERFACE",
            "IP",
            "MAC",
            "STATE",
        ];
        Table::of(&headings, all, |table, it| {
            let pod = it.item.pod.as_ref();
            table.row(&[
                &or_blank(pod.map(|it| &it.namespace)),
                &or_blank(pod.map(|it| &it.name)),
                &it.node,
                &it.item.interface,
                &some(&it.item.addresses),
                &it.item.mac,
                &if it.item.isolated { "isolated" } else { "open" },
            ]);
        })
    })?;
    Ok(unless_missing(ending, scope.name.as_ref(), &all))
}

/// A row that these Nodes have alike.
#[derive(Serialize)]
struct Shared<'a> {
    #[serde(flatten)]
    port: ServicePort,
    nodes: Vec<&'a str>,
}

pub async fn services(session: &Session, scope: Scope) -> Result<Ending> {
    let request = Request::Services {
        scope: scope.clone(),
    };
    let agents = session.agents().await?;
    let mut variants = BTreeMap::<_, Vec<Shared>>::new();
    let mut merge = |node, port: ServicePort| {
        let key = (
            port.service.clone(),
            port.exposure,
            port.address,
            port.protocol,
        );
        let variants = variants.entry(key).or_default();
        match variants.iter_mut().find(|it| it.port == port) {
            Some(same) => same.nodes.push(node),
            None => variants.push(Shared {
                port,
                nodes: vec![node],
            }),
        }
    };
    let ending = session
        .fold(&agents, &request, |agent, port| merge(&*agent.node, port))
        .await?;
    for variants in variants.values_mut() {
        variants.iter_mut().for_each(|it| it.nodes.sort());
        variants.sort_by_key(|it| it.nodes[0]);
    }
    let all = Vec::from_iter(variants.into_values().flatten());
    session.globals.output.list(&all, |all| {
        let headings = [
            "NAMESPACE",
            "NAME",
            "TYPE",
            "ADDRESS",
            "ENDPOINTS",
            "NODES",
            "NOTE",
        ];
        Table::of(&headings, all, |table, Shared { port, nodes }| {
            let local = port.local_endpoints.as_ref().map(|it| match it.is_empty() {
                true => "outside clients get none".to_owned(),
                false => format!("outside clients get {}", some(it)),
            });
            let affinity = port.affinity_seconds.map(|it| format!("affinity {it}s"));
            let notes = Vec::from_iter(port.error.iter().cloned().chain(local).chain(affinity));
            table.row(&[
                &port.service.namespace,
                &port.service.name,
                &words::exposure(port.exposure),
                &format!("{}/{}", port.address, port.protocol),
                &some(&port.endpoints),
                &some(nodes),
                &notes.join("; "),
            ]);
        })
    })?;
    Ok(unless_missing(ending, scope.name.as_ref(), &all))
}

pub async fn connections(session: &Session, scope: Scope) -> Result<Ending> {
    let is_whole = scope.namespace.is_none() && scope.name.is_none();
    if is_whole && session.agents().await?.len() > AT_ONCE {
        let message =
            format!("there are more than {AT_ONCE} Nodes; choose with --node, -n or --pod");
        return Err(Misuse(message).into());
    }
    let (mut all, ending) = session
        .of_agents::<Connection>(&Request::Connections { scope })
        .await?;
    // An agent names its own Pods only.
    if session.beside.is_none() && !all.is_empty() {
        let agents = session.agents().await?;
        let answers = session
            .ask_each::<PodInterface>(&agents, &Request::PodInterfaces)
            .await?;
        let mut pods = BTreeMap::new();
        for link in answers
            .into_iter()
            .flat_map(|(_, links)| links.unwrap_or_default())
        {
            pods.extend(link.addresses.into_iter().map(|it| (it, link.pod.clone())));
        }
        for parties in all.iter_mut().map(|it| &mut it.item.parties) {
            for end in [&mut parties.source, &mut parties.destination] {
                end.pod = end
                    .pod
                    .take()
                    .or_else(|| pods.get(&end.address.ip())?.clone());
            }
        }
    }
    all.sort_by_cached_key(|it| (it.node.clone(), it.item.parties.source.address));
    session.globals.output.list(&all, |all| {
        #[rustfmt::skip]
        let headings = ["NODE", "PROTOCOL", "SOURCE", "SERVICE", "DESTINATION", "SEEN AS", "STATE", "EXPIRES"];
        Table::of(&headings, all, |table, it| {
            let parties = &it.item.parties;
            table.row(&[
                &it.node,
                &words::protocol(parties.protocol),
                &words::end(&parties.source),
                &words::service(parties),
                &words::end(&parties.destination),
                &or_blank(it.item.seen_as.map(words::address)),
                &format!("{:?}", it.item.state),
                &format!("{}s", it.item.expires_in_seconds),
            ]);
        })
    })?;
    Ok(ending)
}

#[derive(Serialize)]
struct Gate {
    component: Role,
    name: String,
    status: GateStatus,
    nodes: Vec<String>,
}

pub async fn gates(session: &Session) -> Result<Ending> {
    let programs = session.everyone().await?;
    let (gates, ending) = session
        .gather::<FeatureGate>(&programs, &Request::FeatureGates)
        .await?;
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for (program, gate) in gates {
        let key = (program.role, gate.status, gate.name);
        nodes.entry(key).or_default().push(program.node.clone());
    }
    let gates = nodes
        .into_iter()
        .map(|((component, status, name), nodes)| Gate {
            component,
            name,
            status,
            nodes,
        });
    session
        .globals
        .output
        .list(&Vec::from_iter(gates), |gates| {
            Table::of(
                &["COMPONENT", "FEATUREGATE", "STATUS", "NODES"],
                gates,
                |table, it| {
                    let status = format!("{:?}", it.status);
                    table.row(&[&it.component.name(), &it.name, &status, &some(&it.nodes)]);
                },
            )
        })?;
    Ok(ending)
}
