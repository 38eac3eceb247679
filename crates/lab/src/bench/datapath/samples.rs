//! From the rounds' rates to figures, and the target of each.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use crate::KubeProxy;
use crate::bench::load::Measure;
use crate::bench::report::{Figure, Target};
use crate::bench::series::Series;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Carrier {
    Veth,
    Seine,
    Reference(KubeProxy),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

    /// Seine's share of the veth pair's rate, and of the reference's.
    fn targets(self, measure: Measure) -> [Option<Target>; 2] {
        let least = match (self, measure) {
            (Self::SameNodeService, Measure::Exchanges) => [Some(0.88), None],
            (Self::SameNodeService, Measure::Connections) => [None, Some(1.2)],
            (Self::SameNodeService, Measure::Throughput) => [None, None],
            (Self::AcrossNodesService, Measure::Throughput) => [None, Some(1.1)],
            (Self::AcrossNodesService, _) => [None, Some(1.35)],
            (Self::Outside | Self::NodePort, _) => [None, Some(1.0)],
        };
        least.map(|least| least.map(Target::AtLeast))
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

impl Samples {
    pub fn push(&mut self, measure: Measure, carrier: Carrier, route: Option<Route>, rate: f64) {
        self.0
            .entry((measure, carrier, route))
            .or_default()
            .push(rate);
    }

    pub fn figures(&self) -> Vec<Figure> {
        let seine = self.0.keys().filter(|key| key.1 == Carrier::Seine);
        seine
            .filter_map(|&(measure, _, route)| self.figure(measure, route?))
            .collect()
    }

    fn figure(&self, measure: Measure, route: Route) -> Option<Figure> {
        let (title, unit, scale) = match measure {
            Measure::Exchanges => ("Request/response", "thousand a second", 1e3),
            Measure::Connections => ("Connection rate", "thousand a second", 1e3),
            Measure::Throughput => ("Throughput", "Gbit/s", 1e9),
        };
        let series = |carrier, route| {
            let rounds = self.0.get(&(measure, carrier, route))?;
            Some(Series::from_iter(rounds.iter().map(|rate| rate / scale)))
        };
        let (seine, veth) = (
            series(Carrier::Seine, Some(route))?,
            series(Carrier::Veth, None)?,
        );
        let modes = KubeProxy::MODES
            .map(|mode| Some((mode, series(Carrier::Reference(mode), Some(route))?)));
        let modes = || modes.iter().flatten();
        let (best_mode, best) = modes().max_by(|a, b| a.1.median.total_cmp(&b.1.median))?;
        let [of_veth, of_reference] = route.targets(measure);
        let figure = Figure::new(format!("{title}: {route}"), unit)
            .ratio("Seine / veth", seine.over(&veth), of_veth)
            .ratio(
                format!("Seine / {best_mode}"),
                seine.over(best),
                of_reference,
            )
            .with("a bare veth pair", veth, None)
            .with("Seine", seine, None);
        Some(modes().fold(figure, |figure, (mode, rates)| {
            figure.with(format!("reference, {mode}"), rates.clone(), None)
        }))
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
        let figures = samples.figures();
        let [Figure { ratios, .. }] = &figures[..] else {
            panic!("{figures:?}")
        };
        let ratios = ratios
            .iter()
            .map(|row| format!("{} {}", row.name, row.value()));
        assert_eq!(
            Vec::from_iter(ratios),
            [
                "Seine / veth 0.75 ± 0%",
                "Seine / iptables-legacy 1.50 ± 0%"
            ]
        );
    }
}
