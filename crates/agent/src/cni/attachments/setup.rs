//! What an ADD that reaches a starting agent has to wait for.

use std::thread;
use std::time::{Duration, Instant};

use seine_api::cni::{Code, Error};
use seine_model::{Kind, NodeNetwork};

use super::Attachments;

/// For a starting agent to install the Node's row, and again those of Egress.
const SETUP_TIMEOUT: Duration = Duration::from_secs(5);
const SETUP_POLL: Duration = Duration::from_millis(20);

impl Attachments {
    pub(super) fn node(&self) -> Result<NodeNetwork, Error> {
        await_setup("this Node's network", || self.node.borrow().clone())
    }

    /// On an empty kernel an Egress would capture what it must leave alone.
    pub(super) fn await_exemptions(&self) -> Result<(), Error> {
        let progress = self.rows.progress();
        await_setup("Egress", || {
            let rows = progress.borrow()[Kind::Egress as usize];
            (rows.in_sync && rows.dirty == rows.failed).then_some(())
        })
    }
}

fn await_setup<T>(what: &str, look: impl Fn() -> Option<T>) -> Result<T, Error> {
    let deadline = Instant::now() + SETUP_TIMEOUT;
    loop {
        if let Some(found) = look() {
            return Ok(found);
        }
        if Instant::now() >= deadline {
            let msg = format!("the Seine agent has not set up {what} yet");
            return Err(Error::new(Code::TRY_AGAIN_LATER, msg)
                .because("its log and its /readyz say what it waits for"));
        }
        // The channels have no blocking wait, and this runs only while the agent starts.
        thread::sleep(SETUP_POLL);
    }
}
