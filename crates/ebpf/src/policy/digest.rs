//! The ids of profiles, classes and tables. Each is a digest of what it stands for, so none is
//! allocated, and a restarted agent arrives at the entries that the kernel has already.

use sha2::{Digest as _, Sha256};

use crate::skeleton::types::policy_constant;

pub type ProfileId = u64;
pub type ClassId = u64;
pub type TableId = u64;

/// In a key, the class of every peer. As a value, no entry.
pub const NONE: u64 = 0;
pub const PROFILE_OPEN: ProfileId = policy_constant::PROFILE_OPEN.0 as u64;

/// SHA-256, so that a tenant cannot write a policy that has the id of another's.
#[derive(Default)]
pub struct Digest(Sha256);

impl Digest {
    pub fn number(&mut self, number: u64) {
        self.bytes(&number.to_be_bytes());
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> u64 {
        let [a, b, c, d, e, f, g, h, ..]: [u8; 32] = self.0.finalize().into();
        u64::from_be_bytes([a, b, c, d, e, f, g, h]).max(PROFILE_OPEN + 1)
    }
}
