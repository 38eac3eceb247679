//! The `seine` command, and what agents and controllers tell operators by other ways.

mod checks;
mod explain;
mod health;
mod listings;
mod migration;
mod monitoring;
mod watch;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use seine_e2e::Suite;

pub fn register(suite: &mut Suite) {
    checks::register(suite);
    explain::register(suite);
    health::register(suite);
    listings::register(suite);
    migration::register(suite);
    monitoring::register(suite);
    watch::register(suite);
}

fn in_checkout(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR"))
        .join("..")
        .join(path)
}

/// That one line of `text` has these words in a row, however they are aligned.
fn has_line(text: &str, words: &str) -> Result<()> {
    let squeezed = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    ensure!(
        text.lines().any(|line| squeezed(line).contains(words)),
        "no {words:?} in\n{text}"
    );
    Ok(())
}
