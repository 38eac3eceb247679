//! The failover benchmark's figures beside their targets, as a table or as JSON.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::net::IpAddr;

use serde::Serialize;

use super::saturation::Saturation;
use crate::bench::series::Series;
use crate::egress::{Failover, Passage, Probe};
use crate::plan::commas;

const TARGET_MEDIAN_SECONDS: f64 = 1.0;
const TARGET_MAX_SECONDS: f64 = 2.0;

/// The benchmark's results. It displays as a table, and serializes with every cut.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    debug_build: bool,
    probe_interval_seconds: f64,
    target_median_seconds: f64,
    target_max_seconds: f64,
    owner_cut: Moves,
    owner_back: Moves,
    egress_ip: IpAddr,
    sources_seen: BTreeSet<IpAddr>,
    saturation: Option<Saturation>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Moves {
    gap_seconds: Series,
    max_gap_seconds: f64,
    connection_survived: Vec<bool>,
}

impl Moves {
    fn of(passages: impl Iterator<Item = Passage>) -> Self {
        let (gaps, connection_survived): (Vec<_>, _) = passages
            .map(|passage| (passage.gap.as_secs_f64(), passage.connection_survived))
            .unzip();
        Self {
            gap_seconds: Series::of(&gaps),
            max_gap_seconds: gaps.into_iter().fold(0.0, f64::max),
            connection_survived,
        }
    }
}

impl Report {
    pub(super) fn new(
        egress_ip: IpAddr,
        failovers: &[Failover],
        sources_seen: BTreeSet<IpAddr>,
        saturation: Option<Saturation>,
    ) -> Self {
        Self {
            debug_build: cfg!(debug_assertions),
            probe_interval_seconds: Probe::INTERVAL.as_secs_f64(),
            target_median_seconds: TARGET_MEDIAN_SECONDS,
            target_max_seconds: TARGET_MAX_SECONDS,
            owner_cut: Moves::of(failovers.iter().map(|failover| failover.away)),
            owner_back: Moves::of(failovers.iter().map(|failover| failover.back)),
            egress_ip,
            sources_seen,
            saturation,
        }
    }

    /// Whether `outside` saw any source but the Egress IP.
    pub fn leaked(&self) -> bool {
        self.sources_seen.iter().any(|&seen| seen != self.egress_ip)
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = |met| if met { "met" } else { "MISSED" };
        writeln!(f, "Gap in a Pod's traffic to outside, s")?;
        writeln!(
            f,
            "  {:<12}{:>13}{:>8}{:>16}",
            "", "median", "max", "TCP survived"
        )?;
        for (name, moves) in [
            ("owner cut", &self.owner_cut),
            ("owner back", &self.owner_back),
        ] {
            let survived = moves.connection_survived.iter().filter(|&&it| it).count();
            let survived = format!("{survived} of {}", moves.connection_survived.len());
            let (median, max) = (moves.gap_seconds.cell(1.0), moves.max_gap_seconds);
            writeln!(f, "  {name:<12}{median:>13}{max:>8.2}{survived:>16}")?;
        }
        let cut = &self.owner_cut;
        writeln!(
            f,
            "  Target after a cut: a median under {TARGET_MEDIAN_SECONDS} s, {}; a maximum under {TARGET_MAX_SECONDS} s, {}\n",
            verdict(cut.gap_seconds.median < TARGET_MEDIAN_SECONDS),
            verdict(cut.max_gap_seconds < TARGET_MAX_SECONDS),
        )?;

        if let Some(load) = &self.saturation {
            writeln!(
                f,
                "With {} busy threads for {} s",
                load.busy_threads, load.seconds
            )?;
            let fate = if load.connection_survived {
                "survived"
            } else {
                "BROKE"
            };
            writeln!(
                f,
                "  {} of {} addresses moved, and the TCP connection {fate}",
                load.moved, load.addresses
            )?;
            writeln!(f, "  Target: none moves, {}\n", verdict(load.moved == 0))?;
        }

        if self.leaked() {
            let seen = commas(&self.sources_seen);
            writeln!(
                f,
                "outside saw MORE than the Egress IP, {}: {seen}.",
                self.egress_ip
            )?;
        } else {
            writeln!(f, "outside saw only the Egress IP, {}.", self.egress_ip)?;
        }
        write!(
            f,
            "A gap is the longest time between answers to a datagram sent every {:?}; ± is half the interquartile range.",
            Probe::INTERVAL
        )?;
        if self.debug_build {
            write!(f, "\nThis is a debug build.")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Node;

    #[test]
    fn one_slow_cut_a_broken_connection_and_a_leak_are_each_reported() {
        let failovers =
            [(400, true), (2000, false), (500, true)].map(|(gap, connection_survived)| {
                let passage = |gap| Passage {
                    gap: Duration::from_millis(gap),
                    connection_survived,
                };
                Failover {
                    successor: Node(2),
                    away: passage(gap),
                    back: passage(10),
                }
            });
        let [egress_ip, node] = [[198, 18, 0, 2], [198, 18, 0, 11]].map(IpAddr::from);
        let text = Report::new(egress_ip, &failovers, [egress_ip, node].into(), None).to_string();
        for part in ["1 s, met", "2 s, MISSED", "2 of 3", "MORE", "198.18.0.11"] {
            assert!(text.contains(part), "{part}: {text}");
        }
    }
}
