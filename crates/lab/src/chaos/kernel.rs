//! All that Seine has put in a Node's kernel, as lines that can be compared.
//!
//! Counters and connections are left out, and so are the numbers that an agent picks freely.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use serde_json::Value;

use super::census::items;
use crate::component::{Component, Components};
use crate::error::Context;
use crate::usage::Process;
use crate::{Datapath, Error, Lab, Node, Result, api, process, tools};

/// By part, such as `links`. A line can be there more than once.
pub type Snapshot = BTreeMap<String, Vec<String>>;

pub const BPFFS: &str = "sys/fs/bpf";
/// The maps that packets write, and the one that only counts policy's commits.
const PASSING_MAPS: [&str; 13] = [
    "affinities",
    "connections",
    "cursors",
    "datagrams",
    "drops",
    "events",
    "flows",
    "fragments",
    "handovers",
    "log_budget",
    "policy_state",
    "sightings",
    "watch_budget",
];

/// Fails until the Node's agent is ready, and has written all that it wants.
pub fn require_caught_up(lab: &Lab, node: Node) -> Result<()> {
    let components = Components::fetch(lab)?;
    let port = components
        .on(Component::Agent, node)
        .map_or(0, |it| it.api_port as u16);
    let get = |path: &str| {
        let answer = lab.namespace(node)?.run(|| {
            let (mut stream, mut answer) = (
                TcpStream::connect((Ipv4Addr::LOCALHOST, port))?,
                String::new(),
            );
            stream.set_read_timeout(Some(api::TIMEOUT))?;
            stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
            stream.read_to_string(&mut answer).map(|_| answer)
        });
        answer?.could_not(format_args!("ask the agent on {node}"))
    };
    let (ready, metrics) = (get("/readyz")?, get("/metrics")?);
    let is_behind = |line: &&str| {
        line.starts_with("seine_rows_dirty") && !line.ends_with(" 0")
            || *line == "seine_controller_connected 0"
    };
    let unready = Some(&*ready).filter(|it| it.split(' ').nth(1) != Some("200"));
    match unready.or(metrics.lines().find(is_behind)) {
        Some(why) => Err(Error::Failed(format!("the agent on {node} says {why}"))),
        None => Ok(()),
    }
}

pub fn run_on(lab: &Lab, node: Node, line: &str) -> Result<String> {
    let mut words = line.split(' ');
    let mut command = tools::command(words.next().unwrap_or_default())?;
    command
        .args(words)
        .env("OVS_RUNDIR", lab.node_root(node)?.join("run/seine/ovs"));
    lab.namespace(node)?
        .run(|| process::run(&mut command, ""))?
}

fn json_of(lab: &Lab, node: Node, line: &str) -> Result<Value> {
    serde_json::from_str(&run_on(lab, node, line)?).could_not(format_args!("parse `{line}`"))
}

pub fn snapshot(lab: &Lab, node: Node) -> Result<Snapshot> {
    let mut all = Snapshot::new();
    let mut add = |part: &str, line: String| all.entry(part.to_owned()).or_default().push(line);
    for link in items(&json_of(lab, node, "ip -json address")?) {
        let name = &link["ifname"];
        add(
            "links",
            format!("{name} {} {}", link["mtu"], link["operstate"]),
        );
        items(&link["addr_info"])
            .for_each(|it| add("addresses", format!("{name} {}", it["local"])));
    }
    for family in ["-4", "-6"] {
        let routes = run_on(
            lab,
            node,
            &format!("ip {family} route show proto {ROUTE_PROTOCOL}"),
        )?;
        routes.lines().for_each(|it| add("routes", it.to_owned()));
    }
    for port in Process(lab.agent_pid(node)?).served_ports()? {
        add("ports", port);
    }
    for object in items(&json_of(lab, node, "nft --json list table inet seine")?["nftables"]) {
        nftables(object, &mut add);
    }
    match lab.options.datapath {
        Datapath::Ebpf => maps(lab, node, &mut add)?,
        Datapath::Ovs => flows(lab, node, &mut add)?,
    }
    all.values_mut().for_each(|lines| lines.sort());
    Ok(all)
}

pub const ROUTE_PROTOCOL: u8 = 94;

fn nftables(object: &Value, add: &mut impl FnMut(&str, String)) {
    let Some((kind, mut body)) = object
        .as_object()
        .and_then(|it| it.clone().into_iter().next())
    else {
        return;
    };
    let name = body["name"].as_str().unwrap_or_default().to_owned();
    let elements = body.as_object_mut().and_then(|it| it.remove("elem"));
    body["handle"] = Value::Null;
    if kind != "counter" && kind != "metainfo" {
        add("nftables", format!("{kind} {body}"));
    }
    let is_passing = ["revision", "digest", "stuck"]
        .iter()
        .any(|it| name.contains(it));
    for element in items(&elements.unwrap_or_default()).filter(|_| !is_passing) {
        // Each of these has an Egress IP's mark first.
        let element = match name.rsplit_once('_').map_or("", |(stem, _)| stem) {
            "egress" => &Value::Null,
            "egress_sources" => &element[1],
            "egress_pairs" => &element["concat"][1],
            _ => element,
        };
        add(&format!("the set {name}"), element.to_string());
    }
}

fn maps(lab: &Lab, node: Node, add: &mut impl FnMut(&str, String)) -> Result<()> {
    let bpffs = lab.node_root(node)?.join(BPFFS);
    let maps = seine_ebpf::list_pinned(&bpffs, |name| !PASSING_MAPS.contains(&name));
    for (name, entries) in maps.could_not("read the eBPF maps")? {
        add("pins", name.clone());
        for mut entry in entries {
            entry.retain(|path, _| {
                let is_free = [".revision", ".epoch", ".before"]
                    .iter()
                    .any(|it| path.ends_with(it));
                !is_free && (name != "rule_counts" || path == "key")
            });
            if let Some(mark) = entry.get_mut("value.mark") {
                *mark = vec![mark.iter().any(|it| *it != 0).into()];
            }
            let fields = entry.iter().map(|(path, bytes)| {
                format!(
                    "{path}={}",
                    String::from_iter(bytes.iter().map(|it| format!("{it:02x}")))
                )
            });
            add(&format!("the map {name}"), Vec::from_iter(fields).join(" "));
        }
    }
    Ok(())
}

fn flows(lab: &Lab, node: Node, add: &mut impl FnMut(&str, String)) -> Result<()> {
    let ask = |what: &str| {
        run_on(
            lab,
            node,
            &format!("ovs-ofctl -O OpenFlow15 --no-stats --no-names {what} br-int"),
        )
    };
    for (table, flow) in super::flows::comparable(&ask("dump-flows")?) {
        add(&format!("the table {table}"), flow);
    }
    for group in ask("dump-groups")?
        .lines()
        .filter(|it| it.contains("group_id"))
    {
        add("groups", group.trim().to_owned());
    }
    Ok(())
}

/// What one has more often than the other, with `-` for `old` and `+` for `new`.
pub fn differences(old: &Snapshot, new: &Snapshot) -> Vec<String> {
    let mut balance = BTreeMap::<_, i32>::new();
    for (snapshot, weight) in [(old, -1), (new, 1)] {
        for (part, lines) in snapshot {
            (lines.iter()).for_each(|line| *balance.entry((part, line)).or_default() += weight);
        }
    }
    let uneven = balance.into_iter().filter(|(_, count)| *count != 0);
    let describe = |((part, line), count): (_, i32)| format!("{count:+} in {part}: {line}");
    uneven.map(describe).collect()
}
