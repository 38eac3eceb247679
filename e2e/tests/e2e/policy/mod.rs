//! Network policy. `Grid` describes the Pods that the matrices are about.

mod isolation;
mod yaml;

use seine_e2e::Suite;

pub fn register(suite: &mut Suite) {
    isolation::register(suite);
}
