//! The CEL rules: what the API server refuses by itself. The webhook refuses all of it again.
//!
//! Two limits decide what can be here.
//! - Cost. No list of a policy has a bound, so the API server reckons with a million peers or ports.
//!   A rule on one may take 9 steps, and all rules of a CRD 95, which ClusterNetworkPolicy nearly
//!   spends. That rules out looking into a peer's selectors or CIDRs, and comparing rule names.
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

/// Adds a rule that a stored value need not meet while it stays as it is. Before Kubernetes 1.33,
/// the API server makes no such allowance for a write of the status.
fn check_changed(schema: &mut Value, path: &str, rule: &str, message: &str) {
    let rule = format!("oldSelf.hasValue() && self == oldSelf.value() || ({rule})");
    check(schema, path, &rule, message)["optionalOldSelf"] = true.into();
}

fn unsupported(schema: &mut Value, field: &str, unless: &str, instead: &str) {
    let message = format!("Seine does not support {field} yet: {instead}");
    check_changed(schema, &format!("spec.{field}"), unless, &message);
}

const NO_SOURCE: &str = "an unspecified, loopback, link-local, multicast, broadcast or IPv4-mapped \
    address cannot be a source: use addresses that the Nodes' network routes";

/// Of an address or a CIDR. CEL's functions for addresses need Kubernetes 1.31, so this knows only
/// the usual spellings.
fn may_be_source(text: &str) -> String {
    let v4 = "127|169[.]254|22[4-9]|23[0-9]";
    let v6 = "::ffff:[0-9]+[.]|fe[89ab][0-9a-f]:|ff[0-9a-f]{2}:";
    let single = "0[.]0[.]0[.]0|(255[.]){3}255|::1?";
    format!("!{text}.matches('(?i)^(({single})(/|$)|({v4})[.]|{v6})')")
}

/// Without a bound, reading an address is over the budget. None is longer.
fn bound_address(schema: &mut Value, path: &str) {
    at(schema, path)["maxLength"] = 64.into();
}

pub fn egress(schema: &mut Value) {
    let empty = "size(self) == 0";
    unsupported(schema, "bandwidth", "false", "remove it");
    unsupported(schema, "egressIPs", empty, "set one address in egressIP");
    let instead = "name one pool in externalIPPool";
    unsupported(schema, "externalIPPools", empty, instead);
    let ways = ["egressIP", "externalIPPool", "egressIPs", "externalIPPools"];
    let ways = ways.map(|name| format!("has(self.{name}) && size(self.{name}) > 0"));
    let message = "set egressIP, externalIPPool or both";
    check_changed(schema, "spec", &ways.join(" || "), message);
    bound_address(schema, "spec.egressIP");
    check_changed(schema, "spec.egressIP", &may_be_source("self"), NO_SOURCE);
}

/// CEL cannot order addresses, so reversed and overlapping ranges are left to the webhook.
pub fn pool(schema: &mut Value) {
    let instead = "remove it, and use free addresses of the Nodes' subnet, not its gateway";
    unsupported(schema, "subnetInfo", "false", instead);

    let fields = ["cidr", "start", "end"];
    at(schema, "spec.ipRanges")["maxItems"] = 1024.into();
    for name in fields {
        bound_address(at(schema, "spec.ipRanges[]"), name);
    }
    let mut every_range = |test: &str, message: &str| {
        let rule = format!("self.all(r, {test})");
        check_changed(schema, "spec.ipRanges", &rule, message);
    };
    every_range(
        "has(r.cidr) ? !has(r.start) && !has(r.end) : has(r.start) && has(r.end)",
        "in each range, set either cidr, or both start and end",
    );
    let sources = fields.map(|name| {
        let field = format!("r.{name}");
        format!("(!has({field}) || {})", may_be_source(&field))
    });
    every_range(&sources.join(" && "), NO_SOURCE);
    every_range(
        "!has(r.start) || !has(r.end) || r.start.contains(':') == r.end.contains(':')",
        "start and end are of different IP families: give each family a range of its own",
    );
    every_range(
        "!has(r.cidr) || !r.cidr.matches('^[0-9.]+/3[12]$|/128$')",
        "this cidr has only network and broadcast addresses, which are never used: \
        give the range as start and end",
    );
}
