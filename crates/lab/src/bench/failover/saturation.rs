//! Whether agents that are short of CPU take each other for dead.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{hint, thread};

use super::broken;
use crate::bench::report::{Figure, Target::AtMost};
use crate::bench::series::Series;
use crate::egress::{Egresses, Probe};
use crate::{Result, interrupt};

const THREADS_PER_CORE: usize = 4;
const SAMPLING: Duration = Duration::from_millis(50);

pub fn measure(egresses: &Egresses, probe: &mut Probe, length: Duration) -> Result<Figure> {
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
    let title = format!("With {busy_threads} busy threads for {length:?}");
    let addresses = format!("addresses moved, of {}", owners.len());
    Ok(Figure::new(title, "count")
        .with(addresses, Series::of(&[moved as f64]), Some(AtMost(0.0)))
        .with("TCP connections that broke, of 1", broken(&[passage]), None))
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
