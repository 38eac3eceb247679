//! The Node's, the peers', the Egress and the Pods' rows.

mod commit;
mod delivery;
mod egress;
mod entry;
mod fragments;
mod judging;
mod known;
mod layout;
mod peer;
mod pod;
mod sctp;
mod served;
mod tracking;

use seine_model::{Family, Kind, NodeNetwork, RowKey};

pub use self::entry::{LINK_LOCAL_V6, arrives_by, drop_priority, from};
pub use self::layout::{EXITS, HOLDER, NO_HOLDER, TO_GATEWAY};
use crate::DatapathType;
use crate::openflow::{Flow, Table, on};
use crate::pipeline::{reg, table};
use crate::render::{Owner, Part, Rendered, Renderer, Site, neighbours, policy, services, trap};

pub struct Forwarding(pub Kind);

impl Renderer for Forwarding {
    fn render(&mut self, site: Site<'_>, rows: &[RowKey]) -> Rendered {
        let part = |row: &RowKey| {
            let mut part = of_row(site, *row).map(Part::from_iter);
            if let (Some(part), RowKey::Node, DatapathType::Netdev) =
                (&mut part, row, site.datapath)
            {
                part.groups.push(fragments::hasher());
            }
            (Owner::Row(*row), part)
        };
        Rendered {
            parts: rows.iter().map(part).collect(),
            failures: Vec::new(),
        }
    }

    fn render_all(&mut self, site: Site<'_>) -> Rendered {
        self.render(site, &site.state.rows(self.0))
    }
}

fn of_row(site: Site<'_>, row: RowKey) -> Option<Vec<Flow>> {
    let Site {
        state, datapath, ..
    } = site;
    Some(match row {
        RowKey::Node => of_node(datapath, state.node.as_ref()?),
        RowKey::Peer(cidr) => peer::flows(datapath, cidr, state.peers.get(&cidr)?.address),
        RowKey::EgressIp(it) => egress::of_address(datapath, it, state.egress_ips.get(&it)?),
        RowKey::Exemption(net) => vec![egress::of_exemption(*state.exemptions.get(&net)?)],
        RowKey::Pod(link) => {
            let (pod, port) = (state.pods.get(&link)?, *site.ports.get(&link)?);
            let addresses = pod.addresses.iter();
            let own = addresses.flat_map(|address| pod::flows(link, port, address));
            own.chain(neighbours::of_pod(link, pod, port)).collect()
        }
        _ => return None,
    })
}

/// With every flow that depends on no row. Until they are in, the switch drops all.
fn of_node(datapath: DatapathType, node: &NodeNetwork) -> Vec<Flow> {
    let families = Family::ALL
        .into_iter()
        .filter(|_| datapath == DatapathType::Netdev);
    [
        entry::flows(datapath, node),
        tracking::flows(datapath, node),
        known::flows(node),
        served::flows(),
        judging::flows(datapath, node),
        delivery::flows(datapath, node),
        egress::of_node(datapath, node),
        commit::flows(datapath, node),
        families
            .flat_map(|it| [sctp::flows(it, node), fragments::flows(it)].concat())
            .collect(),
        neighbours::of_node(node),
        services::fixed(),
        policy::fixed(),
        trap::fixed(),
    ]
    .concat()
}

/// Has a table drop what a subroutine has blamed.
fn gate(at: Table) -> [Flow; reg::REASON.width as usize] {
    std::array::from_fn(|bit| {
        at.flow(
            1000,
            on(reg::REASON.bits(bit as u8, 1)),
            [table::DROP.call()],
        )
    })
}
