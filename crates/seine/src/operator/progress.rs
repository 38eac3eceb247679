//! Shows on a terminal that long work goes on. Elsewhere it shows nothing.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const TICK: Duration = Duration::from_millis(120);

/// It is cleared when it is dropped.
pub fn waiting(message: impl Into<String>) -> ProgressBar {
    start(
        ProgressBar::new_spinner(),
        "{spinner} {msg}",
        message.into(),
    )
}

pub fn counting(message: impl Into<String>, total: usize) -> ProgressBar {
    let bar = ProgressBar::new(total as u64);
    start(bar, "{spinner} {msg} {pos}/{len}", message.into())
}

fn start(bar: ProgressBar, template: &str, message: String) -> ProgressBar {
    let style = ProgressStyle::with_template(template);
    let bar = bar.with_style(style.expect("the templates are valid"));
    let bar = bar
        .with_message(message)
        .with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(TICK);
    }
    bar
}
