//! What a rule says of the traffic: protocols, ports by number and by name, and ICMP types.

use anyhow::Result;
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome;
use seine_e2e::matrix::Port::{Ping, Sctp, Tcp, Udp};
use seine_e2e::{Grid, Suite};

use super::yaml::{antrea_policy, kubernetes_policy};

pub fn register(suite: &mut Suite) {
    suite.on_grid(&[Dual], a_port_is_of_one_protocol_and_is_the_endpoints);
    suite.on_grid(&[Dual], a_range_includes_both_ends);
    suite.on_grid(&[Dual], a_name_means_each_receivers_own_port);
    suite.on_grid(&[Dual], antrea_rules_have_names_ranges_and_sctp_too);
    suite.on_grid(&[Dual], a_rule_can_match_source_ports);
    suite.on_grid(&[Dual], a_rule_can_match_icmp_types_and_codes);
}

/// A Kubernetes policy that lets a Pod `a` or `b` be dialled, or dial, on `ports` alone.
fn only_on(pod: &str, direction: &str, ports: &str) -> String {
    let (letter, rules) = (&pod[2..], direction.to_lowercase());
    let spec = format!(
        "
        podSelector: {{matchLabels: {{pod: {letter}}}}}
        policyTypes: [{direction}]
        {rules}: [{{ports: [{ports}]}}]"
    );
    kubernetes_policy(pod, &spec)
}

fn a_port_is_of_one_protocol_and_is_the_endpoints(grid: &Grid) -> Result<()> {
    let policies = [
        only_on("x/a", "Ingress", "{port: 80}"),
        only_on(
            "x/b",
            "Ingress",
            "{protocol: SCTP, port: 81}, {protocol: UDP, port: 80}",
        ),
        only_on("y/a", "Egress", "{protocol: SCTP}"),
        // 1080 is the Services' port for 80.
        only_on("y/b", "Egress", "{port: 1080}, {port: 81}, {protocol: UDP}"),
    ];
    grid.apply(&policies.concat())?;
    let matrix = grid.matrix_on(&[Tcp(80), Tcp(81), Udp(80), Sctp(80), Sctp(81), Ping]);
    matrix.becomes(|path| {
        Outcome::dropped_if(
            (path.to("x/a") && path.port != Tcp(80))
                || (path.to("x/b") && !matches!(path.port, Sctp(81) | Udp(80)))
                || (path.from("y/a") && !matches!(path.port, Sctp(_)))
                || (path.from("y/b") && !matches!(path.port, Tcp(81) | Udp(_))),
        )
    })
}

fn a_range_includes_both_ends(grid: &Grid) -> Result<()> {
    let policies = [
        only_on("x/a", "Ingress", "{port: 80, endPort: 81}"),
        only_on("x/b", "Ingress", "{port: 81, endPort: 65535}"),
        only_on(
            "y/a",
            "Egress",
            "{port: 1, endPort: 80}, {protocol: UDP, port: 81, endPort: 81}",
        ),
    ];
    grid.apply(&policies.concat())?;
    let matrix = grid.matrix_on(&[Tcp(80), Tcp(81), Tcp(82), Udp(81)]);
    matrix.becomes(|path| {
        Outcome::dropped_if(
            (path.to("x/a") && !matches!(path.port, Tcp(80 | 81)))
                || (path.to("x/b") && !matches!(path.port, Tcp(81 | 82)))
                || (path.from("y/a") && !matches!(path.port, Tcp(80) | Udp(81))),
        )
    })
}

fn a_name_means_each_receivers_own_port(grid: &Grid) -> Result<()> {
    // No UDP port is named `web`.
    let ingress = kubernetes_policy(
        "x/named",
        "
        podSelector: {}
        ingress: [{ports: [{port: web}, {protocol: UDP, port: web}, {port: unknown}]}]",
    );
    let to_anyone = only_on("y/a", "Egress", "{port: web}");
    let to_some = kubernetes_policy(
        "y/named",
        "
        podSelector: {matchLabels: {pod: b}}
        policyTypes: [Egress]
        egress:
        - to: [{namespaceSelector: {matchLabels: {ns: z}}}]
          ports: [{protocol: UDP, port: dns}]",
    );
    grid.apply(&(ingress + &to_anyone + &to_some))?;
    let matrix = grid.matrix_on(&[Tcp(80), Tcp(81), Udp(80), Udp(81)]);
    matrix.becomes(|path| {
        let named = if path.to("*/a") { 80 } else { 81 };
        Outcome::dropped_if(
            ((path.to("x/*") || path.from("y/a")) && path.port != Tcp(named))
                || (path.from("y/b") && !(path.to("z/*") && path.port == Udp(named))),
        )
    })
}

fn antrea_rules_have_names_ranges_and_sctp_too(grid: &Grid) -> Result<()> {
    grid.apply(&antrea_policy(
        "x/ports",
        "
        priority: 1
        appliedTo: [{podSelector: {}}]
        ingress:
        - action: Drop
          ports: [{port: web}, {protocol: SCTP, port: 80}]
        egress:
        - action: Drop
          ports: [{protocol: UDP, port: dns}, {protocol: TCP, port: 81, endPort: 82}]",
    ))?;
    let ports = [Tcp(80), Tcp(81), Tcp(82), Udp(80), Udp(81), Sctp(80)];
    grid.matrix_on(&ports).is(|path| {
        let named = if path.to("*/a") { 80 } else { 81 };
        Outcome::dropped_if(
            (path.to("x/*") && [Tcp(named), Sctp(80)].contains(&path.port))
                || (path.from("x/*") && [Udp(named), Tcp(81), Tcp(82)].contains(&path.port)),
        )
    })
}

fn a_rule_can_match_source_ports(grid: &Grid) -> Result<()> {
    grid.apply(&antrea_policy(
        "x/sources",
        "
        priority: 1
        appliedTo: [{podSelector: {}}]
        ingress:
        - action: Drop
          ports: [{protocol: TCP, port: 80, sourcePort: 5000, sourceEndPort: 5999}]
        egress:
        - action: Drop
          ports: [{protocol: UDP, sourcePort: 6000, sourceEndPort: 6999}]",
    ))?;
    let mut matrix = grid.matrix_on(&[Tcp(80), Tcp(81), Udp(80)]);
    for first in [5000, 6000] {
        matrix.first_source_port = Some(first);
        matrix.is(|path| {
            Outcome::dropped_if(match first {
                5000 => path.to("x/*") && path.port == Tcp(80),
                _ => path.from("x/*") && path.port == Udp(80),
            })
        })?;
    }
    Ok(())
}

fn a_rule_can_match_icmp_types_and_codes(grid: &Grid) -> Result<()> {
    // An echo request is type 8 in IPv4 and 128 in IPv6. Replies belong to their connection.
    grid.apply(&antrea_policy(
        "x/icmp",
        "
        priority: 1
        ingress:
        - action: Drop
          appliedTo: [{podSelector: {matchLabels: {pod: a}}}]
          protocols: [{icmp: {icmpType: 8, icmpCode: 0}}, {icmp: {icmpType: 128, icmpCode: 1}}]
        - action: Reject
          appliedTo: [{podSelector: {matchLabels: {pod: b}}}]
          protocols: [{icmp: {icmpType: 128}}]
        egress:
        - action: Drop
          appliedTo: [{podSelector: {matchLabels: {pod: b}}}]
          protocols: [{icmp: {}}]",
    ))?;
    grid.matrix_on(&[Ping, Udp(80)]).is(|path| match path.port {
        Ping if path.from("x/b") || (path.to("x/a") && !path.ipv6) => Outcome::Dropped,
        Ping if path.to("x/b") && path.ipv6 => Outcome::Rejected,
        _ => Outcome::Connected,
    })
}
