//! The ports, the programs and the addresses that flows name.

use std::collections::BTreeSet;
use std::net::IpAddr;

use seine_model::policy::Subject;
use seine_model::{DesiredState, Exit, Failure, Kind, PodLink, RowKey};

use super::{KINDS, failure};
use crate::Ovs;
use crate::daemon::Error;

impl Ovs {
    /// Returns every Pod's port, also those that do not work.
    pub(super) fn read_ports(&mut self) -> Result<BTreeSet<PodLink>, Error> {
        let ports = self.bridge.pods()?;
        let working = ports
            .iter()
            .filter_map(|(link, port)| Some((*link, (*port)?)));
        self.ports = working.collect();
        Ok(ports.into_keys().collect())
    }

    /// Makes what the rows' flows will name.
    pub(super) fn prepare(
        &mut self,
        state: &DesiredState,
        kind: Kind,
        rows: &[RowKey],
    ) -> Result<Vec<Failure>, Error> {
        match kind {
            Kind::Node => {
                self.learn_addresses(state, rows)?;
                let failed = self.connect_node(state).err();
                Ok(Vec::from_iter(failed.map(|it| failure(RowKey::Node, it))))
            }
            Kind::Pod => self.add_ports(state, rows),
            _ => self.learn_addresses(state, rows).map(|()| Vec::new()),
        }
    }

    fn connect_node(&mut self, state: &DesiredState) -> Result<(), Error> {
        let Some(node) = &state.node else {
            return Ok(());
        };
        if let Some(adapter) = self.adapter.as_mut().filter(|it| !it.has_node(node)) {
            let attached = adapter.set_node(node);
            attached.map_err(Error::failed_to(
                "attach the gateway's and the tunnel's adapter",
            ))?;
        }
        if self.switch()?.is_waiting && !self.bridge.has_node(node)? {
            self.is_new = true;
        }
        self.bridge.set_node(node)?;
        self.errands.listen()
    }

    fn add_ports(&mut self, state: &DesiredState, rows: &[RowKey]) -> Result<Vec<Failure>, Error> {
        let (mut failures, mut links) = (Vec::new(), Vec::new());
        for link in pod_links(rows).filter(|link| state.pods.contains_key(link)) {
            let guarded = self.adapter.iter().try_for_each(|it| it.guard_pod(link));
            match guarded.map_err(Error::failed_to(format_args!("attach a program to {link}"))) {
                Ok(()) => links.push(link),
                Err(error) => {
                    self.ports.remove(&link);
                    failures.push(failure(RowKey::Pod(link), error));
                }
            }
        }
        let named = self.ports.values().copied().collect();
        for (link, port) in self.bridge.add_pods(&links, &named)? {
            match port {
                Ok(port) => _ = self.ports.insert(link, port),
                Err(error) => {
                    self.ports.remove(&link);
                    failures.push(failure(RowKey::Pod(link), error));
                }
            }
        }
        Ok(failures)
    }

    /// Once no flow names them.
    pub(super) fn remove_ports(
        &mut self,
        state: &DesiredState,
        rows: &[RowKey],
    ) -> Result<(), Error> {
        let gone = Vec::from_iter(pod_links(rows).filter(|link| !state.pods.contains_key(link)));
        if !gone.is_empty() {
            self.bridge.remove_pods(&gone)?;
        }
        for link in gone {
            self.ports.remove(&link);
            let addresses = self.addresses.remove(&link);
            self.departed
                .extend(addresses.iter().flat_map(|it| it.iter()));
        }
        self.note_pods(state);
        Ok(())
    }

    fn note_pods(&mut self, state: &DesiredState) {
        for (link, pod) in &state.pods {
            self.addresses.insert(*link, pod.addresses);
            for address in pod.addresses.iter() {
                self.departed.remove(&address);
            }
        }
    }

    pub(super) fn learn_addresses(
        &mut self,
        state: &DesiredState,
        rows: &[RowKey],
    ) -> Result<(), Error> {
        let Some(adapter) = &mut self.adapter else {
            return Ok(());
        };
        let mut addresses = rows.iter().flat_map(|row| outer_addresses(state, *row));
        let learned = addresses.try_for_each(|address| adapter.learn(address));
        learned.map_err(Error::failed_to("give the tunnel's adapter an address"))
    }

    pub(super) fn forget_addresses(&mut self, state: &DesiredState) -> Result<(), Error> {
        let has_all = self.has_every_kind();
        let Some(adapter) = self.adapter.as_mut().filter(|_| has_all) else {
            return Ok(());
        };
        let rows = KINDS.into_iter().flat_map(|it| state.rows(it));
        let wanted = (rows.flat_map(|row| outer_addresses(state, row)))
            .chain(self.renderers.exits.addresses());
        let retained = adapter.retain(&wanted.collect());
        retained.map_err(Error::failed_to("prune the tunnel adapter's addresses"))
    }

    /// The rows whose ports or programs are not as they should be.
    pub(super) fn compare_links(
        &mut self,
        state: &DesiredState,
        kind: Kind,
    ) -> Result<Vec<RowKey>, Error> {
        match (kind, &state.node) {
            (Kind::Node, Some(node)) => {
                self.bridge.ensure()?;
                let is_right = self.bridge.has_node(node)?
                    && self.adapter.iter().all(|adapter| adapter.has_node(node))
                    && self.errands.listen().is_ok();
                Ok(Vec::from_iter((!is_right).then_some(RowKey::Node)))
            }
            (Kind::Pod, _) => {
                self.note_pods(state);
                let mut links = self.read_ports()?;
                links.extend(state.pods.keys());
                let is_right = |link: &PodLink| {
                    state.pods.contains_key(link)
                        && self.ports.contains_key(link)
                        && self.adapter.iter().all(|it| it.guards_pod(*link))
                };
                let wrong = links.into_iter().filter(|link| !is_right(link));
                Ok(wrong.map(RowKey::Pod).collect())
            }
            _ => Ok(Vec::new()),
        }
    }
}

fn pod_links(rows: &[RowKey]) -> impl Iterator<Item = PodLink> {
    rows.iter().filter_map(|row| match row {
        RowKey::Pod(link) => Some(*link),
        _ => None,
    })
}

/// Those that a row's flows tunnel to or from.
fn outer_addresses(state: &DesiredState, row: RowKey) -> Vec<IpAddr> {
    match row {
        RowKey::Node => (state
            .node
            .iter()
            .flat_map(|it| it.transport.addresses.iter()))
        .collect(),
        RowKey::Peer(cidr) => Vec::from_iter(state.peers.get(&cidr).map(|peer| peer.address)),
        RowKey::EgressIp(address) => vec![address],
        RowKey::Subject(link) => match state.policy.subjects.get(&link) {
            Some(Subject::Selected(selection)) => (selection.exits.iter())
                .filter_map(|exit| match exit {
                    Exit::Address(address) => Some(address),
                    Exit::Closed(_) => None,
                })
                .collect(),
            _ => Vec::new(),
        },
        _ => Vec::new(),
    }
}
