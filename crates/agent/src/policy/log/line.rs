//! The columns of a line.

use std::fmt::Write;
use std::time::SystemTime;

use jiff::Timestamp;
use seine_datapath::Judged;
use seine_model::policy::{Action, Direction, PolicyName, Rank, Rule};

const NIL: &str = "<nil>";
/// In characters. No Kubernetes name is longer, but a rule's name has no limit.
const LONGEST_NAME: usize = 253;
/// What Antrea shows for every rule of a Kubernetes policy.
const KUBERNETES_PRIORITY: u8 = 190;
const BASELINE_TIER_PRIORITY: u8 = 253;

/// The columns that depend on the rule alone.
#[derive(Debug)]
pub struct RuleColumns {
    /// Table, policy, rule, direction, action and priority.
    head: String,
    label: String,
    merged: bool,
}

impl RuleColumns {
    pub fn new(policy: &PolicyName, rule: &Rule) -> Self {
        let (table, priority) = match (rule.rank, rule.direction) {
            (Rank::Tiered { tier, .. }, Direction::Ingress) => {
                ("AntreaPolicyIngressRule", Some(tier))
            }
            (Rank::Tiered { tier, .. }, Direction::Egress) => {
                ("AntreaPolicyEgressRule", Some(tier))
            }
            (Rank::Kubernetes, Direction::Ingress) => ("IngressRule", Some(KUBERNETES_PRIORITY)),
            (Rank::Kubernetes, Direction::Egress) => ("EgressRule", Some(KUBERNETES_PRIORITY)),
            (rank, direction) => (
                match direction {
                    Direction::Ingress => "IngressDefaultRule",
                    Direction::Egress => "EgressDefaultRule",
                },
                (rank != Rank::Isolation).then_some(BASELINE_TIER_PRIORITY),
            ),
        };
        let kind = policy.kind.name();
        let reference = match (rule.rank, &policy.namespace) {
            // No one policy is the cause.
            (Rank::Isolation, _) => kind.to_owned(),
            (_, Some(namespace)) => format!("{kind}:{}", qualified(namespace, &policy.name)),
            (_, None) => format!("{kind}:{}", column(&policy.name)),
        };
        let name = column(rule.name.as_deref().unwrap_or_default());
        let (direction, action) = (rule.direction.name(), rule.action.name());
        let priority = priority.map_or(NIL.to_owned(), |number| number.to_string());
        let label = rule.log.as_ref().and_then(|log| log.label.as_deref());
        Self {
            head: format!("{table} {reference} {name} {direction} {action} {priority}"),
            label: column(label.unwrap_or_default()),
            merged: rule.action != Action::Allow,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Line {
    pub at: SystemTime,
    /// All columns but the date and the time.
    pub text: String,
    /// Whether repeats are to be merged.
    pub merged: bool,
}

impl Line {
    /// `pod` is from [`qualified`].
    pub fn new(packet: &Judged, rule: Option<&RuleColumns>, pod: Option<&str>) -> Self {
        let (protocol, has_ports) = match packet.protocol {
            1 => ("ICMP", false),
            2 => ("IGMP", false),
            6 => ("TCP", true),
            17 => ("UDP", true),
            58 => ("IPv6-ICMP", false),
            // Antrea leaves its ports out.
            132 => ("SCTP", false),
            _ => ("UnknownProtocol", false),
        };
        let ends = [packet.ends.source, packet.ends.destination];
        let [source, destination] = ends.map(|end| match has_ports {
            true => format!("{} {}", end.ip(), end.port()),
            false => format!("{} {NIL}", end.ip()),
        });
        let head = rule.map_or("<nil> <nil> <nil> <nil> <nil> <nil>", |rule| &rule.head);
        let label = rule.map_or(NIL, |rule| &rule.label);
        let (pod, length) = (pod.unwrap_or(NIL), packet.length);
        Self {
            at: packet.at,
            text: format!("{head} {pod} {source} {destination} {protocol} {length} {label}"),
            merged: rule.is_some_and(|rule| rule.merged),
        }
    }
}

/// The whole line, with its time in UTC.
pub fn stamped(at: SystemTime, text: &str) -> String {
    let at = Timestamp::try_from(at).unwrap_or_default();
    format!("{} {text}\n", at.strftime("%Y/%m/%d %H:%M:%S%.6f"))
}

pub fn qualified(namespace: &str, name: &str) -> String {
    format!("{}/{}", column(namespace), column(name))
}

/// A user's text as exactly one column. Whatever a reader might split, quote or skip on is
/// percent-encoded.
fn column(text: &str) -> String {
    if text.is_empty() {
        return NIL.to_owned();
    }
    let mut column = String::new();
    for c in text.chars().take(LONGEST_NAME) {
        if c.is_alphanumeric() || c.is_ascii_punctuation() && !r#"%"'`\<["#.contains(c) {
            column.push(c);
        } else {
            for byte in c.encode_utf8(&mut [0; 4]).bytes() {
                // Writing to a `String` cannot fail.
                let _ = write!(column, "%{byte:02X}");
            }
        }
    }
    column
}

#[cfg(test)]
pub mod tests {
    use std::time::Duration;

    use seine_datapath::Ends;
    use seine_model::policy::{Log, Policy, PolicyKind, RuleId};

    use super::*;
    use crate::policy::samples::{address, link, policy};

    pub fn packet(protocol: u8) -> Judged {
        Judged {
            at: SystemTime::UNIX_EPOCH + Duration::from_micros(1_700_000_000_000_450),
            rule: RuleId(1),
            subject: link(1),
            protocol,
            ends: Ends {
                source: (address(7), 40000).into(),
                destination: (address(2), 80).into(),
            },
            length: 60,
        }
    }

    fn line(protocol: u8, change: impl FnOnce(&mut PolicyName, &mut Rule)) -> String {
        let Policy {
            mut name, rules, ..
        } = policy(1, 1);
        let mut rule = rules[0].clone();
        change(&mut name, &mut rule);
        let columns = RuleColumns::new(&name, &rule);
        Line::new(&packet(protocol), Some(&columns), Some("shop/web")).text
    }

    fn kubernetes(rank: Rank, action: Action) -> impl FnOnce(&mut PolicyName, &mut Rule) {
        move |name, rule| {
            name.kind = PolicyKind::Kubernetes;
            (rule.rank, rule.action) = (rank, action);
            (rule.name, rule.log) = (None, Some(Log::default()));
        }
    }

    #[test]
    fn each_stage_has_antreas_columns() {
        assert_eq!(
            stamped(packet(6).at, &line(6, |_, _| {})),
            "2023/11/14 22:13:20.000450 AntreaPolicyIngressRule AntreaNetworkPolicy:shop/p1 \
             no-http Ingress Drop 250 shop/web 10.244.1.7 40000 10.244.1.2 80 TCP 60 audit\n"
        );
        assert_eq!(
            line(17, kubernetes(Rank::Kubernetes, Action::Allow)),
            "IngressRule K8sNetworkPolicy:shop/p1 <nil> Ingress Allow 190 shop/web \
             10.244.1.7 40000 10.244.1.2 80 UDP 60 <nil>"
        );
        assert_eq!(
            line(1, kubernetes(Rank::Isolation, Action::Drop)),
            "IngressDefaultRule K8sNetworkPolicy <nil> Ingress Drop <nil> shop/web \
             10.244.1.7 <nil> 10.244.1.2 <nil> ICMP 60 <nil>"
        );
        let baseline = line(47, |name, rule| {
            (name.kind, name.namespace) = (PolicyKind::Cluster, None);
            let priority = 1.0.try_into().unwrap();
            rule.rank = Rank::Baseline { priority, index: 0 };
            rule.direction = Direction::Egress;
        });
        assert_eq!(
            baseline,
            "EgressDefaultRule AntreaClusterNetworkPolicy:p1 no-http Egress Drop 253 shop/web \
             10.244.1.7 <nil> 10.244.1.2 <nil> UnknownProtocol 60 audit"
        );
    }

    #[test]
    fn as_in_antrea_the_repeats_of_every_action_but_allow_are_merged() {
        let merged = |action| {
            let mut policy = policy(1, 1);
            policy.rules[0].action = action;
            let columns = RuleColumns::new(&policy.name, &policy.rules[0]);
            Line::new(&packet(1), Some(&columns), None).merged
        };
        let actions = [Action::Allow, Action::Pass, Action::Reject, Action::Drop];
        assert_eq!(actions.map(merged), [false, true, true, true]);
    }

    #[test]
    fn no_name_adds_or_removes_a_column() {
        assert_eq!(
            column("a b\n\"c\"\u{2028}é%"),
            "a%20b%0A%22c%22%E2%80%A8é%25"
        );
        assert_ne!(column(NIL), NIL);
        for text in [
            "",
            " ",
            "a\r\nb",
            "a\tb\u{a0}c\u{85}",
            "x [9 packets in 1s]",
        ] {
            let line = line(6, |name, rule| {
                (name.namespace, name.name) = (Some(text.into()), text.into());
                let label = Some(text.into());
                (rule.name, rule.log) = (label.clone(), Some(Log { label }));
            });
            assert_eq!(line.split(char::is_whitespace).count(), 14, "{line}");
        }
        let unknown = Line::new(&packet(6), None, None);
        assert_eq!(unknown.text.split(' ').count(), 14);
    }
}
