//! The controller's Prometheus metrics. They are counts alone, and name nothing in the cluster.

use std::fmt;

use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Clones share their values.
#[derive(Clone, Debug, Default)]
pub struct Metrics {
    pub serving: Gauge,
    pub agents: Gauge,
    pub status_writes: Counter,
}

impl Metrics {
    pub fn render(&self) -> Result<String, fmt::Error> {
        let metrics = self.clone();
        let mut registry = Registry::with_prefix("seine_controller");
        registry.register(
            "serving",
            "1 on the replica that serves agents",
            metrics.serving,
        );
        registry.register("agents", "Agents with an open stream", metrics.agents);
        registry.register(
            "status_writes",
            "Attempts to write a status",
            metrics.status_writes,
        );
        let mut page = String::new();
        text::encode(&mut page, &registry)?;
        Ok(page)
    }
}
