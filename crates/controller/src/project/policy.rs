//! ClusterNetworkPolicy and NetworkPolicy of `crd.antrea.io`.

use std::collections::{HashMap, HashSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use seine_api::crd;
use seine_model::policy::{Action, Direction, Log, PolicyId, Priority};
use seine_policy::{AppliedTo, Defect, Name, Peer, Placement, PolicySpec, RuleSpec};
use seine_policy::{TIER_APPLICATION, TIER_BASELINE};

use super::field::{Field, in_spec, quoted};
use super::{block, missing_rule_names, peer, selector, shared, traffic};

pub fn cluster_policy(policy: &crd::ClusterNetworkPolicy) -> PolicySpec {
    project(&policy.metadata, &policy.spec, None)
}

pub fn namespaced_policy(policy: &crd::NetworkPolicy) -> PolicySpec {
    let home = shared::name(policy.metadata.namespace.as_deref().unwrap_or_default());
    project(&policy.metadata, &policy.spec, Some(&home))
}

/// They are the same in both kinds of policy.
pub fn policy_defects(spec: &crd::PolicySpec) -> Vec<Defect> {
    project(&ObjectMeta::default(), spec, None).defects.into()
}

/// The Tier that `spec.tier` means. Antrea still takes the names that its first Tiers had.
pub fn tier_name(written: &str) -> Name {
    match written {
        "" => shared::name(TIER_APPLICATION),
        "Emergency" | "SecurityOps" | "NetworkOps" | "Platform" | "Application" | "Baseline" => {
            shared::name(&written.to_lowercase())
        }
        _ => shared::name(written),
    }
}

pub(super) fn rules_of(spec: &crd::PolicySpec, direction: Direction) -> &[crd::Rule] {
    match direction {
        Direction::Ingress => &spec.ingress,
        Direction::Egress => &spec.egress,
    }
}

pub(super) fn action(rule: &crd::Rule) -> Action {
    match rule.action {
        Some(crd::Action::Allow) => Action::Allow,
        Some(crd::Action::Reject) => Action::Reject,
        Some(crd::Action::Pass) => Action::Pass,
        Some(crd::Action::Drop) | None => Action::Drop,
    }
}

pub(super) fn project(
    metadata: &ObjectMeta,
    spec: &crd::PolicySpec,
    home: Option<&Name>,
) -> PolicySpec {
    let tier = tier_name(&spec.tier);
    let ((priority, applied_to, rules), defects) = in_spec(|field| {
        let priority = Priority::try_from(spec.priority).unwrap_or_else(|_| {
            field.at("priority").report("set it to between 1 and 10000");
            Priority::LAST
        });
        check_levels(spec, field);
        let applied_to = applied_to(&spec.applied_to, home, field);

        let mut names = Names::of(spec);
        let mut rules = Vec::with_capacity(spec.ingress.len() + spec.egress.len());
        for direction in Direction::ALL {
            let list = field.at(list_name(direction));
            for (index, written) in rules_of(spec, direction).iter().enumerate() {
                let field = list.item(index);
                let name = names.unique(direction, index, written, field);
                if *tier == *TIER_BASELINE && action(written) == Action::Pass {
                    field.at("action").report(
                        "nothing follows the baseline Tier, so it has no Pass: \
                        use another action or Tier",
                    );
                }
                rules.push(rule(written, name, direction, home, field));
            }
        }
        (priority, applied_to, rules)
    });
    PolicySpec {
        id: PolicyId::of(metadata.uid.as_deref().unwrap_or_default()),
        generation: metadata.generation.unwrap_or_default(),
        placement: Placement::Tier {
            name: tier,
            priority,
        },
        applied_to,
        rules: rules.into(),
        defects: defects.into(),
    }
}

fn list_name(direction: Direction) -> &'static str {
    match direction {
        Direction::Ingress => "ingress",
        Direction::Egress => "egress",
    }
}

fn check_levels(spec: &crd::PolicySpec, field: Field) {
    const REASON: &str = "set appliedTo either in spec or in every rule, and not in both";
    let mut rules = spec.ingress.iter().chain(&spec.egress);
    if spec.applied_to.is_empty() && rules.all(|rule| rule.applied_to.is_empty()) {
        return field.at("appliedTo").report(REASON);
    }
    for direction in Direction::ALL {
        field.each(list_name(direction), rules_of(spec, direction), |it, at| {
            if it.applied_to.is_empty() == spec.applied_to.is_empty() {
                at.at("appliedTo").report(REASON);
            }
        });
    }
}

fn applied_to(entries: &[crd::AppliedTo], home: Option<&Name>, parent: Field) -> Box<[AppliedTo]> {
    let entries = parent.each("appliedTo", entries, |it, at| {
        peer::applied_to(it, home, at)
    });
    entries.into_iter().flatten().collect()
}

/// Gives every rule a name of its own, since its id is made from that.
struct Names<'a> {
    made_up: HashMap<(Direction, usize), String>,
    written: HashSet<&'a str>,
    uses: HashMap<Name, usize>,
}

impl<'a> Names<'a> {
    fn of(spec: &'a crd::PolicySpec) -> Self {
        let made_up = missing_rule_names(spec).into_iter();
        let rules = spec.ingress.iter().chain(&spec.egress);
        Self {
            made_up: made_up.map(|(way, at, name)| ((way, at), name)).collect(),
            written: rules.map(|rule| rule.name.as_str()).collect(),
            uses: HashMap::new(),
        }
    }

    fn unique(&mut self, way: Direction, index: usize, rule: &crd::Rule, field: Field) -> Name {
        let name = Name::from(
            self.made_up
                .get(&(way, index))
                .unwrap_or(&rule.name)
                .as_str(),
        );
        let uses = self.uses.entry(name.clone()).or_default();
        *uses += 1;
        if *uses == 1 {
            return name;
        }
        field.at("name").report(format!(
            "another rule is named {} too: rename or remove one",
            quoted(&name)
        ));
        loop {
            let numbered = format!("{name}#{uses}");
            if !self.written.contains(numbered.as_str()) {
                return numbered.into();
            }
            *uses += 1;
        }
    }
}

fn rule(
    rule: &crd::Rule,
    name: Name,
    direction: Direction,
    home: Option<&Name>,
    field: Field,
) -> RuleSpec {
    let applied_to = applied_to(&rule.applied_to, home, field);
    let peers = match direction {
        Direction::Ingress => field.each("from", &rule.from, |it, at| peer::peer(it, home, at)),
        Direction::Egress => destinations(rule, home, field),
    };
    let mut traffic = field.each("ports", &rule.ports, traffic::custom_port);
    traffic.extend(field.each("protocols", &rule.protocols, traffic::protocol));
    if rule.action.is_none() {
        let field = field.at("action");
        field.report("set it to Allow, Drop, Reject or Pass");
    }
    let defective = !rule.l7_protocols.is_empty();
    if defective {
        let field = field.at("l7Protocols");
        field.unsupported("l7Protocols", "match by ports alone");
    }
    let label = || (!rule.log_label.is_empty()).then(|| shared::name(&rule.log_label));
    RuleSpec {
        name: Some(name),
        direction,
        action: action(rule),
        log: rule.enable_logging.then(|| Log { label: label() }),
        applied_to,
        peers: peers.into(),
        traffic: traffic.into(),
        defective,
    }
}

fn destinations(rule: &crd::Rule, home: Option<&Name>, field: Field) -> Vec<Peer> {
    let peers = field.each("to", &rule.to, |it, at| peer::peer(it, home, at));
    check_multicast(rule, &peers, field.at("to"));
    let Some(services) = &rule.to_services else {
        return peers;
    };
    let services = field.each("toServices", services, |it, at| peer::service(it, home, at));
    if !(rule.to.is_empty() && rule.ports.is_empty() && rule.protocols.is_empty()) {
        field
            .at("toServices")
            .report("toServices cannot go with to, ports or protocols: move them to another rule");
        vec![Peer::Defective]
    } else if services.is_empty() {
        // Unlike an empty `to`, this matches nothing in Antrea.
        vec![Peer::Pods(selector::no_pods())]
    } else {
        services
    }
}

/// These leave the peers as they are: what the rule matches is not in doubt.
fn check_multicast(rule: &crd::Rule, peers: &[Peer], field: Field) {
    let (multicast, unicast) = block::casts(peers.iter().filter_map(|peer| match peer {
        Peer::Block(block) => Some(block),
        _ => None,
    }));
    if !multicast {
        return;
    }
    if matches!(action(rule), Action::Pass | Action::Reject) {
        field.report("multicast cannot be passed or rejected: use Allow or Drop");
    }
    let mut blocks = rule.to.iter().filter(|peer| peer.ip_block.is_some());
    if unicast
        || blocks.any(|peer| peer.pod_selector.is_some() || peer.namespace_selector.is_some())
    {
        field.report("a multicast ipBlock cannot go with unicast peers: give it a rule of its own");
    }
}
