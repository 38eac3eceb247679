//! The policies, the Pods' links, and the profiles that the links share.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use seine_model::PodLink;
use seine_model::policy::{Direction, Policy, PolicyId, Rule, RuleId, Selection, Subject};

use super::digest::{Digest, ProfileId};
use super::rules::Rules;

#[derive(Default)]
pub struct Subjects {
    policies: BTreeMap<PolicyId, Arc<Policy>>,
    /// How many of the policies' rules have each id.
    rule_ids: HashMap<RuleId, u32>,
    /// In the order of [`Direction::ALL`].
    links: BTreeMap<PodLink, [ProfileId; 2]>,
    profiles: BTreeMap<ProfileId, Profile>,
}

/// One direction of the Pods that are selected alike. Its id outlasts any edit of its rules.
pub struct Profile {
    pub direction: Direction,
    selection: Selection,
    pub links: BTreeSet<PodLink>,
}

/// What one transaction's rows have touched.
#[derive(Default)]
pub struct Edits {
    /// New, gone, or with other rules.
    pub profiles: BTreeSet<ProfileId>,
    pub links: Vec<PodLink>,
    pub rules: Vec<RuleId>,
    /// Profiles that lost their last link, unless a later row has given them another.
    deserted: Vec<ProfileId>,
}

impl Profile {
    fn new(direction: Direction, selection: &Selection) -> Self {
        let mut selection = selection.clone();
        if direction == Direction::Egress {
            // A named port is the receiver's.
            selection.ports = Arc::default();
        }
        Self {
            direction,
            selection,
            links: BTreeSet::new(),
        }
    }

    fn id(&self) -> ProfileId {
        // Exits are no concern of policy.
        let Selection {
            groups,
            ports,
            exits: _,
        } = &self.selection;
        let mut digest = Digest::default();
        digest.number(self.direction as u64);
        digest.number(groups.len() as u64);
        groups.iter().for_each(|group| digest.number(group.0));
        for port in ports.iter() {
            digest.number(port.name.len() as u64);
            digest.bytes(port.name.as_bytes());
            digest.number(port.protocol.number().into());
            digest.number(port.number.into());
        }
        digest.finish()
    }

    fn is_subject_to(&self, rule: &Rule) -> bool {
        rule.direction == self.direction && self.selection.is_subject_to(rule)
    }
}

impl Subjects {
    pub fn set_policy(&mut self, id: PolicyId, new: Option<&Arc<Policy>>, edits: &mut Edits) {
        let old = self.policies.get(&id);
        let is_same =
            |(old, new): (&Arc<Policy>, _)| Arc::ptr_eq(old, new) || old.rules == new.rules;
        if old.zip(new).is_some_and(is_same) {
            return;
        }
        let old = match new {
            Some(new) => self.policies.insert(id, new.clone()),
            None => self.policies.remove(&id),
        };
        let [old, new] = [old.as_ref(), new].map(|policy| policy.map_or(&[][..], |it| &it.rules));

        for (id, profile) in &self.profiles {
            if !edits.profiles.contains(id)
                && old
                    .iter()
                    .chain(new)
                    .any(|rule| profile.is_subject_to(rule))
            {
                edits.profiles.insert(*id);
            }
        }
        for rule in new {
            let count = self.rule_ids.entry(rule.id).or_default();
            *count += 1;
            if *count == 1 {
                edits.rules.push(rule.id);
            }
        }
        for rule in old {
            let count = self.rule_ids.entry(rule.id).or_insert(1);
            *count -= 1;
            if *count == 0 {
                self.rule_ids.remove(&rule.id);
                edits.rules.push(rule.id);
            }
        }
    }

    pub fn set_link(&mut self, link: PodLink, subject: Option<&Subject>, edits: &mut Edits) {
        edits.links.push(link);
        for id in self.links.remove(&link).into_iter().flatten() {
            if let Some(profile) = self.profiles.get_mut(&id) {
                profile.links.remove(&link);
                edits.deserted.push(id);
            }
        }
        let Some(Subject::Selected(selection)) = subject else {
            return;
        };
        let ids = Direction::ALL.map(|direction| {
            let new = Profile::new(direction, selection);
            let id = new.id();
            let profile = self.profiles.entry(id).or_insert_with(|| {
                edits.profiles.insert(id);
                new
            });
            profile.links.insert(link);
            id
        });
        self.links.insert(link, ids);
    }

    /// Called after a transaction's last row, so that a profile which passes from one link to
    /// another is not compiled again.
    pub fn drop_deserted(&mut self, edits: &mut Edits) {
        for id in edits.deserted.drain(..) {
            if self.profile(id).is_some_and(|it| it.links.is_empty()) {
                self.profiles.remove(&id);
                edits.profiles.insert(id);
            }
        }
    }

    pub fn profile(&self, id: ProfileId) -> Option<&Profile> {
        self.profiles.get(&id)
    }

    pub fn profile_ids(&self) -> impl Iterator<Item = ProfileId> {
        self.profiles.keys().copied()
    }

    pub fn profile_of(&self, link: PodLink, direction: Direction) -> Option<ProfileId> {
        Some(self.links.get(&link)?[direction as usize])
    }

    pub fn rules(&self, id: ProfileId) -> Option<Arc<Rules>> {
        let profile = self.profile(id)?;
        Some(Arc::new(Rules::new(
            self.policies.values(),
            |rule| profile.is_subject_to(rule),
            profile.selection.ports.clone(),
        )))
    }

    pub fn rule_ids(&self) -> impl Iterator<Item = RuleId> {
        self.rule_ids.keys().copied()
    }

    pub fn has_rule(&self, id: RuleId) -> bool {
        self.rule_ids.contains_key(&id)
    }
}
