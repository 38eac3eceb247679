//! The CEL rules: what the API server refuses by itself. The webhook refuses all of it again.
//!
//! Two limits decide what can be here.
//! - Cost. No list has a bound, so the API server reckons with a million peers or ports. A rule on
//!   one may take 9 steps, and all rules of a CRD 95, which ClusterNetworkPolicy nearly spends. That
//!   rules out looking into a peer's selectors or CIDRs, and comparing rule names.
//! - Stored objects. The API server overlooks a broken rule only while the whole list around it is
//!   unchanged. So a policy's unsupported fields are left to the webhook, or one `fqdn` would freeze
//!   the other rules.

use serde_json::Value;

use super::schema::{at, check};

pub const APPLIED_TO: [&str; 3] = [
    "spec.appliedTo[]",
    "spec.ingress[].appliedTo[]",
    "spec.egress[].appliedTo[]",
];
pub const PEERS: [&str; 2] = ["spec.ingress[].from[]", "spec.egress[].to[]"];

const DEFAULT_TIERS: &str = "{'emergency': 50, 'securityops': 100, 'networkops': 150, \
    'platform': 200, 'application': 250, 'baseline': 253}";

pub fn policy(schema: &mut Value) {
    let every_rule = |test: &str| {
        format!(
            "(!has(self.ingress) || self.ingress.all(r, {test}))
            && (!has(self.egress) || self.egress.all(r, {test}))"
        )
    };
    check(
        schema,
        "spec",
        &format!(
            "has(self.appliedTo) && size(self.appliedTo) > 0 ? {} : {}
            && (has(self.ingress) && size(self.ingress) > 0 || has(self.egress) && size(self.egress) > 0)",
            every_rule("!has(r.appliedTo) || size(r.appliedTo) == 0"),
            every_rule("has(r.appliedTo) && size(r.appliedTo) > 0"),
        ),
        "set appliedTo either in spec or in every rule, and not in both",
    );
    check(
        schema,
        "spec",
        &format!(
            "!has(self.tier) || !(self.tier in ['baseline', 'Baseline']) || {}",
            every_rule("r.action != 'Pass'")
        ),
        "nothing follows the baseline Tier, so it has no Pass: use another action or Tier",
    );
    check(
        schema,
        "spec.egress[]",
        "!has(self.toServices) || (!has(self.to) || size(self.to) == 0)
        && (!has(self.ports) || size(self.ports) == 0)
        && (!has(self.protocols) || size(self.protocols) == 0)",
        "toServices cannot go with to, ports or protocols: move them to another rule",
    );
    for place in ["spec.ingress[].ports[]", "spec.egress[].ports[]"] {
        check(
            schema,
            place,
            // A named port breaks it by a type error: a test of the type is over the budget.
            "has(self.endPort) ? has(self.port) && self.port <= self.endPort : true",
            "endPort needs a number in port that is not above it: set that to the first port of the range",
        );
        check(
            schema,
            place,
            "has(self.sourceEndPort) ? has(self.sourcePort) && self.sourcePort <= self.sourceEndPort : true",
            "sourceEndPort needs a sourcePort that is not above it: set that to the first port of the range",
        );
    }
    for place in APPLIED_TO {
        let entry = at(schema, place);
        alone(entry, "group", &["podSelector", "namespaceSelector"]);
    }
    for place in PEERS {
        let peer = at(schema, place);
        let others = ["podSelector", "namespaceSelector", "ipBlock"];
        alone(peer, "group", &others);
        alone(peer, "serviceAccount", &others);
        alone(peer, "nodeSelector", &others);
        alone(peer, "namespaces", &["namespaceSelector"]);
        block(peer, "ipBlock");
    }
}

/// Refuses `field` beside any of `others`, as far as this place has such fields.
fn alone(entry: &mut Value, field: &str, others: &[&str]) {
    let properties = &entry["properties"];
    let set = match properties[field]["type"].as_str() {
        None => return,
        Some("string") => format!("has(self.{field}) && self.{field} != ''"),
        Some(_) => format!("has(self.{field})"),
    };
    let others = others.iter().filter(|name| properties.get(name).is_some());
    let others = Vec::from_iter(others.copied());
    let any = Vec::from_iter(others.iter().map(|name| format!("has(self.{name})")));
    check(
        entry,
        "",
        &format!("{set} && ({}) ? false : true", any.join(" || ")),
        &format!(
            "{field} cannot go with {}: give it an entry of its own",
            others.join(" or ")
        ),
    );
}

fn block(schema: &mut Value, path: &str) {
    let message = "cidr is missing: set it to a range such as 10.0.0.0/8";
    check(schema, path, "has(self.cidr)", message);
}

/// Rules that need the name are on the whole object, which every write changes. They compare with
/// the old object themselves, so that a stored one stays writable.
pub fn tier(schema: &mut Value) {
    let priority = |tier| format!("(has({tier}.spec) ? {tier}.spec.priority : 0)");
    let (new, old) = (priority("self"), priority("oldSelf"));
    let default = format!("self.metadata.name in {DEFAULT_TIERS}");
    let as_default = format!("{DEFAULT_TIERS}[self.metadata.name] == {new}");
    check(
        schema,
        "",
        &format!("oldSelf.hasValue() || !({default}) || {as_default}"),
        "this is the name of a default Tier, which has a fixed priority: choose another name",
    )["optionalOldSelf"] = true.into();
    check(
        schema,
        "",
        &format!(
            "oldSelf.hasValue() || {default}
            || {new} < 250 && {DEFAULT_TIERS}.all(name, {DEFAULT_TIERS}[name] != {new})"
        ),
        "this priority is reserved: choose one below 250, other than 50, 100, 150 and 200",
    )["optionalOldSelf"] = true.into();
    check(
        schema,
        "",
        &format!("{new} == {old} || {default} && {as_default}"),
        "a Tier's priority cannot change: create another Tier and move the policies to it",
    );
}

pub fn group(schema: &mut Value) {
    let has = |name| format!("has(self.{name})");
    let fields = &at(schema, "spec")["properties"];
    let ways = [
        "podSelector",
        "externalEntitySelector",
        "nodeSelector",
        "ipBlocks",
        "serviceReference",
        "childGroups",
    ];
    let ways = ways.into_iter().filter(|name| fields.get(name).is_some());
    let rule = format!(
        "[{}, has(self.namespaceSelector) && !has(self.podSelector) && !has(self.externalEntitySelector)]
        .filter(set, set).size() <= 1",
        Vec::from_iter(ways.map(has)).join(", ")
    );
    check(
        schema,
        "spec",
        &rule,
        "a group selects in one way, and only podSelector and namespaceSelector go together: \
        make a group for each, and join them with childGroups",
    );
    check(
        schema,
        "spec.externalEntitySelector",
        "false",
        "Seine does not support externalEntitySelector yet: select the addresses with ipBlocks",
    );
    block(schema, "spec.ipBlocks[]");
    // On creation only: searching the old list as well is over the budget.
    check(
        schema,
        "",
        "oldSelf.hasValue() || !has(self.spec) || !has(self.spec.childGroups)
        || !(self.metadata.name in self.spec.childGroups)",
        "a group cannot be its own child: remove its name from childGroups",
    )["optionalOldSelf"] = true.into();
}
