//! The agent's Prometheus metrics. They are counts alone, and name nothing in the cluster.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use seine_api::metrics::Untyped;
use seine_datapath::{Counters, Table, TableUse};
use seine_model::{DesiredState, Family, Kind, Progress};

use crate::egress;
use crate::policy::Figures;
use crate::reconcile::AllProgress;

/// The ports of one IP family's ClusterIPs, and their endpoints.
#[derive(Clone, Copy, Debug, Default)]
pub struct Proxied {
    services: u64,
    endpoints: u64,
}

impl Proxied {
    /// IPv4 first.
    pub fn count(state: &DesiredState) -> [Self; 2] {
        let mut both = [Self::default(); 2];
        for (frontend, row) in state
            .services
            .iter()
            .filter(|(_, it)| it.external.is_none())
        {
            let own = &mut both[usize::from(frontend.family() == Family::V6)];
            own.services += 1;
            own.endpoints += row.endpoints.len() as u64;
        }
        both
    }
}

#[derive(Debug)]
pub struct Snapshot {
    pub datapath_is_up: bool,
    pub counters: Arc<Counters>,
    pub progress: AllProgress,
    pub lag: [Duration; Kind::ALL.len()],
    pub pass_seconds: Histogram,
    pub proxied: [Proxied; 2],
    pub policy: Figures,
    /// `None` where Egress is off.
    pub egress: Option<egress::Figures>,
    /// `None` where no health checks are answered.
    pub health_ports: Option<crate::proxy::Figures>,
    /// `None` where NodePortLocal is off.
    pub local_ports: Option<crate::node_port_local::Figures>,
}

impl Snapshot {
    pub fn render(self) -> Result<String, fmt::Error> {
        let mut registry = Registry::default();
        self.register_antreas(registry.sub_registry_with_prefix("antrea_agent"));
        let proxy = registry.sub_registry_with_prefix("antrea_proxy");
        proxy.register_collector(Box::new(ProxyMetrics(self.proxied)));
        let seine = registry.sub_registry_with_prefix("seine");
        seine.register(
            "controller_connected",
            "Whether a stream from the controller is up",
            ConstGauge::new(i64::from(self.policy.connected)),
        );
        seine.register(
            "datapath_up",
            "Whether the datapath forwards, and can be read",
            ConstGauge::new(i64::from(self.datapath_is_up)),
        );
        seine.register(
            "policy_log_lost",
            "Events that are missing from the policy log",
            ConstCounter::new(self.counters.events_lost + self.policy.unlogged),
        );
        let help = "Time that a pass took to write changed rows to the kernel";
        seine.register("sync_duration_seconds", help, self.pass_seconds.clone());
        if let Some(egress) = self.egress {
            let help = "Egress IPs that this Node took from one that had failed";
            seine.register(
                "egress_failovers",
                help,
                ConstCounter::new(egress.failovers),
            );
            let held = ConstGauge::new(egress.held as i64);
            seine.register("egress_ips_held", "Egress IPs that this Node holds", held);
            let keys = ConstGauge::new(egress.keys as i64);
            seine.register("gossip_keys", "Keys last read from the Secret", keys);
            let deaths = ConstCounter::new(egress.deaths);
            seine.register("gossip_deaths", "Times that a Node was found gone", deaths);
            let sent = ConstCounter::new(egress.datagrams.sent);
            seine.register("gossip_sent", "Datagrams sent", sent);
        }
        if let Some(figures) = self.local_ports {
            let help = "Ports of NodePortLocal's range that Pods hold";
            let held = ConstGauge::new(figures.ports as i64);
            seine.register("node_port_local_ports", help, held);
            let help = "Pods' ports for which NodePortLocal has no port of the Node";
            let lacking = ConstGauge::new(figures.lacking as i64);
            seine.register("node_port_local_ports_lacking", help, lacking);
        }
        seine.register_collector(Box::new(self));
        let mut page = String::new();
        prometheus_text::encode(&mut page, &registry)?;
        Ok(page)
    }

    /// Under Antrea's names, for the dashboards that its users have.
    fn register_antreas(&self, registry: &mut Registry) {
        let (policy, counters) = (&self.policy, &self.counters);
        let connections = counters.tables.get(&Table::Connections);
        #[rustfmt::skip]
        let all = [
            ("local_pod_count", "Pods that have a link on this Node", Some(policy.pods)),
            ("networkpolicy_count", "Policies that apply to this Node's Pods", Some(policy.policies)),
            ("ingress_networkpolicy_rule_count", "Ingress rules that apply to this Node's Pods", Some(policy.ingress_rules)),
            ("egress_networkpolicy_rule_count", "Egress rules that apply to this Node's Pods", Some(policy.egress_rules)),
            ("conntrack_antrea_connection_count", "Connections that the datapath tracks", connections.map(|it| it.entries as usize)),
            ("conntrack_max_connection_count", "Connections that the datapath can track", connections.map(|it| it.capacity as usize)),
            ("ovs_total_flow_count", "Flows in Open vSwitch, without those that it has learned", counters.flows),
        ];
        for (name, help, count) in all {
            if let Some(count) = count {
                registry.register(name, help, Untyped(count as u64));
            }
        }
    }
}

#[derive(Debug)]
struct ProxyMetrics([Proxied; 2]);

impl Collector for ProxyMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let series = |figure: fn(Proxied) -> u64| {
            let both = ["v4", "v6"].into_iter().zip(self.0);
            both.map(move |(name, it)| (name, ConstGauge::new(figure(it) as i64)))
        };
        let (name, help) = (
            "total_services_installed",
            "Ports of ClusterIPs that the proxy serves.",
        );
        family(
            &mut encoder,
            name,
            help,
            "ip_family",
            series(|it| it.services),
        )?;
        let (name, help) = ("total_endpoints_installed", "Endpoints of those ports.");
        family(
            &mut encoder,
            name,
            help,
            "ip_family",
            series(|it| it.endpoints),
        )
    }
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let out = &mut encoder;
        let drops = self
            .counters
            .drops
            .iter()
            .map(|(reason, count)| (reason.name(), ConstCounter::new(*count)));
        family(
            out,
            "drops",
            "Packets that the datapath did not forward.",
            "reason",
            drops,
        )?;

        if let Some(egress) = &self.egress {
            let members = egress.members.into_iter();
            let members = members.map(|(state, count)| (state, ConstGauge::new(count as i64)));
            let help = "Nodes as this one sees them, itself included.";
            family(out, "gossip_members", help, "state", members)?;
            let refused = egress.refused().into_iter();
            let refused = refused.map(|(reason, count)| (reason, ConstCounter::new(count)));
            let help = "Datagrams that changed nothing.";
            family(out, "gossip_refused", help, "reason", refused)?;
        }

        if let Some(ports) = self.health_ports {
            let ports = [("open", ports.open), ("blocked", ports.blocked)].into_iter();
            let ports = ports.map(|(state, count)| (state, ConstGauge::new(count as i64)));
            let help = "Ports for load balancers' health checks.";
            family(out, "health_ports", help, "state", ports)?;
        }

        let tables = |figure: fn(&TableUse) -> u32| {
            let tables = self.counters.tables.iter();
            tables
                .map(move |(table, used)| (table.name(), ConstGauge::new(i64::from(figure(used)))))
        };
        family(
            out,
            "table_entries",
            "Entries in a table of the datapath.",
            "table",
            tables(|used| used.entries),
        )?;
        family(
            out,
            "table_capacity",
            "Entries that the table can hold.",
            "table",
            tables(|used| used.capacity),
        )?;

        let lag = Kind::ALL.into_iter().zip(self.lag);
        let lag = lag.map(|(kind, lag)| (kind.name(), ConstGauge::new(lag.as_secs_f64())));
        let help = "Time for which the kernel has lacked some rows, without a break.";
        family(out, "sync_lag_seconds", help, "kind", lag)?;

        let rows = |figure: fn(Progress) -> usize| {
            let kinds = Kind::ALL.into_iter().zip(self.progress);
            kinds.map(move |(kind, progress)| {
                (kind.name(), ConstGauge::new(figure(progress) as i64))
            })
        };
        family(
            out,
            "rows",
            "Rows of the Node's desired state.",
            "kind",
            rows(|kind| kind.wanted),
        )?;
        family(
            out,
            "rows_dirty",
            "Rows that are not in the kernel yet.",
            "kind",
            rows(|kind| kind.dirty),
        )?;
        family(
            out,
            "rows_failed",
            "Rows whose last write failed.",
            "kind",
            rows(|kind| kind.failed),
        )
    }
}

fn family<M: EncodeMetric>(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    label: &str,
    series: impl Iterator<Item = (&'static str, M)>,
) -> fmt::Result {
    let mut series = series.peekable();
    let Some((_, first)) = series.peek() else {
        return Ok(());
    };
    let mut family = encoder.encode_descriptor(name, help, None, first.metric_type())?;
    series.try_for_each(|(value, metric)| metric.encode(family.encode_family(&[(label, value)])?))
}
