//! Has the datapath report packets for as long as someone watches, and names them.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::Duration;

use seine_api::query::server::{Refusal, Reply};
use seine_api::query::{Packet, RuleRef, Verdict, Watched};
use seine_datapath::{DropReason, Fate, Sighting};
use seine_model::policy::RuleId;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::time::MissedTickBehavior;

use super::Inspector;
use super::listings::failed;
use super::names::Steering;

/// Each beat tells of losses, and takes in new names.
const BEAT: Duration = Duration::from_secs(2);
/// Packets that wait for a slow watcher.
const BACKLOG: usize = 1024;
/// Leaves calls for other queries.
const MOST_WATCHERS: usize = 8;

pub struct Watchers {
    sightings: broadcast::Sender<Sighting>,
    count: Cell<usize>,
}

impl Default for Watchers {
    fn default() -> Self {
        Self {
            sightings: broadcast::Sender::new(BACKLOG),
            count: Cell::new(0),
        }
    }
}

impl Watchers {
    /// For the thread that reads the datapath's events.
    pub fn feed(&self) -> impl Fn(Sighting) + Send + use<> {
        let sightings = self.sightings.clone();
        // The last watcher may have just left.
        move |sighting| drop(sightings.send(sighting))
    }
}

/// The last to go stops the datapath's reports.
struct Seat<'a>(&'a Inspector<'a>);

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let count = &self.0.watchers.count;
        count.set(count.get() - 1);
        if count.get() == 0 {
            self.0.rows.stop_watching();
        }
    }
}

impl Inspector<'_> {
    pub(super) async fn watch(&self, reply: &mut Reply) -> Result<(), Refusal> {
        let count = &self.watchers.count;
        if count.get() == MOST_WATCHERS {
            return Err(format!("{MOST_WATCHERS} others are watching it already").into());
        }
        count.set(count.get() + 1);
        let _seat = Seat(self);
        let mut sightings = self.watchers.sightings.subscribe();
        let mut beat = tokio::time::interval(BEAT);
        beat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut steering, mut rules) = (Steering::default(), HashMap::new());
        let (mut lost_before, mut skipped) = (None, 0);
        loop {
            tokio::select! {
                biased;
                _ = beat.tick() => {
                    let renewed = self.rows.inspect(|it, datapath| (Steering::of(it.state()), datapath.watch(true)));
                    let (now, lost) = renewed.await.map_err(failed)?;
                    let lost = lost.map_err(failed)?;
                    (steering, rules) = (now, HashMap::new());
                    let missed = lost.saturating_sub(lost_before.replace(lost).unwrap_or(lost));
                    let missed = missed + std::mem::take(&mut skipped);
                    reply.send(Watched::Live { missed }).await?;
                }
                received = sightings.recv() => match received {
                    Ok(sighting) => {
                        let packet = self.describe(&sighting, &steering, &mut rules);
                        reply.send(Watched::Packet(packet.into())).await?;
                    }
                    Err(RecvError::Lagged(count)) => skipped += count,
                    Err(RecvError::Closed) => return Ok(()),
                },
            }
            if sightings.is_empty() {
                reply.flush().await?;
            }
        }
    }

    fn describe(
        &self,
        sighting: &Sighting,
        steering: &Steering,
        rules: &mut HashMap<RuleId, Option<RuleRef>>,
    ) -> Packet {
        let server = sighting.endpoint.unwrap_or(sighting.ends.destination);
        let mut parties = self.parties(steering, sighting.protocol, sighting.ends, server);
        let (verdict, reason) = match sighting.fate {
            Fate::Forwarded => (Verdict::Allowed, None),
            Fate::Dropped(reason) => (Verdict::Dropped, Some(reason)),
            Fate::Refused(reason) => (Verdict::Rejected, Some(reason)),
        };
        // That Pod is the one whose address was taken, and not the one that took it.
        if matches!(
            reason,
            Some(DropReason::SpoofedSource | DropReason::UnknownTunnelPeer)
        ) {
            parties.source.pod = None;
        }
        let ids = sighting
            .egress_rule
            .into_iter()
            .chain(sighting.ingress_rule);
        let name = |id| {
            rules
                .entry(id)
                .or_insert_with(|| self.policy.name_rule(id))
                .clone()
        };
        Packet {
            time: sighting.at.try_into().unwrap_or_default(),
            verdict,
            reason: reason.map(|it| it.name().to_owned()),
            parties,
            rules: ids.filter_map(name).collect(),
        }
    }
}
