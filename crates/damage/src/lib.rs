//! Damaged copies of a sample, for the tests of parsers. The same sample gives the same copies.
//!
//! `SEINE_SEEDS=N` makes N times as many.

use std::iter;

use fastrand::Rng;
use serde_json::{Value, json};

/// Text that means something in a shell, a log, nftables, a flow, YAML or a terminal.
pub const HOSTILE: &str = "a\"b'c\\\n; drop #{}$(x),=\u{1b}[2J\u{202e}";

fn cases(usual: usize) -> impl Iterator<Item = Rng> {
    let times = std::env::var("SEINE_SEEDS").map_or(1, |it| it.parse().unwrap_or(1));
    (0..usual as u64 * times).map(Rng::with_seed)
}

/// Cut short, with bytes changed, with parts repeated or left out, and plain noise.
pub fn bytes(sample: &[u8], count: usize) -> impl Iterator<Item = Vec<u8>> {
    cases(count).map(move |mut random| {
        let mut bytes = sample.to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..=bytes.len());
            let end = bytes.len().min(at + random.usize(..16));
            match (random.u8(..10), bytes.get_mut(at)) {
                (0..3, Some(byte)) => *byte ^= 1 << random.u8(..8),
                (3, Some(byte)) => *byte = random.u8(b'0'..=b'9'),
                (4, Some(byte)) => *byte = [0, 1, 0x7f, 0x80, 0xff][random.usize(..5)],
                (5, _) => drop(bytes.drain(at..end)),
                (6, _) => drop(bytes.splice(at..at, Vec::from(&bytes[at..end]))),
                (7, _) => bytes.truncate(at),
                (8, _) => random.fill(&mut bytes[at..end]),
                _ => bytes = Vec::from_iter(iter::repeat_with(|| random.u8(..)).take(at)),
            }
        }
        bytes
    })
}

pub fn text(sample: &str, count: usize) -> impl Iterator<Item = String> {
    bytes(sample.as_bytes(), count).map(|it| String::from_utf8_lossy(&it).into_owned())
}

/// Still JSON, so that what comes after the syntax is reached: values are swapped, or made extreme.
pub fn json(sample: Value, count: usize) -> impl Iterator<Item = Value> {
    let mut places = Vec::new();
    collect(&sample, String::new(), &mut places);
    let extremes = json!([
        null,
        true,
        0,
        -1,
        255,
        256,
        65535,
        65536,
        u32::MAX,
        u64::MAX,
        1e308,
        [],
        {},
        [null],
        [{}],
        "",
        "0.0.0.0/0",
        "::/0",
        "255.255.255.255",
        "::",
        "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff",
        HOSTILE,
    ]);
    let others = places.iter().filter_map(|it| sample.pointer(it));
    let values = Vec::from_iter(extremes.as_array().into_iter().flatten().cloned());
    let values = [values, others.cloned().collect()];
    cases(count).map(move |mut random| {
        let mut damaged = sample.clone();
        for _ in 0..random.usize(1..3) {
            let (place, values) = (random.choice(&places), &values[random.usize(..2)]);
            let place = place.and_then(|it| damaged.pointer_mut(it));
            if let Some((old, new)) = place.zip(random.choice(values)) {
                *old = new.clone();
            }
        }
        damaged
    })
}

fn collect(value: &Value, pointer: String, places: &mut Vec<String>) {
    let fields = value.as_object().into_iter().flatten();
    let fields = fields.map(|(key, it)| (key.replace('~', "~0").replace('/', "~1"), it));
    let items = value.as_array().into_iter().flatten().enumerate();
    for (step, child) in fields.chain(items.map(|(index, it)| (index.to_string(), it))) {
        places.push(format!("{pointer}/{step}"));
        collect(child, format!("{pointer}/{step}"), places);
    }
}
