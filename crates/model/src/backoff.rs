//! How long to wait before trying again.

use std::time::Duration;

/// `first` after no earlier failure, and twice as long for each one, up to `longest`.
pub fn doubling(first: Duration, longest: Duration, failures: u32) -> Duration {
    let pause = first.saturating_mul(2_u32.saturating_pow(failures));
    pause.min(longest)
}
