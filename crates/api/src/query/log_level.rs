//! How much a running program logs.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

impl LogLevel {
    const ALL: [Self; 6] = [
        Self::Off,
        Self::Error,
        Self::Warn,
        Self::Info,
        Self::Debug,
        Self::Trace,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Error => "error",
            Self::Warn => "warn",
            Self::Info => "info",
            Self::Debug => "debug",
            Self::Trace => "trace",
        }
    }
}

/// A name, or one of Antrea's numbers as the Helm value `logVerbosity` takes them.
impl FromStr for LogLevel {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse::<u32>() {
            Ok(0) => Ok(Self::Info),
            Ok(1..=4) => Ok(Self::Debug),
            Ok(_) => Ok(Self::Trace),
            Err(_) => (Self::ALL.into_iter())
                .find(|level| level.name().eq_ignore_ascii_case(text))
                .ok_or("use error, warn, info, debug, trace, or a number from 0"),
        }
    }
}

impl fmt::Display for LogLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Sets this process's level, if it is given one, and returns the level in force.
#[derive(Clone)]
pub struct LogControl(pub Arc<dyn Fn(Option<LogLevel>) -> LogLevel + Send + Sync>);

impl fmt::Debug for LogControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LogControl")
    }
}
