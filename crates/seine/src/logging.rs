//! The log of a long-running program, whose level can be changed while it runs.

use std::sync::{Arc, Mutex, PoisonError};

use clap::{Args, ValueEnum};
use seine_api::query::{LogControl, LogLevel};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{fmt, reload};

#[derive(Args)]
pub struct Logging {
    /// One of error, warn, info, debug and trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LogLevel,
    /// How each line is written
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// The message, and then key=value
    Text,
    /// An object
    Json,
}

fn targets(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Off => LevelFilter::OFF,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };
    // Libraries speak only of trouble: at finer levels they would bury Seine's own lines.
    Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_target("seine", level)
}

impl Logging {
    pub fn start(&self) -> LogControl {
        let (filter, handle) = reload::Layer::new(targets(self.log_level));
        let lines = fmt::layer().with_ansi(false).with_writer(std::io::stderr);
        let lines = match self.log_format {
            Format::Text => lines.boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        let subscriber = tracing_subscriber::registry();
        subscriber.with(filter).with(lines).init();

        let current = Mutex::new(self.log_level);
        LogControl(Arc::new(move |wanted| {
            let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(level) = wanted.filter(|it| handle.reload(targets(*it)).is_ok()) {
                tracing::info!(%level, "the log level was set");
                *current = level;
            }
            *current
        }))
    }
}
