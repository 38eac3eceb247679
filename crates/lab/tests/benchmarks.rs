//! The benchmarks that start clusters of their own, at a small size. They fail on a wrong packet or
//! status, and never on a time.
//!
//! Needs root, the lab's programs, and `cargo build -p seine -p seine-lab`.

use seine_lab::Result;
use seine_lab::bench::{self, Report};
use serde_json::Value;

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

#[track_caller]
fn assert_measured(report: Result<Report>, rows: usize) {
    let report =
        serde_json::to_value(report.expect("the benchmark fails")).expect("a report is JSON");
    let figures = list(&report["figures"]);
    let measured = figures.flat_map(|figure| list(&figure["measured"]));
    let medians = measured.filter(|row| row["median"].as_f64() > Some(0.0));
    assert_eq!(medians.count(), rows, "{report:#}");
}

/// One test, because they take turns with the lab's sites.
#[test]
#[ignore = "takes minutes; `make test-all` runs it"]
fn each_has_a_figure_for_every_size_and_peer() {
    let progress = |stage: &str| println!("{stage}");
    assert_measured(bench::pods::run(None, progress), 4);
    assert_measured(bench::fanout::run(None, 20, progress), 6);
    assert_measured(bench::services::run(None, 100, progress), 30);
}
