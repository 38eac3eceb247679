//! One figure over the rounds of a benchmark.

use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Series {
    pub median: f64,
    /// The range of the middle half of the rounds, as a share of the median.
    spread: f64,
    pub rounds: Vec<f64>,
}

impl Series {
    pub fn of(rounds: &[f64]) -> Self {
        let mut sorted = rounds.to_vec();
        sorted.sort_by(f64::total_cmp);
        let quartile = |n: usize| sorted[(sorted.len() - 1) * n / 4];
        Self {
            median: quartile(2),
            spread: (quartile(3) - quartile(1)) / quartile(2).max(f64::MIN_POSITIVE),
            rounds: rounds.to_vec(),
        }
    }

    /// Divides round by round, which cancels what slowed a whole round.
    pub fn ratio(above: &[f64], below: &[f64]) -> Self {
        Self::of(
            &above
                .iter()
                .zip(below)
                .map(|(a, b)| a / b)
                .collect::<Vec<_>>(),
        )
    }

    /// The median in units of `scale`, and half the spread.
    pub fn cell(&self, scale: f64) -> String {
        format!("{:.2} ±{:>2.0}%", self.median / scale, self.spread * 50.0)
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
}
