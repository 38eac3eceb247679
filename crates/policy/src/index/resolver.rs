//! Looks up the names in one policy, and notes what it read and what it found wrong.

use std::{fmt, ptr};

use seine_model::policy::{Direction, PolicyName};

use super::catalog::{Catalog, Resolved, default_tier};
use super::definition::{Definition, PodSet, Scope};
use super::inventory::Inventory;
use super::plan::RelativePeer;
use super::table::{HashMap, HashSet};
use super::{Problem, blocks};
use crate::{
    AppliedTo, Defect, GroupName, GroupSpec, Name, NamespacedName, Namespaces, Peer, PolicySpec,
};

/// Something besides the policy that its rules depend on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reference {
    Tier(Name),
    Group(GroupName),
    /// Its selector.
    Service(NamespacedName),
    /// Whether this Namespace is logged.
    Logging(Name),
}

/// A rule's index is among those of its direction.
#[derive(Clone, Copy)]
pub enum Field {
    AppliedTo,
    RuleAppliedTo(Direction, u32),
    Peers(Direction, u32),
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Direction::{Egress, Ingress};
        match self {
            Self::AppliedTo => f.write_str("spec.appliedTo"),
            Self::RuleAppliedTo(Ingress, index) => write!(f, "spec.ingress[{index}].appliedTo"),
            Self::RuleAppliedTo(Egress, index) => write!(f, "spec.egress[{index}].appliedTo"),
            Self::Peers(Ingress, index) => write!(f, "spec.ingress[{index}].from"),
            Self::Peers(Egress, index) => write!(f, "spec.egress[{index}].to"),
        }
    }
}

#[derive(Default)]
pub struct ResolvedPeers {
    pub fixed: Vec<Definition>,
    pub relative: Vec<RelativePeer>,
    /// There is a defective one besides.
    pub defective: bool,
}

type Parts<'a> = Vec<&'a GroupSpec>;

/// What a list has of groups so far. It takes nothing twice, so it cannot outgrow the objects
/// that it names, however often it and its groups repeat each other.
#[derive(Default)]
pub struct Taken {
    groups: HashSet<GroupName>,
    parts: HashSet<*const GroupSpec>,
}

impl Taken {
    fn new_parts<'a>(&mut self, mut parts: Parts<'a>) -> Parts<'a> {
        parts.retain(|part| self.parts.insert(ptr::from_ref(*part)));
        parts
    }
}

pub struct Resolver<'a> {
    catalog: &'a Catalog,
    inventory: &'a Inventory,
    /// Many rules may name one group.
    groups: HashMap<GroupName, Option<Resolved<'a>>>,
    references: HashSet<Reference>,
    defects: Vec<Defect>,
    unsupported: Option<GroupName>,
}

impl<'a> Resolver<'a> {
    pub fn new(catalog: &'a Catalog, inventory: &'a Inventory, spec: &PolicySpec) -> Self {
        Self {
            catalog,
            inventory,
            groups: HashMap::default(),
            references: HashSet::default(),
            defects: spec.defects.to_vec(),
            unsupported: None,
        }
    }

    pub fn finish(mut self) -> (Box<[Reference]>, Option<Problem>) {
        let mut references = Vec::from_iter(self.references);
        references.sort_unstable();
        self.defects.dedup();
        let problem = match self.defects.is_empty() {
            true => self.unsupported.map(Problem::AppliedToUnsupportedGroup),
            false => Some(Problem::Defects(self.defects)),
        };
        (references.into(), problem)
    }

    pub fn tier(&mut self, name: &Name) -> Option<u8> {
        default_tier(name).or_else(|| {
            self.references.insert(Reference::Tier(name.clone()));
            let priority = self.catalog.tiers.get(name).copied();
            if priority.is_none() {
                let reason = format!("there is no Tier {name:?}; create it, or name another");
                self.defect("spec.tier", reason);
            }
            priority
        })
    }

    pub fn is_logged(&mut self, policy: &PolicyName) -> bool {
        let Some(name) = &policy.namespace else {
            return false;
        };
        self.references.insert(Reference::Logging(name.clone()));
        let namespace = self.inventory.namespace(name);
        namespace.is_some_and(|namespace| namespace.logging)
    }

    pub fn applied_to(
        &mut self,
        entries: &[AppliedTo],
        field: Field,
        taken: &mut Taken,
    ) -> Vec<PodSet> {
        let mut sets = Vec::new();
        for entry in entries {
            match entry {
                AppliedTo::Pods(selector) => sets.push(PodSet::selected_by(selector)),
                AppliedTo::ServiceAccount(account) => sets.push(PodSet::running_as(account)),
                AppliedTo::Group(group) if !taken.groups.insert(group.clone()) => {}
                AppliedTo::Group(group) => {
                    let (Ok(parts) | Err(parts)) = self.parts(group, field);
                    if parts.iter().any(|part| matches!(part, GroupSpec::Nodes(_))) {
                        let reason = format!(
                            "group {:?} selects Nodes, and Seine does not apply policy to Nodes yet",
                            group.name
                        );
                        self.defect(field, reason);
                    }
                    if parts.iter().any(|part| reaches_beyond(group, part)) {
                        self.unsupported.get_or_insert_with(|| group.clone());
                    } else {
                        let parts = taken.new_parts(parts);
                        sets.extend(parts.into_iter().filter_map(|part| self.pods_of(part)));
                    }
                }
            }
        }
        sets
    }

    pub fn peers(&mut self, peers: &[Peer], direction: Direction, index: u32) -> ResolvedPeers {
        let mut resolved = ResolvedPeers::default();
        let (fixed, relative) = (&mut resolved.fixed, &mut resolved.relative);
        let (mut all_blocks, mut taken) = (Vec::new(), Taken::default());
        for peer in peers {
            match peer {
                Peer::Pods(selector) => fixed.push(Definition::Pods(PodSet::selected_by(selector))),
                Peer::SameNamespace(pods) => relative.push(RelativePeer {
                    same_labels: None,
                    pods: pods.clone(),
                }),
                Peer::SameLabels { keys, pods } => relative.push(RelativePeer {
                    same_labels: Some(keys.clone()),
                    pods: pods.clone(),
                }),
                Peer::ServiceAccount(name) => {
                    fixed.push(Definition::Pods(PodSet::running_as(name)))
                }
                Peer::Nodes(selector) => fixed.push(Definition::Nodes(selector.clone())),
                Peer::Block(block) => all_blocks.push(block),
                Peer::Group(group) if !taken.groups.insert(group.clone()) => {}
                Peer::Group(group) => {
                    let parts = self.parts(group, Field::Peers(direction, index));
                    resolved.defective |= parts.is_err();
                    for part in taken.new_parts(parts.unwrap_or_default()) {
                        match part {
                            GroupSpec::Nodes(nodes) => fixed.push(Definition::Nodes(nodes.clone())),
                            GroupSpec::Blocks(blocks) => all_blocks.extend(blocks),
                            part => fixed.extend(self.pods_of(part).map(Definition::Pods)),
                        }
                    }
                }
                Peer::Service(name) if direction == Direction::Egress => {
                    fixed.push(Definition::Service(name.clone()));
                }
                Peer::Service(_) => {}
                Peer::Defective => resolved.defective = true,
            }
        }
        // One group for all of them, as each distinct set of groups costs a datapath a table.
        let nets = blocks::flatten(&all_blocks);
        if !nets.is_empty() {
            fixed.push(Definition::Blocks(nets));
        }
        resolved
    }

    /// `Err` if the group is defective, with its sound children.
    fn parts(&mut self, group: &GroupName, field: Field) -> Result<Parts<'a>, Parts<'a>> {
        self.references.insert(Reference::Group(group.clone()));
        let name = &group.name;
        let known = self.groups.entry(group.clone());
        let (reason, sound) = match known.or_insert_with(|| self.catalog.resolve(group)).clone() {
            None => return Ok(Vec::new()),
            Some(Resolved::Parts(parts)) => return Ok(parts),
            Some(Resolved::NestedTooDeep(child)) => (
                format!("group {name:?} is nested too deep, as its child {child:?} has children"),
                Vec::new(),
            ),
            Some(Resolved::Defective(Defect { field, reason }, sound)) => (
                format!("group {name:?} has a defect in {field}: {reason}"),
                sound,
            ),
        };
        self.defect(field, reason);
        Err(sound)
    }

    fn pods_of(&mut self, part: &GroupSpec) -> Option<PodSet> {
        match part {
            GroupSpec::Pods(selector) => Some(PodSet::selected_by(selector)),
            GroupSpec::Service(name) => {
                self.references.insert(Reference::Service(name.clone()));
                let selector = self.catalog.services.get(name)?.selector.as_ref()?;
                Some(PodSet::new(Scope::named(&name.namespace), selector))
            }
            _ => None,
        }
    }

    pub fn defect(&mut self, field: impl fmt::Display, reason: String) {
        let field = field.to_string();
        self.defects.push(Defect { field, reason });
    }
}

/// Decided by the definition and not by today's Pods, so that no tenant's policy governs another's.
fn reaches_beyond(group: &GroupName, part: &GroupSpec) -> bool {
    group.namespace.as_ref().is_some_and(|own| match part {
        GroupSpec::Pods(pods) => !matches!(&pods.namespaces, Namespaces::Named(n) if n == own),
        GroupSpec::Service(service) => service.namespace != *own,
        _ => false,
    })
}
