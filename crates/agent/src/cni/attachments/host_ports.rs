//! The steps of ADD, CHECK and a restart that concern hostPorts.

use std::net::{IpAddr, SocketAddr};

use seine_api::cni::{Code, Error};
use seine_host::{MappingOwner, Observer};
use seine_model::{DualStack, Family, Frontend, HostPort, WriteError};
use tracing::info;

use super::errors::refused;
use super::{Attachments, ROW_TIMEOUT, lock, row};
use crate::cni::claims::Claim;
use crate::cni::ledger::{Footprint, Named, Owner, Record};

impl Attachments {
    /// Frees `wanted` of sandboxes that are gone. Returns the earlier sandboxes of the same Pod that
    /// have to give it up: a runtime may start the new one before it deletes the old.
    pub(super) fn make_way(
        &self,
        owner: &Owner,
        known_addresses: DualStack<IpAddr>,
        wanted: &[HostPort],
    ) -> Result<Vec<Claim<'_>>, Error> {
        let wanted = Footprint::of(wanted);
        let rivals = lock(&self.ledger).rivals(&wanted);
        let mut earlier = Vec::new();
        // Claims are taken in order, and by an ADD that has no record yet, so none waits for us.
        for link in rivals {
            let claim = self.claim_link(link, "the holder of a hostPort")?;
            let Some(record) = lock(&self.ledger).get(link).cloned() else {
                continue;
            };
            if !self.links()?.contains_key(&link) {
                self.remove(&claim, ROW_TIMEOUT)?;
            } else if record.is_of(owner, known_addresses) {
                earlier.push(claim);
            } else if let Some(refusal) = record.objection(link, &wanted) {
                return Err(refused(refusal));
            }
        }
        Ok(earlier)
    }

    /// Writes the row of a sandbox whose record has lost hostPorts to a newer one.
    pub(super) fn hand_over(&self, earlier: &Claim<'_>) -> Result<(), Error> {
        let link = earlier.link();
        let Some(record) = lock(&self.ledger).get(link).cloned() else {
            return Ok(());
        };
        info!(%link, "took hostPorts from a sandbox, for a newer one of its Pod");
        self.announce(link, Some(&record));
        self.write(row(link, &record, None), ROW_TIMEOUT)
    }

    /// The first of the record's hostPorts and the runtime's that does not lead to the Pod, and why.
    pub(super) fn broken_host_port(
        &self,
        record: &Record,
        expected: &[HostPort],
    ) -> Result<Option<String>, Error> {
        let expected = of_families(expected, |family| record.addresses.get(family).is_some());
        if expected.is_empty() && record.host_ports.is_empty() {
            return Ok(None);
        }
        let mut found = in_kernel(&self.observer).map_err(|error| {
            Error::new(Code::IO, "cannot list the hostPorts").because(WriteError::from(error))
        })?;
        found.sort_unstable();
        let mut ports = expected.iter().chain(&record.host_ports);
        Ok(ports.find_map(|&HostPort { frontend, port }| {
            let target = SocketAddr::new(record.addresses.get(frontend.family())?, port);
            let missing = found.binary_search(&(frontend, target)).is_err();
            missing.then(|| format!("{} does not lead to {target}", Named(frontend)))
        }))
    }
}

/// In order. A runtime does not know which families the Pod will have.
pub(super) fn of_families(ports: &[HostPort], has: impl Fn(Family) -> bool) -> Vec<HostPort> {
    let mut ports = ports.to_vec();
    ports.retain(|port| has(port.frontend.family()));
    ports.sort_unstable();
    ports.dedup_by_key(|port| port.frontend);
    ports
}

pub(super) fn in_kernel(
    observer: &Observer,
) -> Result<Vec<(Frontend, SocketAddr)>, seine_host::Error> {
    let found = observer.port_mappings()?.into_iter();
    let found = found.filter(|mapping| matches!(mapping.owner, MappingOwner::HostPort));
    Ok(found.map(|it| (it.frontend, it.target)).collect())
}
