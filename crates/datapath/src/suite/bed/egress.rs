//! Egress IPs, the Nodes that hold them, and the Pods that leave by them.

use std::net::IpAddr;

use seine_model::policy::Subject;
use seine_model::wiring::DEFAULT_GATEWAY;
use seine_model::{DualStack, EgressIp, EgressMode, Exit, NodeNetwork, Tenure, Update};

use super::{Bed, Node, Plan, Pod};

impl Plan {
    pub fn with_egress(nodes: u8) -> Self {
        Self {
            nodes,
            egress: Some(EgressMode::default()),
            ..Self::default()
        }
    }
}

/// Each address has a mark of its own, from `first_mark` on.
pub fn held(addresses: DualStack<IpAddr>, first_mark: u32, tenure: &Tenure) -> Vec<Update> {
    let row = |(address, mark): (IpAddr, u32)| {
        let (mark, tenure) = (mark.try_into().unwrap(), tenure.clone());
        Update::EgressIp(address, Some(EgressIp::Held { mark, tenure }))
    };
    addresses.iter().zip(first_mark..).map(row).collect()
}

pub fn from_pool() -> Tenure {
    Tenure::Pool {
        interface: "eth0".parse().unwrap(),
        until: None,
    }
}

impl Node {
    #[track_caller]
    pub fn set_egress_ips(&self, addresses: DualStack<IpAddr>, row: Option<EgressIp>) {
        self.apply(addresses.iter().map(|ip| Update::EgressIp(ip, row.clone())));
    }

    /// Leaves the Pod's policies as they are.
    #[track_caller]
    pub fn set_exits(&self, pod: &Pod, exits: impl IntoIterator<Item = Exit>) {
        let mut subject = self.wanted().policy.subjects.remove(&pod.link);
        let Some(Subject::Selected(selection)) = &mut subject else {
            panic!("{} is isolated", pod.link);
        };
        selection.exits = exits.into_iter().collect();
        self.apply([Update::Subject(pod.link, subject)]);
    }

    #[track_caller]
    pub fn send_by(&self, pod: &Pod, addresses: DualStack<IpAddr>) {
        self.set_exits(pod, addresses.iter().map(Exit::Address));
    }

    #[track_caller]
    pub fn pod_leaving_by(&self, addresses: DualStack<IpAddr>) -> Pod {
        let pod = self.pod();
        self.send_by(&pod, addresses);
        pod
    }

    #[track_caller]
    pub fn edit_network(&self, edit: impl FnOnce(&mut NodeNetwork)) {
        let mut network = self.wanted().node.unwrap();
        edit(&mut network);
        self.apply([Update::Node(network.into())]);
    }

    /// Has the Node drop what the switch gives it with any other marks than [`held`] gives, before
    /// it reassembles fragments.
    pub fn insist_on_marks(&self, first_mark: u32) {
        let second_mark = first_mark + 1;
        let rule = format!("add rule inet marks check iifname {DEFAULT_GATEWAY} meta nfproto");
        self.nft(&format!(
            "add table inet marks
             flush table inet marks
             add chain inet marks check {{ type filter hook prerouting priority -500; }}
             {rule} ipv4 meta mark != {first_mark} drop
             {rule} ipv6 meta mark != {second_mark} drop"
        ));
    }
}

impl Bed {
    /// Gives pool addresses to `holder` alone. Announcing them is the agent's job, so here every
    /// host forgets its neighbours instead.
    #[track_caller]
    pub fn assign(&self, addresses: DualStack<IpAddr>, holder: &Node, first_mark: u32) {
        for other in self.nodes.iter().filter(|it| it.network != holder.network) {
            other.set_egress_ips(addresses, Some(EgressIp::Elsewhere));
        }
        holder.apply(held(addresses, first_mark, &from_pool()));
        let nodes = self.nodes.iter().map(|node| &**node);
        for host in nodes.chain([&self.outside]) {
            host.ip("neighbour flush dev eth0");
        }
    }
}
