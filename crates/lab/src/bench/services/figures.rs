//! From the turns' samples to figures, and the target of each.

use super::FEW;
use crate::KubeProxy;
use crate::bench::report::{Figure, Target::AtMost};
use crate::bench::series::Series;

pub struct Size {
    pub services: usize,
    pub contests: Vec<Contest>,
    /// With few Services, and with these.
    pub connect_microseconds: [Series; 2],
}

/// The turns that Seine took with one mode.
pub struct Contest {
    pub mode: KubeProxy,
    pub seine: Samples,
    pub kube_proxy: Samples,
}

#[derive(Default)]
pub struct Samples {
    pub start_seconds: Vec<f64>,
    pub write_milliseconds: Vec<f64>,
    pub resident_mib: Vec<f64>,
    pub maps_mib: Vec<f64>,
}

type Quantity = fn(&Samples) -> &[f64];

pub fn of(tenth: &Size, all: &Size) -> Vec<Figure> {
    let mut figures = vec![tenth.connecting(), all.connecting()];
    let mut compare = |title, unit, most, quantity: Quantity| {
        let growth = [tenth, all].map(|size| size.seine(quantity));
        figures.push(tenth.against_modes(title, unit, quantity, None));
        let figure = all.against_modes(title, unit, quantity, Some(most));
        figures.push(figure.growth("Seine's growth from a tenth", &growth[0], &growth[1]));
    };
    compare("Endpoint write to first packet", "ms", 1.0 / 20.0, |it| {
        &it.write_milliseconds
    });
    compare("Cold start", "s", 1.0, |it| &it.start_seconds);
    compare(
        "Seine's peak and kube-proxy's resident memory",
        "MiB",
        1.0 / 3.0,
        |it| &it.resident_mib,
    );
    let maps =
        [tenth, all]
            .into_iter()
            .fold(Figure::new("Seine's eBPF maps", "MiB"), |figure, size| {
                figure.with(
                    format!("{} Services", size.services),
                    size.seine(|it| &it.maps_mib),
                    None,
                )
            });
    figures.push(maps);
    figures
}

impl Size {
    fn connecting(&self) -> Figure {
        let [few, many] = &self.connect_microseconds;
        Figure::new("Connect, exchange a byte and reset", "µs")
            .with(format!("{FEW} Services"), few.clone(), None)
            .with(format!("{} Services", self.services), many.clone(), None)
            .ratio("many / few", many.over(few), Some(AtMost(1.05)))
    }

    /// Of all its turns.
    fn seine(&self, quantity: Quantity) -> Series {
        let samples = self
            .contests
            .iter()
            .flat_map(|contest| quantity(&contest.seine));
        samples.copied().collect()
    }

    /// The ratio is of the turns with the mode that has the lowest median.
    fn against_modes(
        &self,
        title: &str,
        unit: &str,
        quantity: Quantity,
        most: Option<f64>,
    ) -> Figure {
        let theirs = |contest: &Contest| Series::of(quantity(&contest.kube_proxy));
        let title = format!("{title}, {} Services", self.services);
        let mut figure = Figure::new(title, unit).with("Seine", self.seine(quantity), None);
        for contest in &self.contests {
            figure = figure.with(
                format!("kube-proxy, {}", contest.mode),
                theirs(contest),
                None,
            );
        }
        let contests = self.contests.iter();
        let Some(best) = contests.min_by(|a, b| theirs(a).median.total_cmp(&theirs(b).median))
        else {
            return figure;
        };
        let ratio = Series::of(quantity(&best.seine)).over(&theirs(best));
        figure.ratio(format!("Seine / {}", best.mode), ratio, most.map(AtMost))
    }
}
