//! The agent's Prometheus metrics. They are counts alone, and name nothing in the cluster.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use seine_datapath::{Counters, TableUse};
use seine_model::{Kind, Progress};

use crate::egress;
use crate::policy::Figures;
use crate::reconcile::AllProgress;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Debug)]
pub struct Snapshot {
    pub datapath_is_up: bool,
    pub counters: Arc<Counters>,
    pub progress: AllProgress,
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
        let Figures {
            policies,
            ingress_rules,
            egress_rules,
            ..
        } = self.policy;
        // Under Antrea's names, for the dashboards that its users have.
        let antrea = registry.sub_registry_with_prefix("antrea_agent");
        for (name, help, count) in [
            (
                "networkpolicy_count",
                "Policies that apply to this Node's Pods",
                policies,
            ),
            (
                "ingress_networkpolicy_rule_count",
                "Ingress rules that apply to this Node's Pods",
                ingress_rules,
            ),
            (
                "egress_networkpolicy_rule_count",
                "Egress rules that apply to this Node's Pods",
                egress_rules,
            ),
        ] {
            antrea.register(name, help, ConstGauge::new(count as i64));
        }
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
        if let Some(egress) = self.egress {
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
        text::encode(&mut page, &registry)?;
        Ok(page)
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
