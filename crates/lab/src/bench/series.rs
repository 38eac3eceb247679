//! One quantity over the rounds of a benchmark.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Series {
    pub median: f64,
    /// The range of the middle half of the rounds, as a share of the median.
    pub spread: f64,
    pub rounds: Vec<f64>,
}

impl FromIterator<f64> for Series {
    fn from_iter<I: IntoIterator<Item = f64>>(rounds: I) -> Self {
        let mut series = Self {
            median: 0.0,
            spread: 0.0,
            rounds: Vec::from_iter(rounds),
        };
        series.median = series.percentile(50);
        let middle_half = series.percentile(75) - series.percentile(25);
        series.spread = middle_half / series.median.max(f64::MIN_POSITIVE);
        series
    }
}

impl Series {
    pub fn of(rounds: &[f64]) -> Self {
        rounds.iter().copied().collect()
    }

    /// The least round that so many in a hundred do not exceed, or 0 if there is none.
    pub fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.rounds.clone();
        sorted.sort_by(f64::total_cmp);
        let rank = (sorted.len() * percent).div_ceil(100).saturating_sub(1);
        sorted.get(rank).copied().unwrap_or_default()
    }

    /// Divides round by round, which cancels what slowed a whole round.
    pub fn over(&self, below: &Self) -> Self {
        let pairs = self.rounds.iter().zip(&below.rounds);
        pairs.map(|(above, below)| above / below).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wild_round_moves_neither_median_nor_spread() {
        let series = Series::of(&[11.0, 1000.0, 9.0, 10.0, 8.0]);
        assert_eq!((series.median, series.spread), (10.0, 0.2));
    }

    #[test]
    fn a_percentile_is_the_least_value_that_covers_its_share() {
        let series = Series::from_iter((1..=35).rev().map(f64::from));
        let found = [50, 90, 100].map(|percent| series.percentile(percent));
        assert_eq!(found, [18.0, 32.0, 35.0]);
    }
}
