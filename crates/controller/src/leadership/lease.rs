//! Takes, renews and releases the Lease. Every write names the version that it replaces.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use seine_kubernetes::Retry;
use seine_model::WriteError;
use tokio::time::{sleep, sleep_until};

use super::Seat;
use super::election::{Election, LEASE_DURATION, RENEWAL_INTERVAL, Record, TENURE};
use crate::request::{Failure, within};
use crate::single;

const LEASE: &str = "seine-controller";
const REQUEST_LIMIT: Duration = Duration::from_secs(3);
/// A leader gets several attempts before its tenure ends.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub struct Candidate<'a> {
    pub client: Client,
    pub namespace: &'a str,
    pub identity: &'a str,
    pub seat: &'a Seat,
}

impl Candidate<'_> {
    pub async fn run(&self) -> Infallible {
        tokio::select! {
            never = self.contend() => never,
            never = self.log_terms() => never,
        }
    }

    /// Stops leading, then lets a standby take over without waiting.
    pub async fn release(&self) -> Result<(), Failure> {
        self.seat.vacate();
        let api = self.api();
        loop {
            let Some(mut lease) = within(REQUEST_LIMIT, api.get_opt(LEASE)).await? else {
                return Ok(());
            };
            let holder = lease.spec.get_or_insert_default().holder_identity.take();
            if holder.as_deref() != Some(self.identity) {
                return Ok(());
            }
            let params = PostParams::default();
            match within(REQUEST_LIMIT, api.replace(LEASE, &params, &lease)).await {
                // A last renewal was still on its way.
                Err(Failure::Conflict) => {}
                result => return result.map(|_| tracing::info!("released the Lease")),
            }
        }
    }

    fn api(&self) -> Api<Lease> {
        Api::namespaced(self.client.clone(), self.namespace)
    }

    async fn log_terms(&self) -> Infallible {
        let mut leadership = self.seat.leadership();
        let mut term = None;
        loop {
            term = leadership.change_from(term).await;
            match term {
                Some(_) => tracing::info!("took the Lease"),
                None => tracing::warn!("lost the Lease"),
            }
        }
    }

    async fn contend(&self) -> Infallible {
        let api = Api::namespaced(self.client.clone(), self.namespace);
        let mut changes = single::watch::<Lease>(api, LEASE);
        let mut election = Election::new(self.identity, Instant::now());
        let mut retry = Retry::default();
        let mut last_rival = None;
        loop {
            match self.step(&mut election, &mut last_rival).await {
                Ok(turn) => {
                    retry.succeeded();
                    // The watch only hastens what polling would find.
                    let wake = turn.min(Instant::now() + RENEWAL_INTERVAL);
                    tokio::select! {
                        _ = changes.next() => {}
                        () = sleep_until(wake.into()) => {}
                    }
                }
                Err(failure) => {
                    let conflict = matches!(failure, Failure::Conflict);
                    let error = WriteError::from(failure);
                    if !conflict && retry.is_news(&error) {
                        tracing::warn!(%error, "cannot read or write the Lease; will retry");
                    }
                    sleep(retry.pause().min(LONGEST_PAUSE)).await;
                }
            }
        }
    }

    /// Returns the time of the next write.
    async fn step(
        &self,
        election: &mut Election,
        last_rival: &mut Option<String>,
    ) -> Result<Instant, Failure> {
        let api = self.api();
        let found = within(REQUEST_LIMIT, api.get_opt(LEASE)).await?;
        let now = Instant::now();
        let turn = election.observe(found.as_ref().map(record), now);
        if let Some(leader) = &turn.rival {
            self.seat.vacate();
            if turn.rival != *last_rival {
                tracing::info!(?leader, "standing by");
            }
        }
        last_rival.clone_from(&turn.rival);
        if now < turn.at {
            return Ok(turn.at);
        }

        let params = PostParams::default();
        let written = match found {
            Some(lease) => {
                let lease = self.claim(lease);
                within(REQUEST_LIMIT, api.replace(LEASE, &params, &lease)).await?
            }
            None => {
                let lease = self.claim(Lease::default());
                within(REQUEST_LIMIT, api.create(&params, &lease)).await?
            }
        };
        election.claimed(written.metadata.resource_version, now);
        self.seat.hold_until(now + TENURE);
        Ok(now + RENEWAL_INTERVAL)
    }

    fn claim(&self, mut lease: Lease) -> Lease {
        let now = MicroTime(Timestamp::now());
        lease.metadata.name = Some(LEASE.to_owned());
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.as_deref() != Some(self.identity) {
            spec.holder_identity = Some(self.identity.to_owned());
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |n| n.saturating_add(1)));
        }
        spec.lease_duration_seconds = Some(LEASE_DURATION.as_secs() as i32);
        spec.renew_time = Some(now);
        lease
    }
}

fn record(lease: &Lease) -> Record {
    let spec = lease.spec.clone().unwrap_or_default();
    let seconds = spec.lease_duration_seconds.unwrap_or_default();
    Record {
        version: lease.metadata.resource_version.clone().unwrap_or_default(),
        holder: spec.holder_identity.filter(|holder| !holder.is_empty()),
        duration: Duration::from_secs(seconds.try_into().unwrap_or_default()),
    }
}
