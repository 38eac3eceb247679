//! One thing that was measured: for whom, how they compare, and what they should reach.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::bench::series::Series;

#[derive(Debug, Serialize, Deserialize)]
pub struct Figure {
    pub title: String,
    pub unit: String,
    /// In that unit.
    pub measured: Vec<Row>,
    pub ratios: Vec<Row>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    #[serde(flatten)]
    pub series: Series,
    /// For the median.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<Target>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Figure {
    pub fn new(title: impl ToString, unit: &str) -> Self {
        Self {
            title: title.to_string(),
            unit: unit.into(),
            measured: Vec::new(),
            ratios: Vec::new(),
        }
    }

    pub fn with(mut self, name: impl ToString, series: Series, target: Option<Target>) -> Self {
        self.measured.push(Row::new(name, series, target));
        self
    }

    pub fn ratio(mut self, name: impl ToString, series: Series, target: Option<Target>) -> Self {
        self.ratios.push(Row::new(name, series, target));
        self
    }

    /// Compares the medians of a size and of a tenth of it. No cost may grow faster than the work.
    pub fn growth(self, name: &str, tenth: &Series, all: &Series) -> Self {
        let growth = Series::of(&[all.median / tenth.median]);
        self.ratio(name, growth, Some(Target::AtMost(10.0)))
    }
}

impl Row {
    fn new(name: impl ToString, series: Series, target: Option<Target>) -> Self {
        Self {
            name: name.to_string(),
            series,
            target,
        }
    }

    /// The median and, of several rounds, half the spread.
    pub fn value(&self) -> String {
        let Series { median, spread, .. } = self.series;
        let decimals = match median {
            ..0.1 => 3,
            0.1..100.0 => 2,
            _ => 0,
        };
        match self.series.rounds.len() {
            ..=1 => format!("{median:.decimals$}"),
            _ => format!("{median:.decimals$} ± {:.0}%", spread * 50.0),
        }
    }

    /// Empty without a target.
    pub fn verdict(&self) -> String {
        let (bound, limit, met) = match self.target {
            None => return String::new(),
            Some(Target::AtLeast(limit)) => ("at least", limit, self.series.median >= limit),
            Some(Target::AtMost(limit)) => ("at most", limit, self.series.median <= limit),
        };
        let limit = (limit * 1e3).round() / 1e3;
        format!("{bound} {limit}: {}", if met { "met" } else { "MISSED" })
    }
}

impl Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} ({})", self.title, self.unit)?;
        self.measured
            .iter()
            .chain(&self.ratios)
            .try_for_each(|row| {
                let line = format!("  {:<36}{:<16}{}", row.name, row.value(), row.verdict());
                writeln!(f, "{}", line.trim_end())
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_met_at_its_limit_and_missed_beyond() {
        let verdict = |median, target| Row::new("", Series::of(&[median]), Some(target)).verdict();
        assert_eq!(verdict(0.9, Target::AtLeast(0.9)), "at least 0.9: met");
        assert_eq!(verdict(0.899, Target::AtLeast(0.9)), "at least 0.9: MISSED");
        assert_eq!(verdict(100.0, Target::AtMost(100.0)), "at most 100: met");
        assert_eq!(verdict(101.0, Target::AtMost(100.0)), "at most 100: MISSED");
    }
}
