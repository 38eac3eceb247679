//! Joins the view with the Pods' links. That gives the rows, the attachments to tell the
//! controller, and whether a new Pod must wait. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use seine_api::cni::PodIdentity;
use seine_api::protocol::Attachments;
use seine_model::policy::{Delta, LocalPod, PodId, Selection, Subject, View};
use seine_model::{DualStack, PodLink, Update};

/// What CNI knows of a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Occupant {
    pub pod: Identity,
    pub addresses: DualStack<IpAddr>,
    /// Of one Pod's sandboxes, the newest has the highest.
    pub serial: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    Named(PodIdentity),
    /// The caller of ADD named no Pod.
    Nameless,
    /// The link was adopted without a record, so only its addresses tell whose it is.
    Lost,
}

/// What a new Pod has to do about its policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Proceed,
    /// There was no policy a moment ago, and the controller may be about to say otherwise.
    WaitBriefly,
    WaitThenProceed,
    WaitThenFail,
}

/// What the view says of the addresses that a Pod is about to get.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressAdvice {
    /// Those by which the Nodes know it already.
    pub own: DualStack<IpAddr>,
    /// Those that other Nodes take for other Pods', and cannot now be told are not.
    pub barred: BTreeSet<IpAddr>,
}

struct Link {
    occupant: Occupant,
    /// It need not be in the view.
    pod: Option<PodId>,
    /// As last sent to the loop.
    subject: Option<Subject>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Basis {
    /// No row may be written.
    #[default]
    Nothing,
    /// New links are open, and the others keep whatever the kernel has.
    FailedOpen,
    View,
}

#[derive(Default)]
pub struct Index {
    fail_open: bool,
    basis: Basis,
    view: View,
    links: BTreeMap<PodLink, Link>,
}

impl Index {
    pub fn new(fail_open: bool) -> Self {
        Self {
            fail_open,
            ..Self::default()
        }
    }

    /// Empty until [`Self::has_view`].
    pub fn view(&self) -> &View {
        &self.view
    }

    pub fn has_view(&self) -> bool {
        self.basis == Basis::View
    }

    pub fn may_write(&self) -> bool {
        self.basis != Basis::Nothing
    }

    /// Goes on without a view, if the operator chose that. Returns whether they did.
    pub fn fail_open(&mut self) -> bool {
        if self.fail_open && self.basis == Basis::Nothing {
            self.basis = Basis::FailedOpen;
        }
        self.fail_open
    }

    pub fn apply(&mut self, delta: Delta) -> Vec<Update> {
        let members = delta.members.iter();
        let policies = delta.policies.iter();
        let mut updates: Vec<_> = members
            .map(|(member, groups)| Update::Member(*member, groups.clone()))
            .chain(policies.map(|(id, policy)| Update::Policy(*id, policy.clone())))
            .collect();
        let subjects_stand =
            self.has_view() && delta.pods.is_empty() && delta.restricted == self.view.restricted;
        self.basis = Basis::View;
        self.view.apply(delta);
        if !subjects_stand {
            let links = Vec::from_iter(self.links.keys().copied());
            updates.extend(links.into_iter().filter_map(|link| self.join(link)));
        }
        updates
    }

    pub fn attach(&mut self, link: PodLink, occupant: Occupant) -> Option<Update> {
        let state = Link {
            pod: self.identify(&occupant),
            occupant,
            subject: None,
        };
        self.links.insert(link, state);
        self.may_write().then(|| self.join(link))?
    }

    pub fn detach(&mut self, link: PodLink) -> Option<Update> {
        self.links.remove(&link)?.subject?;
        Some(Update::Subject(link, None))
    }

    pub fn pod_at(&self, link: PodLink) -> Option<&LocalPod> {
        self.view.pods.get(&self.links.get(&link)?.pod?)
    }

    /// The Namespace and name of a link's Pod.
    pub fn name_at(&self, link: PodLink) -> Option<(&str, &str)> {
        match &self.links.get(&link)?.occupant.pod {
            Identity::Named(pod) => Some((&pod.namespace, &pod.name)),
            _ => self.pod_at(link).map(|pod| (&*pod.namespace, &*pod.name)),
        }
    }

    pub fn links(&self) -> impl Iterator<Item = (PodLink, &Occupant, Option<&Subject>)> {
        let links = self.links.iter();
        links.map(|(link, it)| (*link, &it.occupant, it.subject.as_ref()))
    }

    pub fn attachments(&self) -> Attachments {
        // An adopted link's Pod was found by its addresses, which are therefore no news.
        let links = self.links.values();
        let mut links = Vec::from_iter(links.filter(|link| link.occupant.pod != Identity::Lost));
        links.sort_by_key(|link| link.occupant.serial);
        let attachment = |link: &Link| Some((link.pod?, link.occupant.addresses));
        let mut attachments = Attachments::new();
        attachments.extend(links.into_iter().filter_map(attachment));
        attachments
    }

    /// Whether the view lists the link's Pod with other addresses than the link's.
    pub fn lags_behind(&self, link: PodLink) -> bool {
        let both = self.pod_at(link).zip(self.links.get(&link));
        both.is_some_and(|(pod, link)| pod.addresses != link.occupant.addresses)
    }

    /// Whether an Egress selects the Pod.
    pub fn has_exit(&self, pod: &PodIdentity) -> bool {
        let listed = self.find(pod).and_then(|id| self.view.pods.get(&id));
        listed.is_some_and(|pod| !pod.selection.exits.is_empty())
    }

    pub fn admission(&self, pod: Option<&PodIdentity>, connected: bool) -> Admission {
        let listed = |pod| {
            self.find(pod)
                .is_some_and(|id| self.view.pods.contains_key(&id))
        };
        if !self.may_write() {
            return Admission::WaitThenFail;
        }
        if pod.is_none_or(listed) {
            return Admission::Proceed;
        }
        match (connected, self.view.restricted, self.fail_open) {
            (_, true, false) => Admission::WaitThenFail,
            (true, true, true) => Admission::WaitThenProceed,
            (true, false, _) => Admission::WaitBriefly,
            (false, ..) => Admission::Proceed,
        }
    }

    pub fn advice(&self, pod: Option<&PodIdentity>, connected: bool) -> AddressAdvice {
        let own = pod.and_then(|pod| self.find(pod));
        let mut advice = AddressAdvice::default();
        for (id, listed) in &self.view.pods {
            if Some(*id) == own {
                advice.own = listed.addresses;
            } else if !connected {
                advice.barred.extend(listed.addresses.iter());
            }
        }
        advice
    }

    /// Returns the link's row if that has changed.
    fn join(&mut self, link: PodLink) -> Option<Update> {
        let pod = self.identify(&self.links.get(&link)?.occupant);
        let subject = match pod.and_then(|id| self.view.pods.get(&id)) {
            Some(listed) => Subject::Selected(listed.selection.clone()),
            None if self.view.restricted && !self.fail_open => Subject::Isolated,
            None => Subject::Selected(Selection::default()),
        };
        let state = self.links.get_mut(&link)?;
        state.pod = pod;
        let before = state.subject.replace(subject);
        (before != state.subject).then(|| Update::Subject(link, state.subject.clone()))
    }

    fn identify(&self, occupant: &Occupant) -> Option<PodId> {
        match &occupant.pod {
            Identity::Named(pod) => self.find(pod),
            Identity::Nameless => None,
            Identity::Lost => self.only(|pod| {
                let mut listed = pod.addresses.iter();
                listed.any(|listed| occupant.addresses.iter().any(|held| held == listed))
            }),
        }
    }

    fn find(&self, pod: &PodIdentity) -> Option<PodId> {
        match &pod.uid {
            Some(uid) => Some(PodId::of(&pod.namespace, &pod.name, uid)),
            None => {
                self.only(|listed| *listed.namespace == pod.namespace && *listed.name == pod.name)
            }
        }
    }

    /// `None` too if several match: a guess could give a link another Pod's rights.
    fn only(&self, matches: impl Fn(&LocalPod) -> bool) -> Option<PodId> {
        let mut found = self.view.pods.iter().filter(|(_, pod)| matches(pod));
        let (id, _) = found.next()?;
        found.next().is_none().then_some(*id)
    }
}

#[cfg(test)]
mod tests;
