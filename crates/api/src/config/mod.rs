//! The config files, `antrea-agent.conf` and `antrea-controller.conf`.
//!
//! Every key and feature gate of Antrea v2.7 is known, and none that asks for a missing feature is
//! ignored. One reader serves both files, led by each one's table of keys and by `gates`.

mod agent;
mod controller;
mod document;
mod encoding;
mod error;
mod gates;
mod reader;
mod scalar;
mod table;

pub use agent::{
    AgentConfig, AuditLogConfig, DatapathConfig, EbpfConfig, EgressConfig, Notice, OvsConfig,
    OvsDatapathType, PolicyConfig, ProxyAllConfig, ProxyConfig, SkipService,
};
pub use controller::ControllerConfig;
pub use error::ConfigError;
pub use scalar::{boolean, number};
