//! The objects that policies refer to by name: Tiers, groups and Services.

use super::GroupStanding;
use super::table::{HashMap, HashSet, Postings};
use crate::{DEFAULT_TIERS, Defect, GroupName, GroupSpec, Name, NamespacedName, Service};

#[derive(Debug, Default)]
pub struct Catalog {
    pub tiers: HashMap<Name, u8>,
    pub services: HashMap<NamespacedName, Service>,
    groups: HashMap<GroupName, GroupSpec>,
    parents: Postings<GroupName, GroupName>,
}

#[derive(Clone)]
pub enum Resolved<'a> {
    /// The group itself, or those of its children that exist, each once.
    Parts(Vec<&'a GroupSpec>),
    NestedTooDeep(&'a Name),
    /// With the sound children, to which a policy is still applied.
    Defective(Defect, Vec<&'a GroupSpec>),
}

pub fn default_tier(name: &str) -> Option<u8> {
    let mut tiers = DEFAULT_TIERS.into_iter();
    tiers.find_map(|(tier, priority)| (tier == name).then_some(priority))
}

impl Catalog {
    /// The groups that may now resolve otherwise.
    pub fn put_group(&mut self, name: GroupName, spec: Option<GroupSpec>) -> Vec<GroupName> {
        if self.groups.get(&name) == spec.as_ref() {
            return Vec::new();
        }
        if let Some(GroupSpec::Children(children)) = self.groups.remove(&name) {
            for child in &children {
                self.parents.remove(&sibling(&name, child), &name);
            }
        }
        if let Some(GroupSpec::Children(children)) = &spec {
            for child in children {
                self.parents.insert(sibling(&name, child), name.clone());
            }
        }
        self.groups.extend(spec.map(|spec| (name.clone(), spec)));
        self.parents.get(&name).chain([name.clone()]).collect()
    }

    /// `None` if there is no such group. It looks one level down and no further, so a cycle is
    /// only a group that is nested too deep.
    pub fn resolve(&self, name: &GroupName) -> Option<Resolved<'_>> {
        let children = match self.groups.get(name)? {
            GroupSpec::Children(children) => children,
            GroupSpec::Defective(defect) => {
                return Some(Resolved::Defective(defect.clone(), Vec::new()));
            }
            spec => return Some(Resolved::Parts(vec![spec])),
        };
        let (mut parts, mut too_deep, mut defect) = (Vec::new(), None, None);
        let mut named = HashSet::default();
        let distinct = children.iter().enumerate();
        for (index, child) in distinct.filter(|(_, child)| named.insert(*child)) {
            match self.groups.get(&sibling(name, child)) {
                Some(GroupSpec::Defective(Defect { field, reason })) => {
                    defect.get_or_insert_with(|| Defect {
                        field: format!("spec.childGroups[{index}]"),
                        reason: format!("child group {child:?} has a defect in {field}: {reason}"),
                    });
                }
                Some(GroupSpec::Children(own)) if !own.is_empty() => {
                    too_deep.get_or_insert(child);
                }
                spec => parts.extend(spec),
            }
        }
        Some(match (defect, too_deep) {
            (None, None) => Resolved::Parts(parts),
            (None, Some(child)) => Resolved::NestedTooDeep(child),
            (Some(defect), None) => Resolved::Defective(defect, parts),
            (Some(defect), Some(_)) => Resolved::Defective(defect, Vec::new()),
        })
    }

    pub fn standing(&self, name: &GroupName) -> Option<GroupStanding> {
        Some(match self.resolve(name)? {
            Resolved::Parts(_) => GroupStanding::Computed,
            Resolved::NestedTooDeep(child) => GroupStanding::NestedTooDeep(child.clone()),
            Resolved::Defective(defect, _) => GroupStanding::Defective(defect),
        })
    }
}

fn sibling(group: &GroupName, name: &Name) -> GroupName {
    GroupName {
        namespace: group.namespace.clone(),
        name: name.clone(),
    }
}
