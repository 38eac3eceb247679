//! Reads counts from the flows that exist to be counted.

use std::collections::{BTreeMap, HashMap};

use seine_datapath::{Counters, RuleCounts, Table, TableUse};
use seine_model::Kind;

use crate::Ovs;
use crate::daemon::Error;
use crate::install::Listed;
use crate::openflow::{Cookie, Flow};
use crate::pipeline::{REASONS, table};
use crate::render::forwarding::drop_priority;
use crate::render::trap::LOG_METER;
use crate::render::{policy, services};
use crate::switch::Selection;

const ETHERNET_HEADER: u64 = 14;

impl Ovs {
    pub(crate) fn read_counters(&self) -> Result<Counters, Error> {
        let switch = self.switch()?;
        switch.settle()?;
        let read = |table| switch.flows(Selection::Table(table));

        let dropped = read(table::DROP)?;
        let drops = REASONS.into_iter().map(|reason| {
            let flows = dropped
                .iter()
                .filter(|it| it.priority == drop_priority(reason));
            (reason, flows.map(|flow| flow.packets).sum())
        });

        let counting = [read(table::OPENED)?, read(table::CARRIED)?].concat();
        let counting: HashMap<Cookie, &Listed> =
            counting.iter().map(|it| (it.cookie, it)).collect();
        let numbers = self.renderers.numbers.all().into_iter();
        let rules = numbers.filter_map(|(rule, number)| {
            let find = |flow: Flow| counting.get(&Cookie::of(Kind::Policy, &flow.to_string()));
            let [opened, carried] = policy::counters(number).map(find);
            let (opened, carried) = (opened?, carried?);
            let counts = RuleCounts {
                connections: opened.packets,
                packets: carried.packets,
                bytes: (carried.bytes).saturating_sub(ETHERNET_HEADER * carried.packets),
            };
            Some((rule, counts))
        });

        let table = |entries: usize, capacity| TableUse {
            entries: entries.try_into().unwrap_or(u32::MAX),
            capacity,
        };
        let (frontends, endpoints) = self.renderers.services.table_use();
        let policy_flows = self.renderers.policy.flows_taken();
        let over_rate = switch.meters()?.get(&LOG_METER).copied().unwrap_or(0);
        Ok(Counters {
            drops: drops.collect(),
            rules: rules.collect(),
            tables: BTreeMap::from([
                (Table::Connections, self.connection_use),
                (Table::Services, table(frontends, services::MOST_FRONTENDS)),
                // Flows and groups are in `ovs-vswitchd`'s memory, which sets no limit.
                (Table::Endpoints, table(endpoints, u32::MAX)),
                (
                    Table::Policy,
                    table(policy_flows, self.options.max_policy_flows),
                ),
            ]),
            events_lost: over_rate + self.errands.lost(),
            flows: Some(self.installed.flow_count()),
        })
    }
}
