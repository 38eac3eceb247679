//! `seine version`.

use std::collections::BTreeMap;

use anyhow::Result;
use seine_api::query::Request;
use serde::Serialize;

use super::Ending;
use super::fleet::Role;
use super::output::{Table, complain, some};
use super::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// Only this command's, without asking a cluster
    #[arg(long)]
    client: bool,
}

#[derive(Serialize)]
struct Versions {
    client: &'static str,
    running: Vec<Running>,
}

#[derive(Serialize)]
struct Running {
    component: Role,
    version: String,
    nodes: Vec<String>,
}

async fn running(session: &Session) -> Result<(Vec<Running>, Ending)> {
    let programs = session.everyone().await?;
    let (versions, ending) = session
        .gather::<String>(&programs, &Request::Version)
        .await?;
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for (program, version) in versions {
        (nodes.entry((program.role, version)).or_default()).push(program.node.clone());
    }
    let running = nodes
        .into_iter()
        .map(|((component, version), nodes)| Running {
            component,
            version,
            nodes,
        });
    Ok((running.collect(), ending))
}

pub async fn run(session: &Session, args: &Args) -> Result<Ending> {
    let (running, ending) = match args.client {
        true => (Vec::new(), Ending::Fine),
        false => running(session).await.unwrap_or_else(|error| {
            complain(format_args!("{error:#}"));
            (Vec::new(), Ending::Incomplete)
        }),
    };
    let client = env!("CARGO_PKG_VERSION");
    session
        .globals
        .output
        .show(&Versions { client, running }, |versions| {
            let mut table = Table::new(&["COMPONENT", "VERSION", "NODES"]);
            table.row(&[&"client", &client, &""]);
            for it in &versions.running {
                table.row(&[&it.component.name(), &it.version, &some(&it.nodes)]);
            }
            table.to_string()
        })?;
    Ok(ending)
}
