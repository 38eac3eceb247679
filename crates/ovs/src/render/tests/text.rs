//! Rendered parts as text, for snapshots.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

use crate::render::Part;

/// The groups, and the flows by table and priority. Open vSwitch must be able to parse them all.
pub fn text<'a>(parts: impl IntoIterator<Item = &'a Part>) -> String {
    let (mut groups, mut flows) = (Vec::new(), Vec::new());
    for part in parts {
        groups.extend(&part.groups);
        flows.extend(&part.flows);
    }
    flows.sort_by_key(|flow| (flow.table, !flow.priority, &flow.matches));
    flows.dedup();

    let (mut all_groups, mut all_flows) = (String::new(), String::new());
    for group in groups {
        parse(&["parse-group", &group.to_string()], "");
        writeln!(all_groups, "{group}").unwrap();
    }
    for flow in flows {
        writeln!(all_flows, "{flow}").unwrap();
    }
    parse(&["parse-flows", "-"], &all_flows);
    all_groups + &all_flows
}

/// It only warns of a field that it drops for lack of a prerequisite, so any complaint fails.
fn parse(arguments: &[&str], input: &str) {
    let mut child = Command::new("ovs-ofctl")
        .args(["-O", "OpenFlow15"])
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .expect("cannot run ovs-ofctl");
    // It stops reading at the first error, which the assertion shows.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success());
}
