//! The groups in policies' rules.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use seine_api::query::{Group, PolicyRef, Request};
use serde::Serialize;

use super::{Sorted, sort_by_field, unless_missing};
use crate::operator::Ending;
use crate::operator::fleet::OnNode;
use crate::operator::output::{Table, some};
use crate::operator::session::Session;

#[derive(Default, Serialize)]
struct Merged {
    name: String,
    members: BTreeSet<String>,
    policies: BTreeSet<PolicyRef>,
    nodes: Vec<String>,
}

pub async fn groups(session: &Session, request: Request, args: Sorted) -> Result<Ending> {
    let (groups, ending) = session.of_agents::<Group>(&request).await?;
    let mut all = BTreeMap::<_, Merged>::new();
    for OnNode { node, item } in groups {
        let merged = all.entry(item.name.clone()).or_default();
        merged.name = item.name;
        merged.members.extend(item.members);
        merged.policies.extend(item.policies);
        merged.nodes.push(node);
    }
    let (mut all, namespace) = (
        Vec::from_iter(all.into_values()),
        session.globals.namespace(),
    );
    all.retain(|it| {
        args.name.as_ref().is_none_or(|name| *name == it.name)
            && (namespace.is_none()
                || it
                    .policies
                    .iter()
                    .any(|it| it.namespace.as_deref() == namespace))
    });
    sort_by_field(&mut all, args.sort_by.as_deref())?;
    session.globals.output.list(&all, |all| {
        Table::of(
            &["NAME", "MEMBERS", "POLICIES", "NODES"],
            all,
            |table, it| {
                table.row(&[
                    &it.name,
                    &some(&it.members),
                    &some(&it.policies),
                    &some(&it.nodes),
                ]);
            },
        )
    })?;
    Ok(unless_missing(ending, args.name.as_ref(), &all))
}
