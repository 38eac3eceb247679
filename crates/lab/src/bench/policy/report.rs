//! The policy benchmark's figures beside their targets, as a table or as JSON.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::Serialize;

use super::NODES;
use super::latency::Delays;
use super::scale::{FEW, MANY, Rates, SLICE};
use crate::bench::series::Series;

const TARGET_MILLISECONDS: f64 = 100.0;
const TARGET_RATIO: f64 = 0.9;

/// The benchmark's results. It displays as a table, and serializes with every write and round.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    debug_build: bool,
    milliseconds_to_realized: Realization,
    connection_rate: ConnectionRate,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Realization {
    nodes: u8,
    target_median: f64,
    creates: Percentiles,
    edits: Percentiles,
    all: Percentiles,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct ConnectionRate {
    few_rules: usize,
    many_rules: usize,
    seconds_per_sample: f64,
    target_ratio: f64,
    few: Series,
    many: Series,
    many_to_few: Series,
}

/// In milliseconds.
#[derive(Debug, Serialize)]
struct Percentiles {
    median: f64,
    p90: f64,
    max: f64,
    writes: Vec<f64>,
}

impl Percentiles {
    fn of(delays: &[Duration]) -> Self {
        let writes: Vec<_> = delays
            .iter()
            .map(|delay| delay.as_micros() as f64 / 1e3)
            .collect();
        let mut sorted = writes.clone();
        sorted.sort_by(f64::total_cmp);
        let percentile = |percent: usize| sorted[(sorted.len() * percent).div_ceil(100) - 1];
        Self {
            median: percentile(50),
            p90: percentile(90),
            max: percentile(100),
            writes,
        }
    }
}

impl Report {
    pub(super) fn new(delays: &Delays, rates: &Rates) -> Self {
        Self {
            debug_build: cfg!(debug_assertions),
            milliseconds_to_realized: Realization {
                nodes: NODES,
                target_median: TARGET_MILLISECONDS,
                creates: Percentiles::of(&delays.creates),
                edits: Percentiles::of(&delays.edits),
                all: Percentiles::of(&[&delays.creates[..], &delays.edits].concat()),
            },
            connection_rate: ConnectionRate {
                few_rules: FEW,
                many_rules: MANY,
                seconds_per_sample: SLICE.as_secs_f64(),
                target_ratio: TARGET_RATIO,
                few: Series::of(&rates.few),
                many: Series::of(&rates.many),
                many_to_few: Series::ratio(&rates.many, &rates.few),
            },
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = |met| if met { "met" } else { "MISSED" };
        let Realization {
            creates,
            edits,
            all,
            ..
        } = &self.milliseconds_to_realized;
        writeln!(f, "From write to Realized on {NODES} Nodes, ms")?;
        writeln!(f, "  {:<14}{:>8}{:>8}{:>8}", "", "median", "p90", "max")?;
        for (name, row) in [("creates", creates), ("edits", edits), ("writes", all)] {
            let name = format!("{} {name}", row.writes.len());
            writeln!(
                f,
                "  {name:<14}{:>8.1}{:>8.1}{:>8.1}",
                row.median, row.p90, row.max
            )?;
        }
        let met = verdict(all.median <= TARGET_MILLISECONDS);
        writeln!(
            f,
            "  Target: a median of at most {TARGET_MILLISECONDS} ms, {met}\n"
        )?;

        let ConnectionRate {
            few,
            many,
            many_to_few,
            ..
        } = &self.connection_rate;
        writeln!(f, "Connection rate, thousand a second")?;
        for (name, cell) in [
            (format!("{FEW} rules"), few.cell(1e3)),
            (format!("{MANY} rules"), many.cell(1e3)),
            ("ratio".into(), many_to_few.cell(1.0)),
        ] {
            writeln!(f, "  {name:<14}{cell:>13}")?;
        }
        let met = verdict(many_to_few.median >= TARGET_RATIO);
        writeln!(
            f,
            "  Target: within {:.0}%, {met}\n",
            100.0 * (1.0 - TARGET_RATIO)
        )?;

        write!(
            f,
            "After each write, packets showed the policy in force on every Node.\n\
             Rates are medians of {} interleaved rounds of {} s, both ends on one core; ± is half the interquartile range.",
            few.rounds.len(),
            SLICE.as_secs_f64(),
        )?;
        if self.debug_build {
            write!(
                f,
                "\nThis is a debug build, which is slower to realize a policy."
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_least_value_that_covers_its_share() {
        let delays: Vec<_> = (1..=35).rev().map(Duration::from_millis).collect();
        let Percentiles {
            median, p90, max, ..
        } = Percentiles::of(&delays);
        assert_eq!((median, p90, max), (18.0, 32.0, 35.0));
    }

    #[test]
    fn a_missed_target_is_said_to_be_missed() {
        let text = |milliseconds, many| {
            let writes = vec![Duration::from_millis(milliseconds)];
            let delays = Delays {
                creates: writes.clone(),
                edits: writes,
            };
            let rates = Rates {
                few: vec![100.0],
                many: vec![many],
            };
            Report::new(&delays, &rates).to_string()
        };
        let (slow, costly) = (text(101, 90.0), text(100, 89.0));
        assert!(
            slow.contains("100 ms, MISSED") && slow.contains("10%, met"),
            "{slow}"
        );
        assert!(
            costly.contains("100 ms, met") && costly.contains("10%, MISSED"),
            "{costly}"
        );
    }
}
