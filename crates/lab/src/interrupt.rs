//! Turning Ctrl-C into an error, so that a Node which was cut is healed on the way out.

use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::error::Context;
use crate::{Error, Result};

static CAUGHT: AtomicBool = AtomicBool::new(false);

/// While it lives, the first signal of each kind that would end the process only fails [`check`].
pub struct Deferred(Vec<(Signal, SigAction)>);

impl Deferred {
    pub fn begin() -> Result<Self> {
        extern "C" fn note(_: libc::c_int) {
            CAUGHT.store(true, Ordering::Relaxed);
        }
        let flags = SaFlags::SA_RESETHAND | SaFlags::SA_RESTART;
        let action = SigAction::new(SigHandler::Handler(note), flags, SigSet::empty());
        let mut deferred = Self(Vec::new());
        for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
            // SAFETY: the handler only stores to an atomic.
            let old = unsafe { sigaction(signal, &action) }.could_not("catch a signal")?;
            deferred.0.push((signal, old));
        }
        Ok(deferred)
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        for (signal, old) in &self.0 {
            // SAFETY: it was the process's action before.
            let _ = unsafe { sigaction(*signal, old) };
        }
        CAUGHT.store(false, Ordering::Relaxed);
    }
}

pub fn check() -> Result<()> {
    if CAUGHT.load(Ordering::Relaxed) {
        Err(Error::Interrupted)
    } else {
        Ok(())
    }
}
