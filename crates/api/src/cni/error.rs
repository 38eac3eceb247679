//! Errors as the CNI specification reports them.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// An open set, so that a plugin can pass on a code that only a newer agent knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code(u32);

impl Code {
    pub const INCOMPATIBLE_VERSION: Self = Self(1);
    pub const UNSUPPORTED_FIELD: Self = Self(2);
    pub const UNKNOWN_CONTAINER: Self = Self(3);
    pub const INVALID_ENVIRONMENT: Self = Self(4);
    pub const IO: Self = Self(5);
    pub const UNDECODABLE: Self = Self(6);
    pub const INVALID_CONFIG: Self = Self(7);
    pub const TRY_AGAIN_LATER: Self = Self(11);
    pub const NOT_AVAILABLE: Self = Self(50);

    // From 100 on, the codes are the plugin's own.
    pub const RANGE_FULL: Self = Self(100);
    pub const ALREADY_ATTACHED: Self = Self(101);
    pub const WRITE_FAILED: Self = Self(102);
    pub const CHECK_FAILED: Self = Self(103);
    pub const PORT_IN_USE: Self = Self(104);
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{msg}{}{details}", if details.is_empty() { "" } else { ": " })]
pub struct Error {
    pub code: Code,
    pub msg: String,
    #[serde(default)]
    pub details: String,
}

impl Error {
    pub fn new(code: Code, msg: impl Into<String>) -> Self {
        Self {
            code,
            msg: msg.into(),
            details: String::new(),
        }
    }

    pub fn because(mut self, details: impl fmt::Display) -> Self {
        self.details = details.to_string();
        self
    }

    /// What the plugin prints for a runtime that sent `config`.
    pub fn report(&self, config: &[u8]) -> Value {
        json!({
            "cniVersion": super::version::echo(config),
            "code": self.code,
            "msg": self.msg,
            "details": self.details,
        })
    }
}
