//! Gives up the capabilities that a privileged container has and its program does not need.
//!
//! The containers are privileged for their mounts and devices, which a list of capabilities does not grant.

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet as Set, CapabilitySets};

/// `docs/security.md` says what each is for.
pub const SWITCH: Set = Set::NET_ADMIN.union(Set::NET_RAW).union(Set::DAC_OVERRIDE);
pub const AGENT: Set = SWITCH.union(Set::SYS_ADMIN).union(Set::NET_BIND_SERVICE);

/// For the programs that it runs too. It must come before any thread starts, as each has its own.
pub fn keep_only(needed: Set) -> Result<()> {
    let drop_others = || {
        let held = thread::capabilities(None)?;
        let others = (0..u64::BITS).map(|bit| Set::from_bits_retain(1 << bit));
        for other in others.filter(|it| !needed.contains(*it)) {
            match thread::remove_capability_from_bounding_set(other) {
                // The kernel has no such one, or the container was given a list of its own.
                Ok(()) | Err(Errno::INVAL | Errno::PERM) => {}
                Err(error) => return Err(error),
            }
        }
        let kept = CapabilitySets {
            effective: held.effective & needed,
            permitted: held.permitted & needed,
            inheritable: Set::empty(),
        };
        thread::set_capabilities(None, kept)?;
        thread::set_no_new_privs(true)
    };
    drop_others().context("cannot give up the capabilities that are not needed")
}
