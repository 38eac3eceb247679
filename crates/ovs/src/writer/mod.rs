//! Makes the switch match the rows, and gives a new `ovs-vswitchd` all of them.

mod links;

use std::collections::{BTreeMap, BTreeSet};

use seine_model::{DesiredState, Failure, Kind, RowKey, WriteError, Writer};

use crate::daemon::Error;
use crate::install::{Change, Strays};
use crate::render::{Owner, Rendered, Site};
use crate::switch::{Selection, Switch};
use crate::{DatapathType, Ovs, conntrack};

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
        self.detach();
        let control = self.options.run_dir.connect()?;
        // For `condition`, should a step below fail.
        self.was_waiting = self.options.run_dir.is_waiting()?;
        self.bridge.ensure()?;
        conntrack::Tracker::of(&self.options).set_limits()?;
        let switch = Switch::new(&self.options, control, self.options.run_dir.is_waiting()?)?;
        let (flows, groups) = (switch.flows(Selection::All)?, switch.groups()?);
        let believed = self.installed.flow_count();
        let survey = self.installed.survey(&KINDS, &flows, &groups);
        self.has_lost_flows |= self.installed.flow_count() < believed;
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
        let done = done.and_then(|done| self.end_wait(state).map(|()| done));
        done.inspect_err(|_| self.detach())
    }

    fn detach(&mut self) {
        if let Some(switch) = self.switch.take() {
            self.was_waiting = switch.is_waiting;
        }
    }

    /// Gives a switch that has just started, or a bridge that was made again, every row that this
    /// process has had. Among an earlier agent's flows, it writes only the kinds that it has in full.
    fn replay(&mut self, state: &DesiredState) -> Result<(), Error> {
        let is_waiting = self.switch()?.is_waiting;
        let is_fresh = self.installed.flow_count() == 0 || is_waiting && !self.complete.is_empty();
        if is_waiting || self.has_lost_flows {
            for kind in KINDS {
                if is_fresh || self.complete.contains(&kind) {
                    let rows = self.compare(state, kind)?;
                    self.write_rows(state, kind, &rows)?;
                }
            }
        }
        self.has_lost_flows = false;
        Ok(())
    }

    pub(crate) fn write_watch(&mut self) -> Result<(), Error> {
        // Until then the Node's resync is yet to come, and writes it.
        if self.switch()?.is_waiting || !self.complete.contains(&Kind::Node) {
            return Ok(());
        }
        let change = Change::new(Owner::WATCH, self.renderers.watch().as_ref());
        let changes = BTreeMap::from([(Owner::WATCH, change)]);
        self.commit(Kind::Node, changes, &Strays::default())
    }

    fn has_every_kind(&self) -> bool {
        KINDS.iter().all(|kind| self.complete.contains(kind))
    }

    /// Lets the switch forward by its flows, once no connection could break for lack of one.
    fn end_wait(&mut self, state: &DesiredState) -> Result<(), Error> {
        let has_node = self.installed.owners(Kind::Node).next().is_some();
        let has_pods = !self.ports.is_empty() || !state.pods.is_empty();
        // Without a Pod it may still hold Egress IPs, and pass NodePorts on.
        let is_needed = |kind: &Kind| match kind {
            Kind::Policy | Kind::Pod => has_pods,
            _ => has_pods || !self.is_new,
        };
        let has_all = (KINDS.into_iter().filter(is_needed)).all(|it| self.complete.contains(&it));
        let Some(switch) = self.switch.as_mut().filter(|it| it.is_waiting) else {
            return Ok(());
        };
        if has_node && has_all {
            self.bridge.set_waiting(false)?;
            if !switch.is_alive() {
                // A successor must go on waiting, if it has not seen that yet.
                self.bridge.set_waiting(true)?;
                return Err(Error::Detached);
            }
            (switch.is_waiting, self.is_new) = (false, false);
            switch.settle()?;
            tracing::info!(
                flows = self.installed.flow_count(),
                "Open vSwitch has its flows"
            );
        }
        Ok(())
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
            self.learn_addresses(state, &state.rows(kind))?;
        }
        let changes = self.changes(kind, &rendered, is_whole);
        self.commit(kind, changes, &Strays::default())?;
        failures.extend(rendered.failures);
        if kind == Kind::Pod {
            self.remove_ports(state, rows)?;
        }
        Ok(failures)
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
            false => self.switch().and_then(|it| it.commit(&bundle)),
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
        self.learn_addresses(state, &state.rows(kind))?;
        let switch = self.switch()?;
        let selection = match kind {
            // For the flows of no kind. Reading all is slow, and the Node's resync is frequent.
            Kind::Node if switch.flow_surplus(&self.installed)? != 0 => Selection::All,
            _ => Selection::Kind(kind),
        };
        let has_groups = kind == Kind::Service
            || kind == Kind::Node && self.options.datapath == DatapathType::Netdev;
        let groups = match has_groups {
            true => switch.groups()?,
            false => BTreeSet::new(),
        };
        let flows = switch.flows(selection)?;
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
}
