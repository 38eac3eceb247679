//! `seine get`: what the agents have installed.

mod flows;
mod gossip;
mod groups;
mod policies;
mod rows;

use anyhow::Result;
use clap::Subcommand;
use seine_api::query::{Request, Scope};
use serde::Serialize;

use super::session::Session;
use super::{Ending, Misuse};

#[derive(clap::Args)]
pub struct Named {
    /// Only the one of this name
    name: Option<String>,
}

#[derive(clap::Args)]
pub struct Sorted {
    /// Only the one of this name
    name: Option<String>,
    /// A field of the JSON, such as .name
    #[arg(long, value_name = "FIELD")]
    sort_by: Option<String>,
}

#[derive(Subcommand)]
pub enum Resource {
    /// Policies, with each rule's counters and the Nodes that lag
    #[command(name = "networkpolicy", visible_aliases = ["networkpolicies", "netpol"])]
    NetworkPolicy(policies::Args),
    /// The groups of Pods that rules apply to
    #[command(name = "appliedtogroup", visible_aliases = ["appliedtogroups", "atg"])]
    AppliedToGroup(Sorted),
    /// The groups of addresses that rules have as peers
    #[command(name = "addressgroup", visible_aliases = ["addressgroups", "ag"])]
    AddressGroup(Sorted),
    /// Pods' links and addresses
    #[command(name = "podinterface", visible_aliases = ["podinterfaces", "pi"])]
    PodInterface(Named),
    /// Each address and port of a Service, with the endpoints that Nodes choose from
    #[command(visible_aliases = ["services", "svc"])]
    Service(Named),
    /// Egress IPs, the Nodes that hold them and the Pods that use them
    #[command(visible_aliases = ["egresses", "eg"])]
    Egress(Named),
    /// The Nodes as the agents' gossip has them
    #[command(visible_alias = "ml")]
    Memberlist,
    /// The connections that the datapath tracks
    #[command(visible_aliases = ["connection", "conn"])]
    Connections {
        /// Only those of this Pod
        #[arg(short, long, value_name = "NAME")]
        pod: Option<String>,
    },
    /// The feature gates of the running programs
    #[command(name = "featuregates", visible_alias = "fg")]
    FeatureGates,
    /// The flows and groups of Open vSwitch
    #[command(name = "ovsflows", visible_alias = "of")]
    OvsFlows(flows::Args),
}

pub async fn run(session: &Session, resource: Resource) -> Result<Ending> {
    let scope = |name| scope(session, name);
    match resource {
        Resource::NetworkPolicy(args) => policies::policies(session, args).await,
        Resource::AppliedToGroup(args) => {
            groups::groups(session, Request::AppliedToGroups, args).await
        }
        Resource::AddressGroup(args) => groups::groups(session, Request::AddressGroups, args).await,
        Resource::PodInterface(Named { name }) => rows::interfaces(session, scope(name)).await,
        Resource::Service(Named { name }) => rows::services(session, scope(name)).await,
        Resource::Egress(Named { name }) => gossip::egresses(session, name).await,
        Resource::Memberlist => gossip::members(session).await,
        Resource::Connections { pod } => rows::connections(session, scope(pod)).await,
        Resource::FeatureGates => rows::gates(session).await,
        Resource::OvsFlows(args) => flows::run(session, args).await,
    }
}

/// From `-n` and a name, which may be `NAMESPACE/NAME`.
pub fn scope(session: &Session, name: Option<String>) -> Scope {
    match name.as_deref().and_then(|it| it.split_once('/')) {
        Some((namespace, name)) => Scope {
            namespace: Some(namespace.to_owned()),
            name: Some(name.to_owned()),
        },
        None => Scope {
            namespace: session.globals.namespace().map(str::to_owned),
            name,
        },
    }
}

/// That nothing has a name which was asked for is bad news. That a list is empty is not.
fn unless_missing<T>(ending: Ending, name: Option<&String>, found: &[T]) -> Ending {
    ending.max(Ending::bad_if(name.is_some() && found.is_empty()))
}

fn sort_by_field<T: Serialize>(all: &mut [T], field: Option<&str>) -> Result<()> {
    let Some(field) = field.filter(|it| !it.is_empty()) else {
        return Ok(());
    };
    let path = field.trim_matches(['{', '}']).trim_start_matches('.');
    // antctl's objects have their names there.
    let path = path
        .trim_start_matches("sourceRef.")
        .trim_start_matches("metadata.");
    let pointer = format!("/{}", path.replace('.', "/"));
    let value = |item: &T| serde_json::to_value(item).ok()?.pointer(&pointer).cloned();
    if !all.is_empty() && all.iter().all(|it| value(it).is_none()) {
        return Err(Misuse(format!("--sort-by: -o json has no field {field}")).into());
    }
    all.sort_by_cached_key(|item| {
        let value = value(item).unwrap_or_default();
        (value.as_f64().map(f64::to_bits), value.to_string())
    });
    Ok(())
}
