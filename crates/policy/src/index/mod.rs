//! Each Node's view and each policy's standing, kept up to date at a cost in proportion to the
//! change. Results depend on the present inputs alone, never on the order in which they came.
//!
//! [`Index::settle`] takes four steps:
//! 1. `apply` stores the inputs, moves Pods between `sets`, files `egresses`, and marks what is stale.
//! 2. `ownership` decides whose the addresses are that were claimed or given up.
//! 3. `policies` compiles each stale policy to a `plan`, in which selectors have become groups.
//! 4. `followers` get the changed members of their `peers`, and their part of each stale plan.

mod apply;
mod blocks;
mod catalog;
mod compile;
mod definition;
mod egresses;
mod follower;
mod followers;
mod inventory;
mod ordered;
mod ownership;
mod peers;
mod plan;
mod policies;
mod resolver;
mod sets;
mod table;
mod template;
mod term;

use std::collections::BTreeSet;
use std::mem;

use seine_model::policy::{Delta, PolicyId, PolicyName, View};

use crate::{Defect, GroupName, Input, Name};

/// Nothing but [`Self::settle`] sees an update: all else reads the state that it left.
#[derive(Debug, Default)]
pub struct Index {
    queued: Vec<Input>,
    sources: Sources,
    policies: policies::Policies,
    followers: followers::Followers,
}

/// What plans and views are computed from.
#[derive(Debug, Default)]
struct Sources {
    inventory: inventory::Inventory,
    ownership: ownership::Ownership,
    catalog: catalog::Catalog,
    sets: sets::Sets,
    egresses: egresses::Egresses,
}

/// Each list has an entry once, in no particular order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settled {
    /// The followed Nodes that have a delta waiting, from this time or from an earlier one.
    pub nodes: Vec<Name>,
    /// Their standing may have changed, or they are gone.
    pub policies: Vec<PolicyName>,
    /// Likewise.
    pub groups: Vec<GroupName>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    pub id: PolicyId,
    pub generation: i64,
    /// The Nodes that exist and have a selected Pod. The view of each holds the policy.
    pub span: BTreeSet<Name>,
    pub problem: Option<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    /// The policy is Failed: by its own defects, an unknown Tier, or a group that it uses.
    Defects(Vec<Defect>),
    /// The policy is Pending: this Group could select Pods beyond its Namespace.
    AppliedToUnsupportedGroup(GroupName),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupStanding {
    Computed,
    /// This child has children.
    NestedTooDeep(Name),
    Defective(Defect),
}

impl Index {
    pub fn update(&mut self, mut input: Input) {
        // At once, since a whole cluster may be queued before the first `settle`.
        if let Input::Pod(_, Some(pod)) = &mut input {
            self.sources.inventory.share(pod);
        }
        self.queued.push(input);
    }

    pub fn settle(&mut self) -> Settled {
        let mut groups = BTreeSet::new();
        for input in mem::take(&mut self.queued) {
            groups.extend(self.apply(input));
        }
        self.reassign_addresses();
        let policies = self.policies.settle(&mut self.sources, &mut self.followers);
        Settled {
            nodes: self.followers.settle(&mut self.sources, &self.policies),
            policies,
            groups: groups.into_iter().collect(),
        }
    }

    /// A snapshot, from which changes are tracked. Called again, it starts afresh. The Node need
    /// not have an object.
    pub fn follow(&mut self, node: &Name) -> View {
        self.followers
            .follow(node, &mut self.sources, &self.policies)
    }

    pub fn unfollow(&mut self, node: &Name) {
        self.followers
            .unfollow(node, &mut self.sources, &self.policies);
    }

    /// The least that turns what the Node was last given into its view. What waits to be taken is
    /// never larger than those two together.
    pub fn take_delta(&mut self, node: &Name) -> Option<Delta> {
        self.followers.take_delta(node)
    }

    pub fn policy_count(&self) -> usize {
        self.policies.len()
    }

    pub fn standing(&self, policy: &PolicyName) -> Option<Standing> {
        self.policies.standing(&self.sources, policy)
    }

    pub fn group_standing(&self, group: &GroupName) -> Option<GroupStanding> {
        self.sources.catalog.standing(group)
    }
}
