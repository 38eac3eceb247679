//! ADD, DEL, CHECK, GC and STATUS, as steps on the ledger, on Pod rows and on policy.
//!
//! The order of the steps is what makes a crash harmless: an address is recorded before a row names
//! it, and is freed only once that row has left the kernel.

mod errors;
mod host_ports;
mod setup;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use seine_api::cni::{Address, Attached, Attachment, Code, Error, Reply, Request};
use seine_host::Observer;
use seine_model::wiring::PORT_MAC;
use seine_model::{
    DualStack, HostPort, Kind, NodeNetwork, Pod, PodCidr, PodLink, RowKey, Sandbox, Update,
    WriteError,
};
use tokio::sync::{mpsc, watch};
use tracing::{info, warn};

use super::claims::{Claim, Claims};
use super::ledger::{Footprint, Ledger, Links, Owner, Record, link_of};
use super::server::{Call, Caller};
use super::store::Store;
use super::{Running, SandboxChange};
use crate::policy;
use crate::reconcile::Rows;
use errors::{not_admitted, refused, unwritten};

/// For an earlier operation on the same attachment.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(20);
const ROW_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Attachments {
    /// Held while the file is saved, so that saves land in order; never while a row is awaited.
    ledger: Mutex<Ledger>,
    store: Store,
    claims: Claims,
    /// Held while orphans are reclaimed, so that another ADD does not find them claimed and give up.
    reclaiming: Mutex<()>,
    /// The namespaces that a row may still name by descriptor. Closed any sooner, the number could
    /// pass to another sandbox, and a retry of the row would make the veth there.
    namespaces: Mutex<BTreeMap<PodLink, OwnedFd>>,
    rows: Rows,
    policy: Arc<policy::Feature>,
    node: watch::Receiver<Option<NodeNetwork>>,
    observer: Observer,
    follower: Option<mpsc::UnboundedSender<SandboxChange>>,
}

impl Attachments {
    /// Joins the file with the kernel, and publishes a row for each link that exists.
    pub fn restore(
        store: Store,
        rows: Rows,
        policy: Arc<policy::Feature>,
        observer: Observer,
        follower: Option<mpsc::UnboundedSender<SandboxChange>>,
    ) -> Result<Self, super::Error> {
        let mut ledger = store.load()?;
        ledger.recall(|| policy.saved_addresses());
        let links = Links::from_iter(observer.pod_links().map_err(super::Error::PodLinks)?);
        let adopted = ledger.adopt(&links);
        for link in &adopted {
            warn!(%link, "adopted a Pod's link that had no record");
        }
        if !adopted.is_empty() {
            let found = host_ports::in_kernel(&observer).map_err(super::Error::HostPorts)?;
            ledger.adopt_host_ports(&adopted, &found);
        }
        let (running, orphans) = (links.len(), ledger.orphans(&links).len());
        info!(running, orphans, "restored the record of Pods");
        save_if_possible(&store, &ledger);
        let this = Self {
            ledger: Mutex::new(ledger),
            store,
            claims: Claims::default(),
            reclaiming: Mutex::default(),
            namespaces: Mutex::default(),
            node: rows.installed_node(),
            rows,
            policy,
            observer,
            follower,
        };
        for link in links.into_keys() {
            if let Some(record) = lock(&this.ledger).get(link) {
                this.policy.attach(link, record.occupant());
                this.rows.update([row(link, record, None)]);
                this.announce(link, Some(record));
            }
        }
        this.rows.in_sync(Kind::Pod);
        Ok(this)
    }

    pub fn serve(&self, call: Call<'_>) -> Reply {
        let netns = call.netns.ok_or_else(|| {
            let msg = "the request came without a descriptor of CNI_NETNS";
            Error::new(Code::INVALID_ENVIRONMENT, msg)
        });
        let done = |()| Reply::Done;
        let result = match call.request {
            Request::Add {
                network,
                attachment,
                pod,
                host_ports,
            } => {
                let owner = Owner {
                    network,
                    attachment,
                    pod,
                };
                let Owner {
                    attachment, pod, ..
                } = &owner;
                let pod = pod.as_ref().map(tracing::field::display);
                netns
                    .and_then(|netns| self.add(&owner, &host_ports, netns, &call.caller))
                    .inspect_err(|error| warn!(pod, %attachment, %error, "ADD failed"))
                    .map(Reply::Attached)
            }
            Request::Del { attachment } => self
                .del(&attachment)
                .inspect_err(|error| warn!(%attachment, %error, "DEL failed"))
                .map(done),
            Request::Check {
                attachment,
                addresses,
                host_ports,
            } => netns
                .and_then(|netns| self.check(&attachment, &addresses, &host_ports, &netns))
                .inspect_err(|error| warn!(%attachment, %error, "CHECK failed"))
                .map(done),
            Request::Gc { network, valid } => self
                .gc(&network, &valid)
                .inspect_err(|error| warn!(%error, "GC failed"))
                .map(done),
            Request::Status => self.status().map(done).map_err(|error| Error {
                code: Code::NOT_AVAILABLE,
                ..error
            }),
        };
        result.unwrap_or_else(Reply::Failed)
    }

    fn add(
        &self,
        owner: &Owner,
        host_ports: &[HostPort],
        netns: OwnedFd,
        caller: &Caller<'_>,
    ) -> Result<Attached, Error> {
        let attachment = &owner.attachment;
        let node = self.node()?;
        self.policy
            .admit(owner.pod.as_ref())
            .map_err(not_admitted)?;
        if owner
            .pod
            .as_ref()
            .is_some_and(|pod| self.policy.has_exit(pod))
        {
            self.await_exemptions()?;
        }
        let claim = self.claim(attachment)?;
        let link = claim.link();
        // A runtime that gives up kills the plugin and sends DEL, which may have overtaken us.
        if caller.has_left() {
            return Err(Error::new(Code::TRY_AGAIN_LATER, "the runtime gave up"));
        }
        if self.record_of(attachment).is_some() {
            if self.links()?.contains_key(&link) {
                let msg = format!("{attachment} is already attached");
                return Err(Error::new(Code::ALREADY_ATTACHED, msg));
            }
            self.remove(&claim, ROW_TIMEOUT)?;
        }

        let (record, earlier) = self.allocate(owner, node.pod_cidrs, host_ports)?;
        let addresses = record.addresses;
        // Until its Subject is in, the link is isolated.
        let attaching = self.policy.attach(link, record.occupant());
        let sandbox = sandbox(attachment, &netns);
        lock(&self.namespaces).insert(link, netns);
        let write = |sandbox| self.write(row(link, &record, sandbox), ROW_TIMEOUT);
        let written = earlier
            .into_iter()
            .try_for_each(|earlier| self.hand_over(&earlier))
            .and_then(|()| [Some(sandbox), None].into_iter().try_for_each(write))
            .and_then(|()| {
                let confirmed = self.policy.confirm(&attaching, ROW_TIMEOUT);
                confirmed.map_err(|error| unwritten(RowKey::Subject(link), error))
            });
        if let Err(error) = written {
            if let Err(error) = self.remove(&claim, ROW_TIMEOUT) {
                warn!(%link, %error, "cannot undo a failed ADD; its addresses are held until DEL");
            }
            return Err(error);
        }
        lock(&self.namespaces).remove(&link);
        self.announce(link, Some(&record));

        let pod = owner.pod.as_ref().map(tracing::field::display);
        info!(pod, %attachment, %link, %addresses, "attached");
        Ok(attached(link, addresses, &node))
    }

    fn del(&self, attachment: &Attachment) -> Result<(), Error> {
        let claim = self.claim(attachment)?;
        match self.record_of(attachment) {
            Some(_) => self.remove(&claim, ROW_TIMEOUT),
            None => Ok(()),
        }
    }

    fn check(
        &self,
        attachment: &Attachment,
        expected: &[IpAddr],
        host_ports: &[HostPort],
        netns: &OwnedFd,
    ) -> Result<(), Error> {
        let broken = |reason: String| {
            let msg = format!("{attachment} is not as ADD left it");
            Error::new(Code::CHECK_FAILED, msg).because(reason)
        };
        let claim = self.claim(attachment)?;
        let link = claim.link();
        let record = self.record_of(attachment).ok_or_else(|| {
            let msg = format!("{attachment} is not attached");
            Error::new(Code::UNKNOWN_CONTAINER, msg)
        })?;
        let addresses = record.addresses;
        // A later plugin may have added addresses, so `expected` may have more.
        if let Some(address) = addresses.iter().find(|ours| !expected.contains(ours)) {
            return Err(broken(format!("prevResult lacks its address {address}")));
        }
        if !self.links()?.contains_key(&link) {
            return Err(broken(format!("its link {link} is gone")));
        }
        // The write comes first: a runtime takes a failed CHECK as final, so mend what can be.
        self.write(row(link, &record, None), ROW_TIMEOUT)?;
        self.observer
            .check_pod(link, &addresses, &sandbox(attachment, netns))
            .map_err(|error| broken(WriteError::from(error).to_string()))?;
        let port = self.broken_host_port(&record, host_ports)?;
        port.map_or(Ok(()), |reason| Err(broken(reason)))
    }

    fn gc(&self, network: &str, valid: &[Attachment]) -> Result<(), Error> {
        let unlisted = lock(&self.ledger).unlisted(network, valid);
        self.remove_all(self.claim_idle(unlisted))
    }

    fn status(&self) -> Result<(), Error> {
        let cidrs = self.node()?.pod_cidrs;
        self.policy.check_admitting().map_err(not_admitted)?;
        let advice = Default::default();
        if lock(&self.ledger).next(cidrs, &advice).is_ok() {
            return Ok(());
        }
        // Would an ADD succeed once it had reclaimed the orphans?
        let mut ledger = lock(&self.ledger).clone();
        for orphan in ledger.orphans(&self.links()?) {
            ledger.release(orphan);
        }
        ledger.next(cidrs, &advice).map(drop).map_err(refused)
    }

    /// Returns a record that is in the file, and the sandboxes whose rows still have its hostPorts.
    fn allocate(
        &self,
        owner: &Owner,
        cidrs: DualStack<PodCidr>,
        host_ports: &[HostPort],
    ) -> Result<(Record, Vec<Claim<'_>>), Error> {
        let advice = self.policy.address_advice(owner.pod.as_ref());
        let own = lock(&self.ledger).own_holders(owner, advice.own);
        self.reclaim(own)?;
        let host_ports = host_ports::of_families(host_ports, |family| cidrs.get(family).is_some());
        let earlier = self.make_way(owner, advice.own, &host_ports)?;
        let attempt = || {
            let mut ledger = lock(&self.ledger);
            let mut changed = ledger.clone();
            let mut record = changed.allocate(owner, cidrs, &advice).map_err(refused)?;
            for claim in &earlier {
                changed.release_host_ports(claim.link(), &Footprint::of(&host_ports));
            }
            let link = link_of(&owner.attachment);
            changed
                .assign_host_ports(link, &host_ports)
                .map_err(refused)?;
            record.host_ports.clone_from(&host_ports);
            self.store.save(&changed).map_err(|error| {
                Error::new(Code::IO, "cannot record the Pod's addresses")
                    .because(WriteError::from(error))
            })?;
            *ledger = changed;
            Ok::<_, Error>(record)
        };
        let record = match attempt() {
            Err(error) if error.code == Code::RANGE_FULL => {
                let _reclaiming = lock(&self.reclaiming);
                let links = self.links()?;
                let orphans = lock(&self.ledger).orphans(&links);
                self.reclaim(orphans)?;
                attempt()
            }
            result => result,
        }?;
        Ok((record, earlier))
    }

    /// Frees the addresses of those `suspects` whose sandboxes went without a DEL.
    fn reclaim(&self, suspects: Vec<PodLink>) -> Result<(), Error> {
        let mut claims = self.claim_idle(suspects);
        if claims.is_empty() {
            return Ok(());
        }
        // Only a look taken under the claims is proof: an ADD may have finished meanwhile.
        let links = self.links()?;
        claims.retain(|claim| !links.contains_key(&claim.link()));
        if let Err(error) = self.remove_all(claims) {
            warn!(%error, "cannot reclaim every address whose sandbox is gone");
        }
        Ok(())
    }

    /// Carries on past failures, and reports the first.
    fn remove_all(&self, claims: Vec<Claim<'_>>) -> Result<(), Error> {
        // Queued together, they go in one pass; and a stalled loop costs one timeout, not one each.
        claims
            .iter()
            .for_each(|claim| self.announce(claim.link(), None));
        let removals = claims.iter().map(|claim| Update::Pod(claim.link(), None));
        self.rows.update(removals);
        let deadline = Instant::now() + 2 * ROW_TIMEOUT;
        let mut result = Ok(());
        for claim in claims {
            let left = deadline.saturating_duration_since(Instant::now());
            result = result.and(self.remove(&claim, left));
        }
        result
    }

    /// Withdraws the row, and only then frees the addresses.
    fn remove(&self, claim: &Claim<'_>, timeout: Duration) -> Result<(), Error> {
        let link = claim.link();
        self.announce(link, None);
        self.write(Update::Pod(link, None), timeout)?;
        self.policy.detach(link);
        lock(&self.namespaces).remove(&link);
        let mut ledger = lock(&self.ledger);
        if let Some(record) = ledger.release(link) {
            save_if_possible(&self.store, &ledger);
            drop(ledger);
            let pod = record.owner.and_then(|owner| owner.pod);
            let pod = pod.map(tracing::field::display);
            info!(pod, %link, addresses = %record.addresses, "detached");
        }
        Ok(())
    }

    fn write(&self, update: Update, timeout: Duration) -> Result<(), Error> {
        let row = update.key();
        let written = self.rows.write(update, timeout);
        written.map_err(|error| unwritten(row, error))
    }

    fn announce(&self, link: PodLink, record: Option<&Record>) {
        if let Some(follower) = &self.follower {
            let now = record.map(|record| Running {
                occupant: record.occupant(),
                host_ports: record.host_ports.clone(),
            });
            // The follower ends only with the process.
            let _ = follower.send(SandboxChange { link, now });
        }
    }

    fn record_of(&self, attachment: &Attachment) -> Option<Record> {
        lock(&self.ledger).find(attachment).cloned()
    }

    fn claim(&self, attachment: &Attachment) -> Result<Claim<'_>, Error> {
        self.claim_link(link_of(attachment), attachment)
    }

    fn claim_link(&self, link: PodLink, name: impl Display) -> Result<Claim<'_>, Error> {
        self.claims.take(link, CLAIM_TIMEOUT).ok_or_else(|| {
            let msg = format!("an earlier operation on {name} has not finished");
            Error::new(Code::TRY_AGAIN_LATER, msg)
        })
    }

    /// Claims those of `links` that have no operation in flight.
    fn claim_idle(&self, links: Vec<PodLink>) -> Vec<Claim<'_>> {
        let claim = |link| self.claims.take(link, Duration::ZERO);
        links.into_iter().filter_map(claim).collect()
    }

    fn links(&self) -> Result<Links, Error> {
        let links = self.observer.pod_links().map(Links::from_iter);
        links.map_err(|error| {
            Error::new(Code::IO, "cannot list the Pods' links").because(WriteError::from(error))
        })
    }
}

/// A record that outlives its link is only an orphan, so a full disk need not stop a removal.
fn save_if_possible(store: &Store, ledger: &Ledger) {
    if let Err(error) = store.save(ledger) {
        warn!(error = %WriteError::from(error), "the record of Pods on disk is out of date");
    }
}

fn row(link: PodLink, record: &Record, sandbox: Option<Sandbox>) -> Update {
    let pod = Pod {
        addresses: record.addresses,
        sandbox,
        host_ports: record.host_ports.clone(),
    };
    Update::Pod(link, Some(pod))
}

fn sandbox(attachment: &Attachment, netns: &OwnedFd) -> Sandbox {
    Sandbox {
        netns: format!("/proc/self/fd/{}", netns.as_raw_fd()).into(),
        interface: attachment.interface.clone(),
    }
}

fn attached(link: PodLink, addresses: DualStack<IpAddr>, node: &NodeNetwork) -> Attached {
    let address = |cidr: PodCidr| {
        let address = addresses.get(cidr.family())?;
        Some(Address {
            address: ipnet::IpNet::new(address, cidr.net().prefix_len()).ok()?,
            gateway: cidr.gateway(),
        })
    };
    Attached {
        link,
        host_mac: PORT_MAC.to_string(),
        pod_mac: link.pod_mac().to_string(),
        mtu: node.mtu.get(),
        addresses: node.pod_cidrs.iter().filter_map(address).collect(),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
