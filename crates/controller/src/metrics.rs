//! The controller's Prometheus metrics. They are counts alone, and name nothing in the cluster.

use std::fmt;

use prometheus_client::encoding::prometheus_text;
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use seine_api::metrics::Untyped;
use seine_api::query::ControllerStatus;
use seine_model::policy::PolicyKind;

use crate::status::Subject;

/// Clones share their values.
#[derive(Clone, Debug)]
pub struct Metrics {
    pub serving: Gauge,
    pub agents: Gauge,
    pub compute_seconds: Histogram,
    status_writes: Counter,
    cluster_policy_writes: Counter,
    namespaced_policy_writes: Counter,
    policies: Family<[(&'static str, &'static str); 1], Gauge>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            serving: Gauge::default(),
            agents: Gauge::default(),
            compute_seconds: Histogram::new(exponential_buckets(0.001, 4.0, 8)),
            status_writes: Counter::default(),
            cluster_policy_writes: Counter::default(),
            namespaced_policy_writes: Counter::default(),
            policies: Family::default(),
        }
    }
}

impl Metrics {
    pub fn count_write(&self, subject: &Subject) {
        self.status_writes.inc();
        match subject {
            Subject::Policy(name) if name.kind == PolicyKind::Cluster => {
                self.cluster_policy_writes.inc();
            }
            Subject::Policy(_) => _ = self.namespaced_policy_writes.inc(),
            Subject::Group(_) => {}
        }
    }

    pub fn set_phases(&self, status: &ControllerStatus) {
        for (phase, count) in [
            ("Realized", status.realized),
            ("Realizing", status.realizing),
            ("Pending", status.pending),
            ("Failed", status.failed),
        ] {
            let gauge = self.policies.get_or_create(&[("phase", phase)]);
            gauge.set(count as i64);
        }
    }

    pub fn render(&self) -> Result<String, fmt::Error> {
        let metrics = self.clone();
        let mut registry = Registry::default();
        let seine = registry.sub_registry_with_prefix("seine_controller");
        let help = "1 on the replica that serves agents";
        seine.register("serving", help, metrics.serving);
        seine.register("agents", "Agents with an open stream", metrics.agents);
        let help = "Attempts to write a status";
        seine.register("status_writes", help, metrics.status_writes);
        let help = "Policies of crd.antrea.io, by the phase in their status";
        seine.register("policies", help, metrics.policies);
        let help = "Time to work a batch of changes into the Nodes' rules";
        seine.register("compute_duration_seconds", help, metrics.compute_seconds);

        let antrea = registry.sub_registry_with_prefix("antrea_controller");
        antrea.register(
            "acnp_status_updates",
            "Attempts to write a ClusterNetworkPolicy's status",
            Untyped(metrics.cluster_policy_writes.get()),
        );
        antrea.register(
            "annp_status_updates",
            "Attempts to write a NetworkPolicy's status",
            Untyped(metrics.namespaced_policy_writes.get()),
        );
        let mut page = String::new();
        prometheus_text::encode(&mut page, &registry)?;
        Ok(page)
    }
}
