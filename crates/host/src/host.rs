//! The writer of rows to the Node's own stack.

use std::sync::Arc;

use seine_model::wiring::Needs;
use seine_model::{DesiredState, Failure, Kind, PodLink, RowKey, WriteError, Writer};

use crate::egress::Egress;
use crate::firewall::{self, Nftables, Table};
use crate::mode::Mode;
use crate::nat::{self, Nat, Refusals};
use crate::netlink::Rtnetlink;
use crate::netns::Netns;
use crate::{Error, ducts, forwarding, gateway, own_addresses, peers, pod, tunnel};

/// Makes the Node's links, routes, sysctls and firewall match the rows.
#[derive(Debug)]
pub struct Host {
    needs: Needs,
    netns: Arc<Netns>,
    netlink: Rtnetlink,
    nftables: Nftables,
    table: Table,
    egress: Egress,
    nat: Nat,
}

impl Host {
    /// Changes nothing yet.
    pub fn open(needs: Needs) -> Result<Self, Error> {
        Ok(Self {
            needs,
            netns: Arc::new(Netns::current()?),
            netlink: Rtnetlink::open()?,
            nftables: Nftables::open()?,
            table: Table::open()?,
            egress: Egress::default(),
            nat: Nat::default(),
        })
    }

    fn in_netns<T: Send>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        Arc::clone(&self.netns).run(|| work(self))
    }

    fn ensure_node(&mut self, mode: Mode, state: &DesiredState) -> Result<(), Error> {
        let node = state.node.as_ref().ok_or(Error::NoNode)?;
        // If the links cannot be had, the firewall stays as it is, to suit the ones that are there.
        gateway::ensure(&mut self.netlink, mode, node, self.needs)?;
        tunnel::ensure(&mut self.netlink, mode, node, self.needs)?;
        ducts::ensure(&mut self.netlink, mode, node, self.needs.ducts)?;
        if mode == Mode::Write && node.egress.is_none() {
            // No pool address may outlast the rules that translate to it and filter it.
            self.egress.remove_addresses(&mut self.netlink)?;
        }
        // The table comes after iptables because the monitor takes a new table as the sign that the
        // whole firewall was written. It is needed even if iptables fails.
        let accepted = firewall::ensure_forward_accepts(&mut self.nftables, mode, node);
        let known = state.peers.iter().map(|(cidr, peer)| (*cidr, *peer));
        let known = known.filter(|(cidr, peer)| peers::admit(node, *cidr, *peer).is_ok());
        let own = own_addresses::beside_ipvs(&mut self.netlink)?;
        self.table.ensure(mode, node, own.as_ref(), known)?;
        forwarding::ensure(&mut self.netlink, mode, node)?;
        gateway::ensure_steering(&mut self.netlink, mode, node)?;
        if mode == Mode::Write {
            self.nat
                .follow_node(&mut self.netlink, &mut self.table, node, state)?;
        }
        accepted
    }

    /// A mapping exists only while its Pod's veth does.
    fn write_pods(&mut self, state: &DesiredState, links: &[PodLink]) -> Vec<Failure> {
        let fail = |link, error: &Error| failure(RowKey::Pod(link), error);
        let (mut failures, mut mapped, mut ready) = (Vec::new(), Vec::new(), Vec::new());
        for &link in links {
            match self.make_pod(state, link) {
                Ok(true) => mapped.push(link),
                Ok(false) => ready.push(link),
                Err(error) => failures.push(fail(link, &error)),
            }
        }
        if !mapped.is_empty() {
            match self
                .nat
                .write_pods(&mut self.netlink, &mut self.table, state, &mapped)
            {
                Ok(()) => ready.extend(mapped),
                Err(error) => failures.extend(mapped.iter().map(|link| fail(*link, &error))),
            }
        }
        for link in ready.into_iter().filter(|l| !state.pods.contains_key(l)) {
            let deleted = self.netlink.delete_link(&link.to_string());
            failures.extend(deleted.err().map(|error| fail(link, &error)));
        }
        failures
    }

    /// Makes the veth if it is wanted, and returns whether the row has to do with port mappings.
    fn make_pod(&mut self, state: &DesiredState, link: PodLink) -> Result<bool, Error> {
        if let Some(row) = state.pods.get(&link) {
            let node = state.node.as_ref().ok_or(Error::NoNode)?;
            pod::ensure(&mut self.netlink, &self.netns, node, self.needs, link, row)?;
        } else if self.nat.is_closing() {
            return Ok(true);
        }
        nat::concerns(&mut self.netlink, &mut self.table, state, link)
    }

    fn write(&mut self, state: &DesiredState, rows: &[RowKey]) -> Vec<Failure> {
        let mut failures = Vec::new();
        let (mut cidrs, mut egress_ips, mut links) = (Vec::new(), Vec::new(), Vec::new());
        let (mut services, mut ports) = (Vec::new(), Vec::new());
        for &row in rows {
            match row {
                RowKey::Node => {
                    let written = self.ensure_node(Mode::Write, state);
                    failures.extend(written.err().map(|error| failure(row, &error)));
                }
                RowKey::Peer(cidr) => cidrs.push(cidr),
                RowKey::EgressIp(address) => egress_ips.push(address),
                RowKey::Pod(link) => links.push(link),
                RowKey::NodePortAddress(_) | RowKey::Service(_) => services.push(row),
                RowKey::LocalPort(frontend) => ports.push(frontend),
                RowKey::Exemption(_)
                | RowKey::Member(_)
                | RowKey::Policy(_)
                | RowKey::Subject(_) => {}
            }
        }
        if !cidrs.is_empty() {
            let fail = |cidr, error: &Error| failure(RowKey::Peer(cidr), error);
            match peers::apply(&mut self.netlink, &mut self.table, state, &cidrs) {
                Ok(errors) => failures.extend(errors.iter().map(|(c, error)| fail(*c, error))),
                Err(error) => failures.extend(cidrs.iter().map(|cidr| fail(*cidr, &error))),
            }
        }
        let errors = self
            .egress
            .apply(&mut self.netlink, &mut self.table, state, &egress_ips);
        failures.extend(errors.into_iter().map(|(address, error)| Failure {
            row: RowKey::EgressIp(address),
            error,
        }));
        failures.extend(self.write_pods(state, &links));
        let (netlink, table) = (&mut self.netlink, &mut self.table);
        if !services.is_empty() {
            let written = self.nat.write_services(netlink, table, state, &services);
            failures.extend(batch_failures(services.into_iter(), written));
        }
        if !ports.is_empty() {
            let written = self.nat.write_local_ports(netlink, table, state, &ports);
            failures.extend(batch_failures(
                ports.into_iter().map(RowKey::LocalPort),
                written,
            ));
        }
        failures
    }

    fn compare(&mut self, state: &DesiredState, kind: Kind) -> Result<Vec<RowKey>, Error> {
        Ok(match kind {
            Kind::Node => match self.ensure_node(Mode::Compare, state) {
                Ok(()) | Err(Error::NoNode) => Vec::new(),
                // If it is more than drift, the write will meet it too, and report it.
                Err(reason) => {
                    tracing::debug!(%reason, "the Node row needs writing");
                    vec![RowKey::Node]
                }
            },
            Kind::Peer => {
                let dirty = peers::resync(&mut self.netlink, &mut self.table, state)?;
                dirty.into_iter().map(RowKey::Peer).collect()
            }
            Kind::Egress => {
                let dirty = self
                    .egress
                    .resync(&mut self.netlink, &mut self.table, state)?;
                dirty.into_iter().map(RowKey::EgressIp).collect()
            }
            Kind::Pod => {
                let links = pod::list(&mut self.netlink)?.into_keys();
                let unwanted = links.filter(|link| !state.pods.contains_key(link));
                let unmapped = self
                    .nat
                    .resync_pods(&mut self.netlink, &mut self.table, state)?;
                unwanted.chain(unmapped).map(RowKey::Pod).collect()
            }
            Kind::Service => self
                .nat
                .resync_services(&mut self.netlink, &mut self.table, state)?,
            Kind::LocalPort => {
                let dirty =
                    self.nat
                        .resync_local_ports(&mut self.netlink, &mut self.table, state)?;
                dirty.into_iter().map(RowKey::LocalPort).collect()
            }
            Kind::Policy => Vec::new(),
        })
    }
}

fn failure(row: RowKey, error: &Error) -> Failure {
    let error = error.into();
    Failure { row, error }
}

fn batch_failures(
    rows: impl Iterator<Item = RowKey>,
    result: Result<Refusals, Error>,
) -> Vec<Failure> {
    match result {
        Ok(refusals) => refusals
            .iter()
            .map(|(row, error)| failure(*row, error))
            .collect(),
        Err(error) => rows.map(|row| failure(row, &error)).collect(),
    }
}

impl Writer for Host {
    fn apply(&mut self, state: &DesiredState, rows: &[RowKey]) -> Vec<Failure> {
        self.in_netns(|host| Ok(host.write(state, rows)))
            .unwrap_or_else(|error| rows.iter().map(|row| failure(*row, &error)).collect())
    }

    fn resync(&mut self, state: &DesiredState, kind: Kind) -> Result<Vec<RowKey>, WriteError> {
        Ok(self.in_netns(|host| host.compare(state, kind))?)
    }
}
