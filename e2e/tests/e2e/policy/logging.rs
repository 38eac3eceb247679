//! `np.log`: its lines, their merging, its rotation and its rate limit.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use seine_e2e::Setup::{Dual, Tuned};
use seine_e2e::matrix::Outcome;
use seine_e2e::matrix::Port::{Ping, Udp};
use seine_e2e::packet::udp_overhead;
use seine_e2e::{AWAY, Cluster, Grid, HOME, Server, Suite, TIMEOUT, eventually};
use seine_lab::Node;

use super::yaml::{antrea_policy, cluster_policy, kubernetes_policy};

const TIGHT: &[&str] = &[
    "packetInRate=100",
    "auditLogging.maxSize=1",
    "auditLogging.maxBackups=1",
    "auditLogging.maxAge=0",
];

pub fn register(suite: &mut Suite) {
    suite.on_grid(
        &[Dual],
        a_logged_rule_writes_a_line_on_the_node_that_enforces_it,
    );
    suite.on_grid(
        &[Dual],
        a_namespaces_annotation_logs_its_kubernetes_policies,
    );
    suite.on_grid(&[Dual], repeats_of_a_denied_packet_are_merged);
    suite.with_values(
        &[Tuned],
        TIGHT,
        above_the_rate_limit_lines_are_lost_and_connections_are_not,
    );
    suite.with_values(
        &[Tuned],
        TIGHT,
        a_full_log_is_compressed_and_replaces_the_oldest_backup,
    );
}

fn folder(cluster: &Cluster, node: Node) -> Result<PathBuf> {
    Ok(cluster
        .lab
        .node_root(node)?
        .join("var/log/antrea/networkpolicy"))
}

/// The lines that hold `text`, without their date and time, whose form it checks.
fn lines(cluster: &Cluster, node: Node, text: &str) -> Result<Vec<String>> {
    const STAMP: &str = "0000/00/00 00:00:00.000000 ";
    let log = fs::read_to_string(folder(cluster, node)?.join("np.log")).unwrap_or_default();
    let whole = log
        .split_inclusive('\n')
        .filter_map(|line| line.strip_suffix('\n'));
    let unstamped = |line: &str| {
        let (stamp, rest) = line.split_at_checked(STAMP.len()).context("a short line")?;
        ensure!(stamp.replace(char::is_numeric, "0") == STAMP, "{line}");
        Ok(rest.into())
    };
    whole
        .filter(|line| line.contains(text))
        .map(unstamped)
        .collect()
}

/// Waits for a line that holds `middle` and ends with `end`.
pub fn finds(cluster: &Cluster, node: Node, middle: &str, end: &str) -> Result<()> {
    eventually(&format!("a line with {middle:?} and {end:?}"), || {
        let lines = lines(cluster, node, middle)?;
        ensure!(lines.iter().any(|line| line.ends_with(end)), "{lines:#?}");
        Ok(())
    })
}

/// Waits until the lines that hold `text` are these, in any order. All may name the grid.
fn has(grid: &Grid, node: Node, text: &str, expected: &[String]) -> Result<()> {
    let mut expected = Vec::from_iter(expected.iter().map(|line| grid.expand(line)));
    expected.sort();
    eventually(&format!("the lines of {node}"), || {
        let mut lines = lines(grid.cluster, node, &grid.expand(text))?;
        lines.sort();
        ensure!(lines == expected, "{lines:#?} are not {expected:#?}");
        Ok(())
    })
}

/// Sends one datagram from `x/a`, and returns the columns from its source to its length.
fn datagram(grid: &Grid, dialled: SocketAddr, real: SocketAddr) -> Result<String> {
    // No matrix uses such a port, so that the columns are of this datagram alone.
    let flow = grid.pod("x/a").flow_from(Server::free_port(), dialled)?;
    flow.socket.send(&[0; 100])?;
    let (from, length) = (flow.socket.local_addr()?, 100 + udp_overhead(real));
    let [from, to] = [from, real].map(|end| format!("{} {}", end.ip(), end.port()));
    Ok(format!("{from} {to} UDP {length}"))
}

fn a_logged_rule_writes_a_line_on_the_node_that_enforces_it(grid: &Grid) -> Result<()> {
    let out = cluster_policy(
        "lines",
        "
        tier: securityops
        priority: 1
        appliedTo: [{serviceAccount: {namespace: $x, name: a}}]
        egress:
        - {name: out, action: Allow, enableLogging: true, ports: [{protocol: UDP, port: 80}]}
        - {name: quiet, action: Allow, ports: [{protocol: UDP}]}
        - {name: ping, action: Drop, enableLogging: true, protocols: [{icmp: {}}]}",
    );
    let into = antrea_policy(
        "y/own-lines",
        "
        priority: 1
        appliedTo: [{podSelector: {}}]
        ingress:
        - {name: web, action: Allow, enableLogging: true, logLabel: hello, ports: [{port: 80}]}
        - {name: shut, action: Drop, enableLogging: true, ports: [{protocol: UDP, port: 81}]}
        - name: away
          action: Reject
          enableLogging: true
          logLabel: go.away_1
          ports: [{protocol: UDP, port: 82}]",
    );
    grid.apply(&(out + &into))?;

    let egress = "AntreaPolicyEgressRule AntreaClusterNetworkPolicy:$grid-lines";
    let ingress = "AntreaPolicyIngressRule AntreaNetworkPolicy:$y/own-lines";
    let (mut home, mut away) = (Vec::new(), Vec::new());
    for port in [80, 81, 82] {
        let addresses = grid.addresses("y/a", port);
        // A line has the endpoint, also where the ClusterIP was dialled.
        for (&dialled, &real) in addresses.iter().zip(addresses[..2].iter().cycle()) {
            let packet = datagram(grid, dialled, real)?;
            match port {
                80 => home.push(format!("{egress} out Egress Allow 100 $x/a {packet} <nil>")),
                81 => away.push(format!(
                    "{ingress} shut Ingress Drop 250 $y/a {packet} <nil>"
                )),
                _ => away.push(format!(
                    "{ingress} away Ingress Reject 250 $y/a {packet} go.away_1"
                )),
            }
        }
    }
    for &to in &grid.server("y/a", 80).addresses {
        // However much it carries, a connection has one line.
        let connection = grid.pod("x/a").connect(to)?;
        connection.echo(100_000)?;
        let (from, syn) = (connection.stream.local_addr()?, udp_overhead(to) + 32);
        let packet = format!("{} {} {} 80 TCP {syn}", from.ip(), from.port(), to.ip());
        away.push(format!(
            "{ingress} web Ingress Allow 250 $y/a {packet} hello"
        ));

        let protocol = if to.is_ipv4() { "ICMP" } else { "IPv6-ICMP" };
        let packet = format!(
            "{} <nil> {} <nil> {protocol} {}",
            from.ip(),
            to.ip(),
            udp_overhead(to)
        );
        home.push(format!("{egress} ping Egress Drop 100 $x/a {packet} <nil>"));
    }
    let mut pings = grid.matrix_on(&[Ping]);
    (pings.sources, pings.targets) = (
        vec![grid.party("x/a").clone()],
        vec![grid.party("y/a").clone()],
    );
    pings.is(|_| Outcome::Dropped)?;

    has(grid, HOME, "lines ", &home)?;
    has(grid, AWAY, "lines ", &away)
}

fn a_namespaces_annotation_logs_its_kubernetes_policies(grid: &Grid) -> Result<()> {
    let spec = "  {podSelector: {}, ingress: [{ports: [{protocol: UDP, port: 80}]}]}";
    grid.apply(&kubernetes_policy("y/annotated", spec))?;
    let matrix = grid.matrix_on(&[Udp(80), Udp(81)]);
    matrix.becomes(|path| Outcome::dropped_if(path.to("y/*") && path.port == Udp(81)))?;

    let [allowed, denied] = [80, 81].map(|port| grid.server("y/a", port).addresses[0]);
    let unlogged = datagram(grid, allowed, allowed)?;
    grid.kubectl("annotate namespace $y networkpolicy.antrea.io/enable-logging=true")?;
    eventually("the annotation to count", || {
        let lines = lines(grid.cluster, AWAY, &grid.expand("$y/annotated"))?;
        datagram(grid, allowed, allowed)?;
        ensure!(!lines.is_empty(), "there is no line");
        Ok(())
    })?;
    has(grid, AWAY, &unlogged, &[])?;

    for (to, head) in [
        (
            allowed,
            "IngressRule K8sNetworkPolicy:$y/annotated <nil> Ingress Allow 190",
        ),
        (
            denied,
            "IngressDefaultRule K8sNetworkPolicy <nil> Ingress Drop <nil>",
        ),
    ] {
        let packet = datagram(grid, to, to)?;
        has(
            grid,
            AWAY,
            &packet,
            &[format!("{head} $y/a {packet} <nil>")],
        )?;
    }
    grid.kubectl("annotate namespace $y networkpolicy.antrea.io/enable-logging-")?;
    Ok(())
}

/// One logged rule for all that `x/a` sends.
fn logging_all(name: &str, rule: &str, action: &str) -> String {
    let spec = format!(
        "
        priority: 1
        appliedTo: [{{podSelector: {{matchLabels: {{pod: a}}}}}}]
        egress: [{{name: {rule}, action: {action}, enableLogging: true}}]"
    );
    antrea_policy(name, &spec)
}

fn repeats_of_a_denied_packet_are_merged(grid: &Grid) -> Result<()> {
    const SENT: usize = 50;
    grid.apply(&logging_all("x/merged", "all", "Drop"))?;
    let flow = grid.pod("x/a").flow(grid.addresses("y/a", 80)[0])?;
    for _ in 0..SENT {
        flow.socket.send(b"again")?;
    }
    // A slow sender may need more than one line.
    eventually("every packet to be accounted for", || {
        let lines = lines(grid.cluster, HOME, &grid.expand("$x/merged"))?;
        let count = |line: &String| match line.split_once(" UDP 33 <nil> [") {
            None => Some(1),
            Some((_, note)) => {
                let (count, time) = note.strip_suffix("s]")?.split_once(" packets in ")?;
                time.parse::<f64>().ok().and(count.parse().ok())
            }
        };
        let total: Option<usize> = lines.iter().map(count).sum();
        ensure!(total == Some(SENT) && lines.len() < SENT / 2, "{lines:#?}");
        Ok(())
    })
}

fn above_the_rate_limit_lines_are_lost_and_connections_are_not(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        grid.apply(&logging_all("x/limited", "all", "Allow"))?;
        let (client, to) = (grid.pod("x/a"), grid.addresses("y/a", 80)[0]);
        let agent = cluster.agent(HOME);
        let lost = || agent.metric("seine_policy_log_lost_total");
        let resent = || client.counter("TcpExtTCPSynRetrans");
        let (lost_before, resent_before) = (lost()?, resent()?);

        let mut opened = 0;
        while lost()? < lost_before + 500 {
            ensure!(opened < 20_000, "no line was lost");
            // A port that came again would not be a new connection.
            let flows =
                (0..200).map(|index| client.flow_from(20_000 + (opened + index) as u16, to));
            let flows = flows.collect::<Result<Vec<_>, _>>()?;
            flows.iter().try_for_each(|flow| flow.echo(1))?;
            for _ in 0..20 {
                client.connect(to)?.abort()?;
            }
            opened += 220;
        }
        assert_eq!(resent()?, resent_before);
        eventually("each connection to be logged or counted as lost", || {
            let logged = lines(cluster, HOME, &grid.expand("$x/limited"))?.len() as u64;
            let lost = lost()? - lost_before;
            ensure!(
                logged >= 100 && logged + lost == opened,
                "{logged} and {lost} of {opened}"
            );
            Ok(())
        })
    })
}

fn a_full_log_is_compressed_and_replaces_the_oldest_backup(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        let folder = folder(cluster, HOME)?;
        fs::create_dir_all(&folder)?;
        let oldest = "np-2020-01-02T03-04-05.000.log.gz";
        fs::write(folder.join(oldest), "")?;
        // Long lines fill it sooner.
        let long = "n".repeat(250);
        grid.apply(&logging_all(&format!("x/{long}"), &long, "Allow"))?;

        let (client, to) = (grid.pod("x/a"), grid.addresses("y/a", 80)[1]);
        let backup = eventually("one new backup", || {
            for _ in 0..150 {
                client.flow(to)?.ask(TIMEOUT)?;
            }
            let names = fs::read_dir(&folder)?.map(|entry| Ok(entry?.file_name()));
            let mut names = names.collect::<Result<Vec<_>>>()?;
            names.sort();
            match &names[..] {
                [backup, log] if log == "np.log" && backup != oldest => {
                    ensure!(backup.to_string_lossy().ends_with(".log.gz"), "{backup:?}");
                    Ok(folder.join(backup))
                }
                _ => bail!("the files are {names:?}"),
            }
        })?;
        let text = cluster
            .outside
            .run_command(Command::new("zcat").arg(backup))?;
        assert!(
            ((1 << 20) - 1000..=1 << 20).contains(&text.len()),
            "{} bytes",
            text.len()
        );
        assert!(text.ends_with(" <nil>\n"));
        finds(cluster, HOME, &long, " <nil>")
    })
}
