//! What has to be written to the API server for each Pod: its annotation, and a warning.

use std::collections::BTreeSet;

use seine_kubernetes::ObjectName;
use seine_model::Frontend;

use super::{Index, Lack};
use crate::node_port_local::annotation::{self, Entry};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Job {
    Annotate,
    Warn,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Chore {
    /// `None` removes the annotation.
    Annotate(Option<String>),
    Warn(Lack),
}

#[derive(Default)]
pub(super) struct Publication {
    wanted: Text,
    in_flight: Option<Flight>,
}

#[derive(Clone, Default)]
struct Text {
    annotation: Option<String>,
    /// The ports of the range that it names.
    names: BTreeSet<Frontend>,
}

struct Flight {
    text: Text,
    /// Whether the watch has shown the Pod meanwhile, which may be after this write.
    overtaken: bool,
}

impl Publication {
    pub(super) fn heard(&mut self) {
        if let Some(flight) = &mut self.in_flight {
            flight.overtaken = true;
        }
    }
}

impl Index {
    /// As of the last [`Self::settle`].
    pub fn chores(&self) -> &BTreeSet<(ObjectName, Job)> {
        &self.chores
    }

    /// The Pod's UID, and what to write.
    pub fn chore(&self, name: &ObjectName, job: Job) -> Option<(&str, Chore)> {
        let pod = self.pods.get(name)?;
        let chore = match job {
            Job::Annotate => Chore::Annotate(pod.publication.wanted.annotation.clone()),
            Job::Warn => Chore::Warn(self.lacks.get(name)?.clone()),
        };
        Some((&pod.info.uid, chore))
    }

    /// A Pod has one job of a kind under way at a time.
    pub fn begin(&mut self, name: &ObjectName, job: Job) {
        if let (Job::Annotate, Some(pod)) = (job, self.pods.get_mut(name)) {
            pod.publication.in_flight = Some(Flight {
                text: pod.publication.wanted.clone(),
                overtaken: false,
            });
        }
    }

    pub fn end(&mut self, name: &ObjectName, job: Job, done: bool) {
        if job == Job::Warn {
            if done {
                self.chores.remove(&(name.clone(), job));
            }
            return;
        }
        let Some(pod) = self.pods.get_mut(name) else {
            return;
        };
        self.dirty.insert(name.clone());
        let Some(flight) = pod.publication.in_flight.take().filter(|_| done) else {
            return;
        };
        // A write that changes nothing is not shown by the watch.
        if !flight.overtaken {
            pod.info.annotation = flight.text.annotation;
        }
        for port in Vec::from_iter(self.leases.shown(name)) {
            self.leases
                .set_shown(port, flight.text.names.contains(&port));
        }
    }

    /// `entries` are those that need no port of the range.
    pub(super) fn plan_annotation(&mut self, name: &ObjectName, mut entries: Vec<Entry>) {
        let chore = (name.clone(), Job::Annotate);
        self.chores.remove(&chore);
        // Waiting for the rows keeps a restart from withdrawing ports that never closed.
        let (Some(pod), Some(open)) = (self.pods.get_mut(name), self.leases.open(name)) else {
            return;
        };
        entries.extend(open.iter().filter_map(|port| {
            Some(Entry {
                pod_port: port.port,
                node_ip: self.node.get(port.frontend.family())?,
                node_port: port.frontend.address.port(),
                protocol: port.frontend.protocol,
            })
        }));
        let wanted = Text {
            annotation: annotation::render(entries),
            names: open.iter().map(|port| port.frontend).collect(),
        };
        for port in &wanted.names {
            self.leases.set_shown(*port, true);
        }
        // The watch may lag behind a write that named a port. Only a later write withdraws it.
        let to_withdraw = self
            .leases
            .shown(name)
            .any(|it| !wanted.names.contains(&it));
        if to_withdraw || wanted.annotation != pod.info.annotation {
            self.chores.insert(chore);
        }
        pod.publication.wanted = wanted;
    }

    /// A Pod is warned once for as long as it lacks the same.
    pub(super) fn plan_warning(&mut self, name: &ObjectName, lack: Option<Lack>) {
        let chore = (name.clone(), Job::Warn);
        let Some(lack) = lack else {
            self.lacks.remove(name);
            self.chores.remove(&chore);
            return;
        };
        if self.lacks.insert(name.clone(), lack.clone()) != Some(lack) {
            self.chores.insert(chore);
        }
    }

    pub(super) fn forget_chores(&mut self, name: &ObjectName) {
        self.chores.remove(&(name.clone(), Job::Annotate));
        self.plan_warning(name, None);
    }
}
