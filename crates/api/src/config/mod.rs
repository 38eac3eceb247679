//! The agent's config file, `antrea-agent.conf`.
//!
//! Every key and feature gate of Antrea v2.7 is known, and none that asks for a missing feature is
//! ignored. The tables in `keys` and `gates` say how each is treated.

mod agent;
mod controller;
mod document;
mod draft;
mod encoding;
mod error;
mod gates;
mod keys;
mod reader;
mod scalar;

pub use agent::{
    AgentConfig, AuditLogConfig, DatapathConfig, EbpfConfig, PolicyConfig, ProxyConfig, SkipService,
};
pub use controller::ControllerConfig;
pub use error::ConfigError;
