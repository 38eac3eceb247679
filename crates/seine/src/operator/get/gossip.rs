//! Egress IPs, and the gossip that decides who holds them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use kube::ResourceExt;
use seine_api::crd;
use seine_api::query::{EgressIp, Member, Name, Request};
use serde::Serialize;

use super::unless_missing;
use crate::operator::Ending;
use crate::operator::api::Among;
use crate::operator::fleet::OnNode;
use crate::operator::output::{Table, or_blank, some};
use crate::operator::session::Session;

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Egress {
    /// `None` in a Pod that may not list the objects.
    name: Option<String>,
    address: Option<IpAddr>,
    pool: Option<String>,
    /// By their agents' own word, so several show a partition.
    held_by: Vec<String>,
    /// All that leave from the address.
    pods: Vec<Name>,
    problems: Vec<String>,
}

pub async fn egresses(session: &Session, name: Option<String>) -> Result<Ending> {
    let (addresses, ending) = session.of_agents::<EgressIp>(&Request::EgressIps).await?;
    let mut by_address = BTreeMap::<_, Egress>::new();
    for OnNode { node, item } in addresses {
        let egress = by_address.entry(item.address).or_default();
        egress.address = Some(item.address);
        egress.held_by.extend(item.held.then_some(node));
        egress.pods.extend(item.pods);
        egress.pods.sort();
        (egress.problems).extend(item.problem.filter(|it| !egress.problems.contains(it)));
    }
    let objects = async {
        session
            .api()
            .await?
            .list::<crd::Egress>(Among::default())
            .await
    };
    let objects = match objects.await {
        Err(_) if session.beside.is_some() => Vec::new(),
        objects => objects?,
    };
    let mut all = Vec::from_iter(objects.into_iter().map(|object| {
        let address = object.spec.egress_ip.parse().ok();
        let mut egress = address
            .and_then(|it| by_address.get(&it).cloned())
            .unwrap_or_default();
        let conditions = object.status.iter().flat_map(|it| &it.conditions);
        let mut complaints = conditions.filter(|it| it.status == "False");
        if egress.problems.is_empty() {
            egress
                .problems
                .extend(complaints.next().map(|it| it.message.clone()));
        }
        Egress {
            name: Some(object.name_any()),
            pool: Some(object.spec.external_ip_pool).filter(|it| !it.is_empty()),
            address,
            ..egress
        }
    }));
    by_address.retain(|address, _| all.iter().all(|it| it.address != Some(*address)));
    all.extend(by_address.into_values());
    all.retain(|it| name.is_none() || it.name == name);
    if let Some(namespace) = session.globals.namespace() {
        all.retain(|it| it.pods.iter().any(|pod| pod.namespace == namespace));
    }
    session.globals.output.list(&all, |all| {
        Table::of(
            &["NAME", "EGRESS IP", "POOL", "HELD BY", "PODS", "PROBLEM"],
            all,
            |table, it| {
                table.row(&[
                    &or_blank(it.name.as_ref()),
                    &or_blank(it.address),
                    &or_blank(it.pool.as_ref()),
                    &some(&it.held_by),
                    &some(&it.pods),
                    &it.problems.join("; "),
                ]);
            },
        )
    })?;
    Ok(unless_missing(ending, name.as_ref(), &all))
}

/// A member as these Nodes have it alike.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Seen {
    #[serde(flatten)]
    member: Member,
    seen_by: Vec<String>,
}

pub async fn members(session: &Session) -> Result<Ending> {
    let (members, ending) = session.of_agents::<Member>(&Request::Members).await?;
    let mut all = BTreeMap::new();
    for OnNode { node, item: member } in members {
        let (key, seen_by) = ((member.name.clone(), member.state), Vec::new());
        all.entry(key)
            .or_insert(Seen { member, seen_by })
            .seen_by
            .push(node);
    }
    session
        .globals
        .output
        .list(&Vec::from_iter(all.into_values()), |all| {
            Table::of(
                &["NODE", "IP", "STATUS", "SEEN BY"],
                all,
                |table, Seen { member, seen_by }| {
                    let state = format!("{:?}", member.state);
                    table.row(&[
                        &member.name,
                        &some(&member.addresses),
                        &state,
                        &some(seen_by),
                    ]);
                },
            )
        })?;
    Ok(ending)
}
