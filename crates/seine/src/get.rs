//! `seine get`: shows what the agent on this Node has installed.

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use clap::{Subcommand, ValueEnum};
use seine_agent::query::{self, NetworkPolicy, PolicyRule};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    resource: Resource,
    /// How to print it
    #[arg(
        short,
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "table"
    )]
    output: Output,
}

#[derive(Subcommand)]
enum Resource {
    /// The rules that apply to this Node's Pods, with their counters
    #[command(name = "networkpolicy", visible_aliases = ["networkpolicies", "netpol"])]
    NetworkPolicy,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Table,
    Json,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let Resource::NetworkPolicy = args.resource;
    let policies = query::network_policies(Path::new(query::SOCKET))?;
    let text = match args.output {
        Output::Table => table(&policies),
        Output::Json => serde_json::to_string_pretty(&policies)? + "\n",
    };
    match io::stdout().write_all(text.as_bytes()) {
        // The reader has seen enough, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

const HEADINGS: [&str; 7] = [
    "POLICY",
    "DIRECTION",
    "RULE",
    "ACTION",
    "CONNECTIONS",
    "PACKETS",
    "BYTES",
];

/// In characters. JSON has the whole name.
const LONGEST_RULE_NAME: usize = 100;

type Row = [String; HEADINGS.len()];

fn table(policies: &[NetworkPolicy]) -> String {
    let mut rows = vec![HEADINGS.map(str::to_owned)];
    for policy in policies {
        rows.extend(policy.rules.iter().map(|rule| row(policy, rule)));
    }
    let mut widths = [0; HEADINGS.len()];
    for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths[column] = widths[column].max(cell.chars().count());
    }
    let line = |row: &Row| {
        let cells = row.iter().zip(widths);
        let line = String::from_iter(cells.map(|(cell, width)| format!("{cell:width$}   ")));
        format!("{}\n", line.trim_end())
    };
    rows.iter().map(line).collect()
}

fn row(policy: &NetworkPolicy, rule: &PolicyRule) -> Row {
    let (kind, name) = (policy.kind.name(), &policy.name);
    [
        match &policy.namespace {
            Some(namespace) => format!("{kind}:{namespace}/{name}"),
            None => format!("{kind}:{name}"),
        },
        rule.direction.name().to_owned(),
        match &rule.name {
            // A rule's name is any text, and this goes to a terminal.
            Some(name) => name.escape_debug().take(LONGEST_RULE_NAME).collect(),
            None if rule.isolation => "<isolation>".to_owned(),
            None => "<none>".to_owned(),
        },
        rule.action.name().to_owned(),
        rule.connections.to_string(),
        rule.packets.to_string(),
        rule.bytes.to_string(),
    ]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_rule_is_one_aligned_row_whatever_its_name() {
        let rule = |name: Option<&str>, bytes: u64| {
            json!({
                "direction": "Egress", "name": name, "isolation": name.is_none(), "action": "Drop",
                "connections": 1, "packets": 2, "bytes": bytes,
            })
        };
        let policies = json!([
            {"kind": "K8sNetworkPolicy", "namespace": "shop", "name": "deny", "generation": 1,
             "rules": [rule(None, 120)]},
            {"kind": "AntreaClusterNetworkPolicy", "name": "a", "generation": 1,
             "rules": [rule(Some("x\ny"), 3)]},
        ]);
        let policies: Vec<_> = serde_json::from_value(policies).unwrap();
        let expected = r"
POLICY                         DIRECTION   RULE          ACTION   CONNECTIONS   PACKETS   BYTES
K8sNetworkPolicy:shop/deny     Egress      <isolation>   Drop     1             2         120
AntreaClusterNetworkPolicy:a   Egress      x\ny          Drop     1             2         3
";
        assert_eq!(table(&policies), expected.trim_start());
    }
}
