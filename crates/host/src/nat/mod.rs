//! Destination NAT: Services steered into the gateway, and the Node's ports mapped to Pods.

mod mappings;
mod services;
mod stale;

use std::collections::BTreeSet;

use seine_model::{DesiredState, DualStack, Frontend, NodeNetwork, PodLink, RowKey};

pub use mappings::{FoundMapping, find as find_mappings};
pub use services::find as find_aliases;

use self::mappings::Mappings;
use self::stale::{Doubts, Translations};
use crate::firewall::{Change, Element, Elements, Group, Table};
use crate::netlink::{Rtnetlink, forget_flows};
use crate::own_addresses::OwnAddresses;
use crate::{Error, pod};

/// Rows that failed by themselves. An outer error fails all of a batch.
pub type Refusals = Vec<(RowKey, Error)>;

#[derive(Debug, Default)]
pub struct Nat {
    /// NodePortLocal's rows have been asked for, so they are in sync.
    knows_local_ports: bool,
    /// Beyond what the table says that it has touched.
    doubts: Doubts,
}

impl Nat {
    /// Follows a write of the Node row. The rules may have been missing, or an agent may have died
    /// before it deleted connections, so all are judged.
    pub fn follow_node(
        &mut self,
        netlink: &mut Rtnetlink,
        table: &mut Table,
        node: &NodeNetwork,
        state: &DesiredState,
    ) -> Result<(), Error> {
        // The table may have been loaded from a file, with the elements of another time.
        for group in Group::ALL {
            table.repair_nat(group)?;
        }
        let in_use = table.nat_groups()?.iter().any(|held| !held.is_empty());
        self.doubts.everything |= in_use || node.proxy_all || !table.retired()?.is_empty();
        // The rows of a feature that is off may never come to be in sync.
        if !node.proxy_all {
            let change = Change::between(table.nat(Group::Services)?, &Elements::new());
            table.write_nat(Group::Services, change)?;
        }
        if node.local_port_range.is_none() && state.local_ports.is_empty() {
            edit_mappings(table, Mappings::close_local_ports)?;
        }
        self.sweep(netlink, table, state)
    }

    /// For Service and NodePortAddress rows.
    pub fn write_services(
        &mut self,
        netlink: &mut Rtnetlink,
        table: &mut Table,
        state: &DesiredState,
        rows: &[RowKey],
    ) -> Result<Refusals, Error> {
        let (change, refusals) = services::plan(table.nat(Group::Services)?, state, rows);
        table.write_nat(Group::Services, change)?;
        self.sweep(netlink, table, state)?;
        Ok(refusals)
    }

    pub fn resync_services(
        &mut self,
        netlink: &mut Rtnetlink,
        table: &mut Table,
        state: &DesiredState,
    ) -> Result<Vec<RowKey>, Error> {
        table.repair_nat(Group::Services)?;
        self.sweep(netlink, table, state)?;
        Ok(services::dirty(table.nat(Group::Services)?, state))
    }

    /// Comes after new veths are made, and before old ones are deleted.
    pub fn write_pods(
        &mut self,
        netlink: &mut Rtnetlink,
        table: &mut Table,
        state: &DesiredState,
        links: &[PodLink],
    ) -> Result<(), Error> {
        let mut leaving = BTreeSet::new();
        for link in links.iter().filter(|link| !state.pods.contains_key(link)) {
            let addresses = pod::addresses(netlink, *link)?;
            leaving.extend(addresses.iter().flat_map(DualStack::iter));
        }
        let closed = edit_mappings(table, |mappings| {
            let closed = mappings.close_orphans(state, &leaving);
            for &link in links {
                mappings.open_host_ports(state, link);
            }
            if self.knows_local_ports {
                let rows = state.local_ports.iter();
                for (frontend, _) in rows.filter(|(_, port)| links.contains(&port.pod)) {
                    // A refusal is that row's to report.
                    drop(mappings.write_local_port(state, *frontend));
                }
            }
            closed
        })?;
        self.doubts.closed.extend(closed);
        self.sweep(netlink, table, state)
    }

    /// Closes the mappings that no Pod row accounts for, and returns the Pods that lack one.
    pub fn resync_pods(
        &mut self,
        netlink: &mut Rtnetlink,
        table: &mut Table,
        state: &DesiredState,
    ) -> Result<Vec<PodLink>, Error> {
        table.repair_nat(Group::Mappings)?;
        self.write_pods(netlink, table, state, &[])?;
        Ok(Mappings::of(table.nat(Group::Mappings)?).dirty_pods(state))
    }

    pub fn write_local_ports(
        &mut self,
        netlink: &mut Rtnetlink,
        table: &mut Table,
        state: &DesiredState,
        frontends: &[Frontend],
    ) -> Result<Refusals, Error> {
        self.knows_local_ports = true;
        let refusals = edit_mappings(table, |mappings| {
            let refusals = frontends.iter().filter_map(|&frontend| {
                let error = mappings.write_local_port(state, frontend).err()?;
                Some((RowKey::LocalPort(frontend), error))
            });
            refusals.collect()
        })?;
        self.sweep(netlink, table, state)?;
        Ok(refusals)
    }

    pub fn resync_local_ports(
        &mut self,
        netlink: &mut Rtnetlink,
        table: &mut Table,
        state: &DesiredState,
    ) -> Result<BTreeSet<Frontend>, Error> {
        self.knows_local_ports = true;
        table.repair_nat(Group::Mappings)?;
        self.sweep(netlink, table, state)?;
        Ok(Mappings::of(table.nat(Group::Mappings)?).dirty_local_ports(state))
    }

    /// Whether a Pod that is gone may still have connections, so that its address is not yet free.
    pub fn is_closing(&self) -> bool {
        !self.doubts.closed.is_empty()
    }

    /// After an error the doubts stay, for the retry of the rows that it fails.
    fn sweep(
        &mut self,
        netlink: &mut Rtnetlink,
        table: &mut Table,
        state: &DesiredState,
    ) -> Result<(), Error> {
        self.doubts.extend(&table.take_touched());
        if let Some(node) = state.node.as_ref().filter(|_| !self.doubts.is_empty()) {
            forget_stale(netlink, table, node, &mut self.doubts)?;
            self.doubts = Doubts::default();
        }
        Ok(())
    }
}

/// Whether writing a Pod's row can change a mapping. Other Pods neither wait for `nft` nor fail with it.
pub fn concerns(
    netlink: &mut Rtnetlink,
    table: &mut Table,
    state: &DesiredState,
    link: PodLink,
) -> Result<bool, Error> {
    let held = table.nat(Group::Mappings)?;
    let is_named = || state.local_ports.values().any(|port| port.pod == link);
    let addresses = match state.pods.get(&link) {
        Some(pod) if !pod.host_ports.is_empty() || is_named() => return Ok(true),
        Some(pod) => Some(pod.addresses),
        None if held.is_empty() => return Ok(false),
        None => pod::addresses(netlink, link)?,
    };
    let is_target = |address| held.contains(&Element::Hairpin(address));
    Ok(addresses.is_none_or(|addresses| addresses.iter().any(is_target)))
}

fn edit_mappings<T>(table: &mut Table, edit: impl FnOnce(&mut Mappings) -> T) -> Result<T, Error> {
    let held = table.nat(Group::Mappings)?;
    let mut mappings = Mappings::of(held);
    let result = edit(&mut mappings);
    let change = Change::between(held, &mappings.elements());
    table.write_nat(Group::Mappings, change).map(|()| result)
}

fn forget_stale(
    netlink: &mut Rtnetlink,
    table: &mut Table,
    node: &NodeNetwork,
    doubts: &mut Doubts,
) -> Result<(), Error> {
    let retired = table.retired()?;
    doubts.extend(&retired);
    let own = OwnAddresses::read(netlink)?;
    let [services, mappings] = table.nat_groups()?;
    let translations = Translations {
        node,
        own: &own,
        services,
        mappings,
        retired: &retired,
    };
    forget_flows(doubts.only_unanswered(), |flow| {
        translations.is_stale(flow, doubts)
    })?;
    match retired.is_empty() {
        true => Ok(()),
        false => table.clear_retired(),
    }
}
