//! Drives the allocator: watches in, inputs and writes out. One loop, so the index hears of changes
//! in the order in which they were judged.

use std::convert::Infallible;
use std::iter;
use std::time::{Instant, SystemTime};

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Node;
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use seine_kubernetes::{Change, Watch};
use tokio::time::sleep_until;

use super::allocator::{Allocator, Outcome, Write};
use super::objects::{Egress, Pool};
use super::writer;
use crate::distribution::{Handle, Update};
use crate::leadership::{Leadership, Term};
use crate::project;

const WRITES_AT_ONCE: usize = 16;

/// Calls `listed` once the index has been told of lists that were read in that term.
pub async fn run(
    client: &Client,
    mut leadership: Leadership,
    hub: &Handle,
    listed: impl AsyncFn(Option<Term>),
) -> Infallible {
    let egresses = Watch::new(Api::all(client.clone()), Config::default(), |it| {
        Some(Egress::read(it))
    });
    let pools = Watch::new(Api::all(client.clone()), Config::default(), |it| {
        Some(Pool::read(it))
    });
    let mut egresses = egresses.or_else(Egress::salvage);
    let mut pools = pools.or_else(Pool::salvage);
    let mut nodes = Watch::new(Api::all(client.clone()), Config::default(), |it: Node| {
        Some(project::node(&it).addresses)
    });

    let mut allocator = Allocator::default();
    let mut writes = FuturesUnordered::new();
    let (mut term, mut wake) = (None, None::<Instant>);
    let mut listing = Some(Listing::new(None));
    loop {
        // Whatever else is ready is taken too, since each pass looks at every Egress.
        tokio::select! {
            biased;
            now = leadership.change_from(term) => {
                term = now;
                if term.is_some() {
                    egresses.relist();
                    pools.relist();
                    nodes.relist();
                    listing = Some(Listing::new(term));
                }
            }
            changes = pools.next() => {
                let ready = iter::from_fn(|| pools.next().now_or_never()).flatten();
                for Change { name, now } in changes.into_iter().chain(ready) {
                    allocator.set_pool(name.name().into(), now);
                }
                listing.iter_mut().for_each(|it| it.pools = true);
            }
            changes = nodes.next() => {
                let mut news = listing.is_some();
                for Change { name, now } in changes {
                    news |= allocator.set_node(name.name().into(), now);
                }
                listing.iter_mut().for_each(|it| it.nodes = true);
                if !news {
                    continue;
                }
            }
            Some(first) = writes.next() => {
                let ready = iter::from_fn(|| writes.next().now_or_never().flatten());
                for (write, outcome) in iter::once(first).chain(ready) {
                    land(&mut allocator, &write, &outcome);
                }
            }
            changes = egresses.next() => {
                let ready = iter::from_fn(|| egresses.next().now_or_never()).flatten();
                for Change { name, now } in changes.into_iter().chain(ready) {
                    allocator.set_egress(name.name().into(), now);
                }
                listing.iter_mut().for_each(|it| it.egresses = true);
            }
            () = sleep_until(wake.unwrap_or_else(Instant::now).into()), if wake.is_some() => {}
        }
        wake = None;
        if listing.as_ref().is_some_and(|it| !it.is_done()) {
            continue;
        }

        let inputs = allocator.take_inputs();
        if !inputs.is_empty() {
            let updates = inputs.into_iter().map(Update::Input);
            hub.update(updates.collect()).await;
        }
        if let Some(done) = listing.take() {
            allocator.lead(Instant::now());
            listed(done.term).await;
        }
        if term.is_some() {
            let (room, now) = (WRITES_AT_ONCE - writes.len(), Instant::now());
            for write in allocator.take_writes(room, now, SystemTime::now()) {
                writes.push(send(client, leadership.clone(), term, write));
            }
            wake = allocator.next_wake(now);
        }
    }
}

/// The lists that began in one term, and which of them have come.
struct Listing {
    term: Option<Term>,
    egresses: bool,
    pools: bool,
    nodes: bool,
}

impl Listing {
    fn new(term: Option<Term>) -> Self {
        Self {
            term,
            egresses: false,
            pools: false,
            nodes: false,
        }
    }

    fn is_done(&self) -> bool {
        self.egresses && self.pools && self.nodes
    }
}

async fn send(
    client: &Client,
    leadership: Leadership,
    term: Option<Term>,
    write: Write,
) -> (Write, Outcome) {
    // The process may have been frozen since it last looked.
    let outcome = match leadership.term() == term {
        true => writer::write(client, &write).await,
        false => Outcome::Unknown("this replica no longer leads".to_owned()),
    };
    (write, outcome)
}

fn land(allocator: &mut Allocator, write: &Write, outcome: &Outcome) {
    if allocator.landed(write, outcome, Instant::now())
        && let Outcome::Refused(error) | Outcome::Unknown(error) = outcome
    {
        tracing::warn!(object = ?write.subject, %error, "cannot write; will retry");
    }
}
