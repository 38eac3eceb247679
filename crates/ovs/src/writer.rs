//! Makes the switch match the rows, and gives a new `ovs-vswitchd` all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use seine_model::policy::Subject;
use seine_model::{DesiredState, Exit, Failure, Kind, PodLink, RowKey, WriteError, Writer};

use crate::daemon::Error;
use crate::install::{Change, Strays};
use crate::render::{Owner, Rendered, Site};
use crate::switch::{Selection, Switch};
use crate::{Ovs, conntrack};

/// Those that have flows, in the order in which they are replayed.
const KINDS: [Kind; 6] = [
    Kind::Node,
    Kind::Peer,
    Kind::Egress,
    Kind::Policy,
    Kind::Pod,
    Kind::Service,
];

impl Writer for Ovs {
    fn apply(&mut self, state: &DesiredState, rows: &[RowKey]) -> Vec<Failure> {
        let Some(kind) = rows
            .first()
            .map(RowKey::kind)
            .filter(|it| KINDS.contains(it))
        else {
            return Vec::new();
        };
        let written = self.with_switch(state, |ovs| ovs.write_rows(state, kind, rows));
        written.unwrap_or_else(|error| {
            let error = WriteError::from(error);
            rows.iter()
                .map(|row| failure(*row, error.clone()))
                .collect()
        })
    }

    fn resync(&mut self, state: &DesiredState, kind: Kind) -> Result<Vec<RowKey>, WriteError> {
        if !KINDS.contains(&kind) {
            return Ok(Vec::new());
        }
        Ok(self.with_switch(state, |ovs| {
            let rows = ovs.compare(state, kind)?;
            // The reconciler passes over a row that the host has failed, which must not prolong the wait.
            if ovs.switch()?.is_waiting && kind != Kind::Node {
                ovs.write_rows(state, kind, &rows)?;
            }
            ovs.complete.insert(kind);
            ovs.forget_addresses(state)?;
            Ok(rows)
        })?)
    }
}

fn failure(row: RowKey, error: impl Into<WriteError>) -> Failure {
    let error = error.into();
    Failure { row, error }
}

impl Ovs {
    /// Finds the bridge as it is, or makes it.
    pub(crate) fn attach(&mut self) -> Result<(), Error> {
        self.switch = None;
        let control = self.options.run_dir.connect()?;
        self.bridge.ensure()?;
        conntrack::Tracker::of(&self.options).set_limits()?;
        let switch = Switch::new(&self.options, control, self.bridge.is_waiting()?)?;
        let (flows, groups) = (switch.flows(Selection::All)?, switch.groups()?);
        let survey = self.installed.survey(&KINDS, &flows, &groups);
        self.read_ports()?;
        if !std::mem::replace(&mut self.has_adopted, true) {
            for (owner, memo) in &survey.memos {
                self.renderers.adopt(*owner, memo);
            }
        }
        self.switch = Some(switch);
        Ok(())
    }

    /// After any error it is not known what the switch holds, so the next job reads it afresh.
    fn with_switch<T>(
        &mut self,
        state: &DesiredState,
        job: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let ready = match self.switch.as_ref().is_some_and(Switch::is_alive) {
            true => Ok(()),
            false => self.attach().and_then(|()| self.replay(state)),
        };
        let done = ready.and_then(|()| job(self));
        let done = done.and_then(|done| self.end_wait().map(|()| done));
        done.inspect_err(|_| self.switch = None)
    }

    /// Gives a switch that has just started every row that this process has had.
    fn replay(&mut self, state: &DesiredState) -> Result<(), Error> {
        if !self.switch()?.is_waiting || self.installed.flow_count() > 0 && self.complete.is_empty()
        {
            return Ok(());
        }
        for kind in KINDS {
            let rows = self.compare(state, kind)?;
            self.write_rows(state, kind, &rows)?;
        }
        Ok(())
    }

    /// Lets the switch forward by its flows, once no connection could break for lack of one.
    fn end_wait(&mut self) -> Result<(), Error> {
        let has_node = self.installed.owners(Kind::Node).next().is_some();
        let has_all = KINDS.iter().all(|kind| self.complete.contains(kind));
        let Some(switch) = self.switch.as_mut().filter(|it| it.is_waiting) else {
            return Ok(());
        };
        if has_node && (has_all || self.ports.is_empty()) {
            self.bridge.set_waiting(false)?;
            if !switch.is_alive() {
                // A successor must go on waiting, if it has not seen that yet.
                self.bridge.set_waiting(true)?;
                return Err(Error::Detached);
            }
            switch.is_waiting = false;
            switch.settle()?;
            tracing::info!(
                flows = self.installed.flow_count(),
                "Open vSwitch has its flows"
            );
        }
        Ok(())
    }

    /// Returns every Pod's port, also those that do not work.
    fn read_ports(&mut self) -> Result<BTreeSet<PodLink>, Error> {
        let ports = self.bridge.pods()?;
        let working = ports
            .iter()
            .filter_map(|(link, port)| Some((*link, (*port)?)));
        self.ports = working.collect();
        Ok(ports.into_keys().collect())
    }

    fn render(&mut self, state: &DesiredState, kind: Kind, rows: Option<&[RowKey]>) -> Rendered {
        let site = Site {
            state,
            datapath: self.options.datapath,
            ports: &self.ports,
        };
        self.renderers.render(site, kind, rows)
    }

    fn write_rows(
        &mut self,
        state: &DesiredState,
        kind: Kind,
        rows: &[RowKey],
    ) -> Result<Vec<Failure>, Error> {
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let mut failures = self.prepare(state, kind, rows)?;
        let rows =
            &Vec::from_iter(rows.iter().copied().filter(|row| {
                kind == Kind::Pod || failures.iter().all(|failure| failure.row != *row)
            }));
        let is_whole = kind == Kind::Policy && self.renderers.policy.needs_all(&state.policy, rows);
        let rendered = self.render(state, kind, (!is_whole).then_some(rows));
        if is_whole {
            self.learn_addresses(state, &rows_with_addresses(state, kind))?;
        }
        let changes = self.changes(kind, &rendered, is_whole);
        self.commit(kind, changes, &Strays::default())?;
        failures.extend(rendered.failures);
        if kind == Kind::Pod {
            self.remove_ports(state, rows)?;
        }
        Ok(failures)
    }

    /// Makes what the rows' flows will name.
    fn prepare(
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
    fn remove_ports(&mut self, state: &DesiredState, rows: &[RowKey]) -> Result<(), Error> {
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

    fn learn_addresses(&mut self, state: &DesiredState, rows: &[RowKey]) -> Result<(), Error> {
        let Some(adapter) = &mut self.adapter else {
            return Ok(());
        };
        let mut addresses = rows.iter().flat_map(|row| outer_addresses(state, *row));
        let learned = addresses.try_for_each(|address| adapter.learn(address));
        learned.map_err(Error::failed_to("give the tunnel's adapter an address"))
    }

    fn forget_addresses(&mut self, state: &DesiredState) -> Result<(), Error> {
        let has_all = KINDS.iter().all(|kind| self.complete.contains(kind));
        let Some(adapter) = self.adapter.as_mut().filter(|_| has_all) else {
            return Ok(());
        };
        let rows = KINDS
            .into_iter()
            .flat_map(|it| rows_with_addresses(state, it));
        let wanted = (rows.flat_map(|row| outer_addresses(state, row)))
            .chain(self.renderers.exits.addresses());
        let retained = adapter.retain(&wanted.collect());
        retained.map_err(Error::failed_to("prune the tunnel adapter's addresses"))
    }

    /// With `is_whole`, all of the kind that was not rendered goes.
    fn changes(&self, kind: Kind, rendered: &Rendered, is_whole: bool) -> BTreeMap<Owner, Change> {
        let unwritten = self
            .unwritten
            .keys()
            .copied()
            .filter(|it| it.kind() == kind);
        let leftovers = self.installed.owners(kind).chain(unwritten);
        let leftovers = is_whole.then_some(leftovers).into_iter().flatten();
        let mut changes = BTreeMap::from_iter(leftovers.map(|it| (it, Change::new(it, None))));
        // A row that cannot be rendered keeps what it has.
        for failure in &rendered.failures {
            changes.remove(&Owner::Row(failure.row));
        }
        for (owner, part) in &rendered.parts {
            changes.insert(*owner, Change::new(*owner, part.as_ref()));
        }
        changes
    }

    fn commit(
        &mut self,
        kind: Kind,
        changes: BTreeMap<Owner, Change>,
        strays: &Strays,
    ) -> Result<(), Error> {
        self.unwritten.extend(changes);
        let ours = self
            .unwritten
            .extract_if(.., |owner, _| owner.kind() == kind);
        let changes = ours.map(|(_, change)| change);
        let changes = Vec::from_iter(changes.filter(|change| self.installed.differs(change)));
        let bundle = self.installed.plan(&changes, strays);
        let committed = match bundle.is_empty() {
            true => Ok(()),
            false => self.switch().and_then(|switch| switch.commit(&bundle)),
        };
        match committed {
            Ok(()) => self.installed.record(&changes),
            Err(_) => (self.unwritten).extend(changes.into_iter().map(|it| (it.owner, it))),
        }
        committed
    }

    /// Reads one kind afresh. Writes what belongs to no row, and returns the rows that differ.
    fn compare(&mut self, state: &DesiredState, kind: Kind) -> Result<Vec<RowKey>, Error> {
        let mut rows = BTreeSet::from_iter(self.compare_links(state, kind)?);
        self.learn_addresses(state, &rows_with_addresses(state, kind))?;
        let switch = self.switch()?;
        let selection = match kind {
            Kind::Node => Selection::All,
            _ => Selection::Kind(kind),
        };
        let (flows, groups) = (switch.flows(selection)?, switch.groups()?);
        let survey = self.installed.survey(&[kind], &flows, &groups);

        let rendered = self.render(state, kind, None);
        rows.extend(rendered.failures.iter().map(|failure| failure.row));
        let changes = Vec::from_iter(self.changes(kind, &rendered, true).into_values());
        let strays = survey.strays(kind, &changes);
        self.unwritten.retain(|owner, _| owner.kind() != kind);
        let mut pieces = BTreeMap::new();
        for change in changes {
            match change.owner {
                Owner::Row(row) => rows.extend(self.installed.differs(&change).then_some(row)),
                Owner::Piece(..) => _ = pieces.insert(change.owner, change),
            }
        }
        self.commit(kind, pieces, &strays)?;
        Ok(rows.into_iter().collect())
    }

    /// The rows whose ports or programs are not as they should be.
    fn compare_links(&mut self, state: &DesiredState, kind: Kind) -> Result<Vec<RowKey>, Error> {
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

fn rows_with_addresses(state: &DesiredState, kind: Kind) -> Vec<RowKey> {
    match kind {
        Kind::Node => vec![RowKey::Node],
        Kind::Peer => state.peers.keys().copied().map(RowKey::Peer).collect(),
        Kind::Egress => (state.egress_ips.keys().copied().map(RowKey::EgressIp)).collect(),
        Kind::Policy => (state.policy.subjects.keys().copied().map(RowKey::Subject)).collect(),
        _ => Vec::new(),
    }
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
