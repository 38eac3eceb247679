//! ClientIP affinity, as one learned flow for each client of a Service's port.

use seine_model::{Affinity, Frontend, Kind};

use super::layout::{AFFINITIES, RECALLED, STICKY};
use super::row::dialled;
use crate::openflow::{Action, Cookie, Field, Flow, Learn, Match, Spec};
use crate::pipeline::{reg, table};

/// For each port of a Service. Further clients are balanced as if there were no affinity.
/// `ovs-vswitchd` counts them all whenever it learns one.
const MOST_CLIENTS: u32 = 16_384;

/// All frontends of a Service's port have these same flows, so a client keeps its endpoint across
/// them. What they have learned goes with the last.
pub fn flows(cluster_ip: Frontend, affinity: Affinity) -> [Flow; 2] {
    let family = cluster_ip.family();
    let same = |bits| Spec::Match {
        from: bits,
        to: bits,
    };
    let load = |bits| Spec::Load {
        from: bits,
        to: bits,
    };
    let key = [
        Spec::MatchValue(Field::EthType.all(), Match::ethertype(family).into()),
        same(Field::Source(family).all()),
        same(reg::ADDRESS.address(family)),
        same(reg::DIALLED_PORT),
        same(reg::PROTOCOL),
    ];
    let endpoint = [
        load(reg::SERVER.address(family)),
        load(reg::SERVER_PORT),
        Spec::LoadValue(RECALLED, 1),
    ];
    // A flow cannot delete another. This one takes its place, does nothing, and soon expires.
    let forget = Learn {
        table: AFFINITIES,
        priority: 100,
        cookie: Cookie::of(Kind::Service, &cluster_ip.to_string()).0,
        idle_timeout: 0,
        hard_timeout: 1,
        limit: None,
        delete_learned: true,
        specs: key.into(),
    };
    // OpenFlow has no longer timeout. Learning a flow again starts it afresh.
    let seconds = u16::try_from(affinity.seconds()).unwrap_or(u16::MAX);
    let remember = Learn {
        hard_timeout: seconds,
        limit: Some(MOST_CLIENTS),
        specs: key.into_iter().chain(endpoint).collect(),
        ..forget.clone()
    };
    let when = |bit| dialled(cluster_ip).is(bit, true);
    [
        // The frontends' rows may differ in their timeouts for a while, hence this priority.
        table::REMEMBER.flow(seconds, when(STICKY), [Action::Learn(remember.into())]),
        table::DISOWN.flow(100, when(RECALLED), [Action::Learn(forget.into())]),
    ]
}
