//! What becomes of one connection, and how that is printed.

use std::net::{IpAddr, SocketAddr};

use seine_api::query::{ActionName, Name, Verdict};
use seine_model::policy::Action;
use serde::Serialize;

use super::policies::RankedRule;
use crate::operator::output::clean;
use crate::operator::words;

#[derive(Serialize)]
pub struct Explanation {
    /// `None` if it depends on the endpoint or the client.
    pub verdict: Option<Verdict>,
    pub protocol: String,
    /// One for each client and endpoint.
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    pub verdict: Verdict,
    /// Why it is not allowed.
    pub reason: Option<String>,
    pub source: Party,
    pub dialled: SocketAddr,
    pub translation: Option<Translation>,
    /// After that.
    pub destination: Party,
    pub port: u16,
    /// `None` where that end is no Pod, or the connection does not get there.
    pub egress: Option<Side>,
    pub ingress: Option<Side>,
    pub path: Vec<String>,
    /// The source address at the far end, if it gets there.
    pub seen_from: Option<IpAddr>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Party {
    pub address: IpAddr,
    pub pod: Option<Name>,
    pub node: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Translation {
    /// Such as `ClusterIP` or `hostPort`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub service: Option<Name>,
    /// `Seine` or `kube-proxy`.
    pub by: &'static str,
    pub node: String,
    /// How many it chooses from.
    pub endpoints: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct Side {
    #[serde(with = "ActionName")]
    pub action: Action,
    /// `None` if no rule matches, or none is asked.
    pub rule: Option<RankedRule>,
    /// The Pass that skipped the remaining Tiers.
    pub passed: Option<RankedRule>,
    /// The others that match, in their order.
    pub shadowed: Vec<RankedRule>,
    /// Why no rule is asked.
    pub exemption: Option<&'static str>,
}

impl Party {
    fn text(&self, port: u16) -> String {
        let address = words::address(SocketAddr::new(self.address, port));
        match (&self.pod, &self.node) {
            (Some(pod), Some(node)) => format!("{pod} ({address} on {node})"),
            (None, Some(node)) => format!("{node} ({address})"),
            _ => address,
        }
    }
}

pub fn rule_text(rule: &RankedRule) -> String {
    let (action, name) = (
        rule.named.rule.action.name(),
        words::rule_of_policy(&rule.named),
    );
    match rule.tier.as_ref().zip(rule.priority) {
        Some((tier, priority)) => format!("{action} by {name} (Tier {tier}, priority {priority})"),
        None => format!("{action} by {name}"),
    }
}

impl Side {
    fn lines(&self) -> Vec<String> {
        let decision = match (&self.rule, self.exemption) {
            (Some(rule), _) => rule_text(rule),
            (None, Some(exemption)) => format!("Allow: {exemption}"),
            (None, None) => "Allow: no rule decides".to_owned(),
        };
        let passed = self
            .passed
            .iter()
            .map(|it| format!("  after {}", rule_text(it)));
        let shadowed = self
            .shadowed
            .iter()
            .map(|it| format!("  shadows {}", rule_text(it)));
        [decision]
            .into_iter()
            .chain(passed)
            .chain(shadowed)
            .collect()
    }
}

impl Route {
    fn text(&self, protocol: &str) -> String {
        let (source, destination) = (self.source.text(0), self.destination.text(self.port));
        let verdict = format!("{:?}", self.verdict).to_uppercase();
        let mut text = clean(&format!("{verdict}  {protocol}  {source} -> {destination}")) + "\n";
        let translation = self.translation.iter().map(|it| {
            let service = it
                .service
                .as_ref()
                .map(|it| format!(" of {it}"))
                .unwrap_or_default();
            let choice = match it.endpoints {
                0 => "has no endpoint for it".to_owned(),
                1 => "translates it".to_owned(),
                count => format!("picks one of {count} endpoints"),
            };
            format!(
                "{} is a {}{service}; {} on {} {choice}",
                self.dialled, it.kind, it.by, it.node
            )
        });
        let side = |side: &Option<Side>| side.iter().flat_map(Side::lines).collect();
        let sections: [(_, Vec<String>); 7] = [
            ("Because", self.reason.iter().cloned().collect()),
            ("Service", translation.collect()),
            ("Egress", side(&self.egress)),
            ("Ingress", side(&self.ingress)),
            ("Path", vec![self.path.join(" -> ")]),
            (
                "Seen from",
                self.seen_from.iter().map(ToString::to_string).collect(),
            ),
            ("Note", self.notes.clone()),
        ];
        for (mut label, lines) in sections {
            for line in lines {
                text += &format!("  {:10} {}\n", std::mem::take(&mut label), clean(&line));
            }
        }
        text
    }
}

impl Explanation {
    pub fn text(&self) -> String {
        let mut parts = Vec::from_iter(self.routes.iter().map(|it| it.text(&self.protocol)));
        if parts.len() > 1 {
            let allowed = self
                .routes
                .iter()
                .filter(|it| it.verdict == Verdict::Allowed);
            parts.push(format!(
                "Allowed: {} of {}.\n",
                allowed.count(),
                parts.len()
            ));
        }
        parts.join("\n")
    }
}
