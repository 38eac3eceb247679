//! Whether agents that are short of CPU take each other for dead.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{hint, thread};

use serde::Serialize;

use crate::egress::{Egresses, Probe};
use crate::{Result, interrupt};

const THREADS_PER_CORE: usize = 4;
const SAMPLING: Duration = Duration::from_millis(50);

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Saturation {
    pub seconds: u64,
    pub busy_threads: usize,
    pub addresses: usize,
    /// Those that were at some time missing from their owner, or on another Node.
    pub moved: usize,
    pub connection_survived: bool,
}

pub fn measure(egresses: &Egresses, probe: &mut Probe, length: Duration) -> Result<Saturation> {
    let owners = egresses.owners()?;
    let busy_threads = THREADS_PER_CORE * thread::available_parallelism().map_or(1, NonZero::get);
    let watch = || {
        let (start, mut moved) = (Instant::now(), BTreeSet::new());
        while start.elapsed() < length {
            interrupt::check()?;
            for (index, holders) in egresses.holders()?.iter().enumerate() {
                if *holders != [owners[index]] {
                    moved.insert(index);
                }
            }
            thread::sleep(SAMPLING);
        }
        Ok(moved.len())
    };
    let (moved, passage) = probe.through(|| beside_busy_threads(busy_threads, watch))?;
    Ok(Saturation {
        seconds: length.as_secs(),
        busy_threads,
        addresses: owners.len(),
        moved,
        connection_survived: passage.connection_survived,
    })
}

fn beside_busy_threads<T>(count: usize, work: impl FnOnce() -> T) -> T {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    hint::black_box(());
                }
            });
        }
        let value = work();
        done.store(true, Ordering::Relaxed);
        value
    })
}
