//! From the rounds' rates to medians, spreads and ratios, as a table or as JSON.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use serde::Serialize;

use crate::KubeProxy;
use crate::bench::load::Measure;
use crate::bench::series::Series;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Carrier {
    Veth,
    Seine,
    Reference(KubeProxy),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Route {
    SameNodeService,
    AcrossNodesService,
    Outside,
    NodePort,
}

impl Route {
    pub fn takes(self, measure: Measure) -> bool {
        measure == Measure::Exchanges || !matches!(self, Self::Outside | Self::NodePort)
    }
}

impl Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::SameNodeService => "one Node, ClusterIP",
            Self::AcrossNodesService => "two Nodes, ClusterIP",
            Self::Outside => "Pod to outside",
            Self::NodePort => "outside to NodePort",
        })
    }
}

/// Each path's rate in each round.
#[derive(Default)]
pub struct Samples(BTreeMap<(Measure, Carrier, Option<Route>), Vec<f64>>);

/// The benchmark's results. It displays as a table, and serializes with every round.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    rounds: usize,
    seconds_per_sample: f64,
    debug_build: bool,
    results: Vec<Row>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    measure: Measure,
    route: Route,
    veth: Series,
    seine: Series,
    /// In the mode with the highest median.
    reference: Series,
    best_mode: String,
    modes: BTreeMap<String, Series>,
    seine_to_veth: Series,
    reference_to_veth: Series,
    seine_to_reference: Series,
}

impl Samples {
    pub fn push(&mut self, measure: Measure, carrier: Carrier, route: Option<Route>, rate: f64) {
        self.0
            .entry((measure, carrier, route))
            .or_default()
            .push(rate);
    }

    pub fn report(&self, slice: Duration) -> Report {
        let row = |(&(measure, carrier, route), seine): (
            &(Measure, Carrier, Option<Route>),
            &Vec<f64>,
        )| {
            let veth = self.0.get(&(measure, Carrier::Veth, None))?;
            let modes = KubeProxy::MODES.into_iter().filter_map(|mode| {
                Some((
                    mode,
                    self.0.get(&(measure, Carrier::Reference(mode), route))?,
                ))
            });
            let median = |rounds: &[f64]| Series::of(rounds).median;
            let best = modes
                .clone()
                .max_by(|a, b| median(a.1).total_cmp(&median(b.1)));
            let (best_mode, reference) = best?;
            Some(Row {
                measure,
                route: route.filter(|_| carrier == Carrier::Seine)?,
                veth: Series::of(veth),
                seine: Series::of(seine),
                reference: Series::of(reference),
                best_mode: best_mode.to_string(),
                modes: modes
                    .map(|(mode, rounds)| (mode.to_string(), Series::of(rounds)))
                    .collect(),
                seine_to_veth: Series::ratio(seine, veth),
                reference_to_veth: Series::ratio(reference, veth),
                seine_to_reference: Series::ratio(seine, reference),
            })
        };
        Report {
            rounds: self.0.values().next().map_or(0, Vec::len),
            seconds_per_sample: slice.as_secs_f64(),
            debug_build: cfg!(debug_assertions),
            results: self.0.iter().filter_map(row).collect(),
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for rows in self.results.chunk_by(|a, b| a.measure == b.measure) {
            let (title, unit, scale) = match rows[0].measure {
                Measure::Exchanges => ("Request/response", "thousand a second", 1e3),
                Measure::Connections => ("Connection rate", "thousand a second", 1e3),
                Measure::Throughput => ("Throughput", "Gbit/s", 1e9),
            };
            writeln!(
                f,
                "{title}, {unit}. A bare veth pair: {}",
                rows[0].veth.cell(scale)
            )?;
            writeln!(
                f,
                "  {:<20}{:>13}{:>13}{:>12}{:>17}  best mode",
                "", "Seine", "reference", "Seine/veth", "Seine/reference"
            )?;
            for row in rows {
                writeln!(
                    f,
                    "  {:<20}{:>13}{:>13}{:>12.2}{:>17}  {}",
                    row.route,
                    row.seine.cell(scale),
                    row.reference.cell(scale),
                    row.seine_to_veth.median,
                    row.seine_to_reference.cell(1.0),
                    row.best_mode,
                )?;
            }
            writeln!(f)?;
        }
        write!(
            f,
            "Medians of {} interleaved rounds of {} s, both ends on one core; ± is half the interquartile range.\n\
             The reference is the CNI bridge plugin, kernel VXLAN and kube-proxy. Only Seine enforces a policy.",
            self.rounds, self.seconds_per_sample
        )?;
        if self.debug_build {
            write!(
                f,
                "\nThis is a debug build, whose own cost narrows the differences."
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_round_cancels_out_of_the_ratios_to_the_best_mode() {
        let mut samples = Samples::default();
        let route = Some(Route::SameNodeService);
        for speed in [1.0, 0.25, 2.0] {
            samples.push(Measure::Exchanges, Carrier::Veth, None, 100.0 * speed);
            samples.push(Measure::Exchanges, Carrier::Seine, route, 75.0 * speed);
            for (mode, rate) in KubeProxy::MODES.into_iter().zip([40.0, 50.0, 45.0]) {
                samples.push(
                    Measure::Exchanges,
                    Carrier::Reference(mode),
                    route,
                    rate * speed,
                );
            }
        }
        let report = samples.report(Duration::from_secs(1));
        let [row] = &report.results[..] else {
            panic!("{report:?}")
        };
        assert_eq!(row.best_mode, "iptables-legacy");
        assert_eq!(row.seine_to_reference.rounds, [1.5; 3]);
        assert_eq!(
            (row.seine_to_veth.median, row.reference_to_veth.median),
            (0.75, 0.5)
        );
    }
}
