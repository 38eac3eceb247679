//! Ids that are digests of what they name. Every controller and agent arrives at the same ones, so
//! none is allocated or stored, and a restart or a new leader changes no kernel entry.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::Direction;

/// Must never change. It is SHA-256 so that a tenant cannot make an object with another's id.
fn digest(parts: &[&[u8]]) -> u64 {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    let [a, b, c, d, e, f, g, h, ..]: [u8; 32] = hash.finalize().into();
    // Datapaths keep zero for "none".
    u64::from_be_bytes([a, b, c, d, e, f, g, h]).max(1)
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:016x}", self.0)
            }
        }
    )*};
}

ids!(
    /// One policy object. A new object of the same name has another.
    PolicyId,
    /// One rule as its author sees it. It survives edits of the rule, and so do its counters.
    RuleId,
    /// One way of selecting, such as a pair of label selectors. Its members change; it does not.
    GroupId,
    /// One Pod, as both its object and a CNI request identify it.
    PodId
);

impl PolicyId {
    pub fn of(uid: &str) -> Self {
        Self(digest(&[uid.as_bytes()]))
    }
}

impl RuleId {
    /// `key` tells the rule from the policy's others in that direction.
    pub fn of(policy: PolicyId, direction: Direction, key: &str) -> Self {
        let direction = direction.name().as_bytes();
        Self(digest(&[
            &policy.0.to_be_bytes(),
            direction,
            key.as_bytes(),
        ]))
    }
}

impl GroupId {
    /// `definition` is a canonical encoding of what the group selects.
    pub fn of(definition: &[u8]) -> Self {
        Self(digest(&[definition]))
    }
}

impl PodId {
    /// `uid` is the one that the kubelet uses: for a static Pod, its mirror annotation. Anyone may
    /// write that, so the names are part of the id.
    pub fn of(namespace: &str, name: &str, uid: &str) -> Self {
        Self(digest(&[namespace, name, uid].map(str::as_bytes)))
    }
}

/// Group ids in ascending order, each once, so that equal sets are equal rows.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Groups(Arc<[GroupId]>);

impl Groups {
    pub fn holds(&self, group: GroupId) -> bool {
        self.0.binary_search(&group).is_ok()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let (few, many) = match self.len() <= other.len() {
            true => (self, other),
            false => (other, self),
        };
        few.iter().any(|group| many.holds(*group))
    }
}

impl FromIterator<GroupId> for Groups {
    fn from_iter<I: IntoIterator<Item = GroupId>>(groups: I) -> Self {
        let mut groups = Vec::from_iter(groups);
        groups.sort_unstable();
        groups.dedup();
        Self(groups.into())
    }
}

impl Deref for Groups {
    type Target = [GroupId];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Agents and controllers of two releases must agree on these.
    #[test]
    fn ids_are_the_same_in_every_release() {
        assert_eq!(
            PodId::of("shop", "web", "1").to_string(),
            "b9d5c542ab351959"
        );
        assert_eq!(PolicyId::of("1").to_string(), "031dc88d0ec0c52d");
    }

    #[test]
    fn parts_do_not_run_together() {
        assert_ne!(PodId::of("ab", "c", "1"), PodId::of("a", "bc", "1"));
    }
}
