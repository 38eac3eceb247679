//! What CNI calls ask of policy. These block, each on its call's own thread.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use seine_api::cni::PodIdentity;
use seine_model::{PodLink, RowKey};

use super::index::{AddressAdvice, Admission, Occupant};
use super::{FALLBACK_AFTER, Feature, State};
use crate::reconcile::RowError;

/// Long enough for a starting agent to turn to its saved view.
const LISTING_TIMEOUT: Duration = FALLBACK_AFTER.saturating_add(Duration::from_secs(1));
/// For the controller to say something that it normally has said, or says within milliseconds.
const BRIEF_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum NotAdmitted {
    #[error("{0}")]
    NoController(String),
    #[error("the controller does not list the Pod on this Node yet")]
    Unlisted,
}

/// A link whose Subject and addresses are on their way.
pub struct Attaching {
    link: PodLink,
    since: Instant,
}

impl Feature {
    /// Waits until the Pod's policies and exits are known, or need not be.
    pub fn admit(&self, pod: Option<&PodIdentity>) -> Result<(), NotAdmitted> {
        let since = Instant::now();
        let mut state = self.state();
        loop {
            let admission = state.index.admission(pod, state.is_connected());
            let patience = match admission {
                Admission::Proceed => return Ok(()),
                Admission::WaitBriefly => BRIEF_WAIT,
                Admission::WaitThenProceed | Admission::WaitThenFail => LISTING_TIMEOUT,
            };
            let Some(left) = patience.checked_sub(since.elapsed()) else {
                return match (admission, state.is_connected()) {
                    (Admission::WaitThenFail, true) => Err(NotAdmitted::Unlisted),
                    (Admission::WaitThenFail, false) => {
                        Err(NotAdmitted::NoController(state.outage()))
                    }
                    _ => Ok(()),
                };
            };
            let woken = self.changed.wait_timeout(state, left);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Whether any Pod could be admitted now.
    pub fn check_admitting(&self) -> Result<(), NotAdmitted> {
        let state = self.state();
        match state.index.may_write() {
            true => Ok(()),
            false => Err(NotAdmitted::NoController(state.outage())),
        }
    }

    pub fn has_exit(&self, pod: &PodIdentity) -> bool {
        self.state().index.has_exit(pod)
    }

    /// Those of this Node's Pods in the saved view, however stale that is.
    pub fn saved_addresses(&self) -> BTreeSet<IpAddr> {
        let pods = self.saved.read().unwrap_or_default().pods;
        pods.values().flat_map(|pod| pod.addresses.iter()).collect()
    }

    pub fn address_advice(&self, pod: Option<&PodIdentity>) -> AddressAdvice {
        let state = self.state();
        state.index.advice(pod, state.is_connected())
    }

    /// Sends the link's Subject to the loop and its addresses to the controller, without waiting.
    pub fn attach(&self, link: PodLink, occupant: Occupant) -> Attaching {
        let mut state = self.state();
        if let Some(update) = state.index.attach(link, occupant) {
            self.send(&mut state, vec![update]);
        }
        state.name(link);
        self.news.notify_one();
        let since = Instant::now();
        Attaching { link, since }
    }

    /// Waits a little for the view to show the link's addresses, and then until that view and the
    /// link's Subject are in the kernel.
    pub fn confirm(&self, attaching: &Attaching, timeout: Duration) -> Result<(), RowError> {
        let Attaching { link, since } = *attaching;
        let left = BRIEF_WAIT.saturating_sub(since.elapsed());
        let unannounced = |state: &mut State| state.is_connected() && state.index.lags_behind(link);
        let state = self.wait_while(self.state(), left, unannounced);

        let number = state.number;
        let untried = |state: &mut State| state.reporter.enforcement().through < number;
        let mut state = self.wait_while(state, timeout, untried);
        if untried(&mut state) {
            return Err(RowError::TimedOut);
        }
        let failure = state.reporter.enforcement().failure(RowKey::Subject(link));
        failure.map_or(Ok(()), |error| Err(RowError::Failed(error.clone())))
    }

    /// For a link that has left the kernel. Nothing waits for its Subject to follow.
    pub fn detach(&self, link: PodLink) {
        let mut state = self.state();
        if let Some(update) = state.index.detach(link) {
            self.send(&mut state, vec![update]);
        }
        state.names.retire_pod(link, Instant::now());
        self.news.notify_one();
    }

    pub(super) fn wait_while<'a>(
        &self,
        state: MutexGuard<'a, State>,
        timeout: Duration,
        condition: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'a, State> {
        let woken = self.changed.wait_timeout_while(state, timeout, condition);
        woken.unwrap_or_else(PoisonError::into_inner).0
    }
}
