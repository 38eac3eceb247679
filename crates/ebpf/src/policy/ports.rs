//! Turns rules into a table of ports, in which the longest match alone gives the verdict: each
//! entry holds the best of its own rules and of all that cover it.

use std::collections::BTreeMap;
use std::rc::Rc;

use seine_model::policy::{NamedPort, Port, PortRange, Rule, Traffic};

use super::digest::{Digest, NONE, TableId};
use super::prefix::Prefix;
use super::verdict::Verdicts;
use crate::map::Plain;
use crate::skeleton::types::port_entry;

const ICMP: u8 = 1;
const ICMPV6: u8 = 58;

/// In ascending order of prefix.
pub type Content = Vec<(Prefix, port_entry)>;

/// A table, and the tables of source ports that it leads to.
pub struct Built {
    pub id: TableId,
    pub content: Content,
    pub sources: BTreeMap<TableId, Content>,
    pub steps: usize,
}

/// Steps are the prefixes that were looked at. They can far outnumber entries, where rules hide
/// one another or many tables come out the same.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub entries: usize,
    pub steps: usize,
}

impl Cost {
    fn within(self, limit: Self) -> Result<(), Self> {
        match self.entries <= limit.entries && self.steps <= limit.steps {
            true => Ok(()),
            false => Err(self),
        }
    }
}

/// One prefix of one rule's destination ports.
struct Span<'a> {
    prefix: Prefix,
    source: PortRange,
    rule: &'a Rule,
}

/// What holds within a prefix.
#[derive(Clone)]
struct Scope {
    prefix: Prefix,
    verdicts: Verdicts,
    sources: Rc<[(Prefix, Verdicts)]>,
    by_source: TableId,
}

/// Whether any packet can match. A named port that the Pod lacks matches none.
pub fn has_traffic(rule: &Rule, ports: &[NamedPort]) -> bool {
    let mut any = false;
    for traffic in &rule.traffic {
        each_prefix(traffic, ports, |_, _| any = true);
        if any {
            break;
        }
    }
    any
}

/// Gives up as soon as the cost passes `limit`, and returns the cost until then.
pub fn build<'a>(
    rules: impl Iterator<Item = &'a Rule>,
    ports: &[NamedPort],
    limit: Cost,
) -> Result<Built, Cost> {
    let mut cost = Cost::default();
    let mut spans = Vec::new();
    for rule in rules {
        for traffic in &rule.traffic {
            each_prefix(traffic, ports, |prefix, source| {
                spans.push(Span {
                    prefix,
                    source,
                    rule,
                });
            });
            cost.steps = spans.len();
            cost.within(limit)?;
        }
    }
    spans.sort_unstable_by_key(|span| span.prefix);

    let outermost = Scope {
        prefix: Prefix::ALL,
        verdicts: Verdicts::default(),
        sources: Rc::default(),
        by_source: NONE,
    };
    let mut open: Vec<Scope> = Vec::new();
    let mut content = Content::new();
    let mut sources = BTreeMap::new();
    for own in spans.chunk_by(|a, b| a.prefix == b.prefix) {
        let prefix = own[0].prefix;
        while open.pop_if(|scope| !scope.prefix.covers(prefix)).is_some() {}
        let outer = open.last().unwrap_or(&outermost);
        let mut scope = narrow(outer, own, &mut cost, limit)?;
        if scope.sources.is_empty() {
            scope.by_source = NONE;
        } else if scope.sources != outer.sources {
            let entry = |(prefix, verdicts): &(Prefix, Verdicts)| (*prefix, verdicts.entry(NONE));
            let table: Content = scope.sources.iter().map(entry).collect();
            scope.by_source = digest(&table);
            if sources.insert(scope.by_source, table).is_none() {
                cost.entries += scope.sources.len();
            }
        }
        if (scope.verdicts, scope.by_source) == (outer.verdicts, outer.by_source) {
            continue;
        }
        content.push((prefix, scope.verdicts.entry(scope.by_source)));
        cost.entries += 1;
        cost.within(limit)?;
        open.push(scope);
    }
    content.shrink_to_fit();
    Ok(Built {
        id: digest(&content),
        content,
        sources,
        steps: cost.steps,
    })
}

/// Adds the spans of one prefix to what holds around it.
fn narrow(outer: &Scope, own: &[Span<'_>], cost: &mut Cost, limit: Cost) -> Result<Scope, Cost> {
    let mut scope = Scope {
        prefix: own[0].prefix,
        ..outer.clone()
    };
    let mut sources = Vec::new();
    for span in own {
        let verdicts = Verdicts::of(span.rule);
        if span.source == PortRange::ALL {
            scope.verdicts = scope.verdicts.and(verdicts);
        } else {
            let before = sources.len();
            sources.extend(Prefix::split(0, span.source).map(|prefix| (prefix, verdicts)));
            // These are held at the size of an entry, and not of a span.
            cost.steps += (sources.len() - before) * 4;
            cost.within(limit)?;
        }
    }
    if !sources.is_empty() || (scope.verdicts != outer.verdicts && !outer.sources.is_empty()) {
        cost.steps += outer.sources.len();
        cost.within(limit)?;
        sources.extend_from_slice(&outer.sources);
        scope.sources = flatten(sources, scope.verdicts).into();
    }
    Ok(scope)
}

/// The entries for source ports, given what holds for all of them.
fn flatten(mut spans: Vec<(Prefix, Verdicts)>, base: Verdicts) -> Vec<(Prefix, Verdicts)> {
    spans.sort_by_key(|(prefix, _)| *prefix);
    let mut open: Vec<(Prefix, Verdicts)> = Vec::new();
    let mut entries = Vec::new();
    for own in spans.chunk_by(|a, b| a.0 == b.0) {
        let prefix = own[0].0;
        while open.pop_if(|(outer, _)| !outer.covers(prefix)).is_some() {}
        let outer = open.last().map_or(base, |(_, verdicts)| *verdicts);
        let verdicts = own.iter().fold(outer, |best, (_, own)| best.and(*own));
        if verdicts != outer {
            open.push((prefix, verdicts));
            entries.push((prefix, verdicts));
        }
    }
    entries
}

/// Gives each prefix of destinations with the source ports that go with it.
fn each_prefix(traffic: &Traffic, ports: &[NamedPort], mut take: impl FnMut(Prefix, PortRange)) {
    let mut range = |protocol, destination, source| {
        Prefix::split(protocol, destination).for_each(|prefix| take(prefix, source));
    };
    match traffic {
        Traffic::Any => take(Prefix::ALL, PortRange::ALL),
        Traffic::Ports {
            protocol,
            destination: Port::Range(destination),
            source,
        } => range(protocol.number(), *destination, *source),
        Traffic::Ports {
            protocol,
            destination: Port::Named(name),
            source,
        } => {
            for port in ports {
                if port.name == *name && port.protocol == *protocol {
                    range(protocol.number(), PortRange::one(port.number), *source);
                }
            }
        }
        Traffic::Icmp { kind, code } => {
            let one = |number: u8| PortRange::one(number.into());
            let [kind, code] = [kind, code].map(|number| number.map_or(PortRange::ALL, one));
            range(ICMP, kind, code);
            range(ICMPV6, kind, code);
        }
    }
}

fn digest(content: &Content) -> TableId {
    let mut digest = Digest::default();
    for (prefix, entry) in content {
        digest.bytes(prefix.key(NONE).bytes());
        digest.bytes(entry.bytes());
    }
    digest.finish()
}
