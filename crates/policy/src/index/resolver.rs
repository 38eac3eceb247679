//! Looks up the names in one policy, and notes what it read and what it found wrong.

use std::fmt;

use seine_model::policy::{Direction, PolicyName};

use super::catalog::{Catalog, Resolved, default_tier};
use super::definition::{Definition, PodSet, Scope};
use super::inventory::Inventory;
use super::plan::RelativePeer;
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

pub struct Resolver<'a> {
    catalog: &'a Catalog,
    inventory: &'a Inventory,
    references: Vec<Reference>,
    defects: Vec<Defect>,
    unsupported: Option<GroupName>,
}

impl<'a> Resolver<'a> {
    pub fn new(catalog: &'a Catalog, inventory: &'a Inventory, spec: &PolicySpec) -> Self {
        Self {
            catalog,
            inventory,
            references: Vec::new(),
            defects: spec.defects.to_vec(),
            unsupported: None,
        }
    }

    pub fn finish(mut self) -> (Box<[Reference]>, Option<Problem>) {
        self.references.sort_unstable();
        self.references.dedup();
        self.defects.dedup();
        let problem = match self.defects.is_empty() {
            true => self.unsupported.map(Problem::AppliedToUnsupportedGroup),
            false => Some(Problem::Defects(self.defects)),
        };
        (self.references.into(), problem)
    }

    pub fn tier(&mut self, name: &Name) -> Option<u8> {
        default_tier(name).or_else(|| {
            self.references.push(Reference::Tier(name.clone()));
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
        self.references.push(Reference::Logging(name.clone()));
        let namespace = self.inventory.namespace(name);
        namespace.is_some_and(|namespace| namespace.logging)
    }

    pub fn applied_to(&mut self, entries: &[AppliedTo], field: Field) -> Vec<PodSet> {
        let mut sets = Vec::new();
        for entry in entries {
            match entry {
                AppliedTo::Pods(selector) => sets.push(PodSet::selected_by(selector)),
                AppliedTo::ServiceAccount(account) => sets.push(PodSet::running_as(account)),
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
        let mut all_blocks = Vec::new();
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
                Peer::Group(group) => {
                    let parts = self.parts(group, Field::Peers(direction, index));
                    resolved.defective |= parts.is_err();
                    for part in parts.unwrap_or_default() {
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
        self.references.push(Reference::Group(group.clone()));
        let name = &group.name;
        let (reason, parts) = match self.catalog.resolve(group) {
            None => return Ok(Vec::new()),
            Some(Resolved::Parts(parts)) => return Ok(parts),
            Some(Resolved::NestedTooDeep(child)) => (
                format!("group {name:?} selects nothing, as its child {child:?} has children"),
                Ok(Vec::new()),
            ),
            Some(Resolved::Defective(Defect { field, reason }, sound)) => (
                format!("group {name:?} has a defect in {field}: {reason}"),
                Err(sound),
            ),
        };
        self.defect(field, reason);
        parts
    }

    fn pods_of(&mut self, part: &GroupSpec) -> Option<PodSet> {
        match part {
            GroupSpec::Pods(selector) => Some(PodSet::selected_by(selector)),
            GroupSpec::Service(name) => {
                self.references.push(Reference::Service(name.clone()));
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
