//! The test bed: dual-stack Nodes and the host `outside` on one bridge, with no way to anything else.

pub mod egress;
mod namespace;
mod node;
pub mod packet;
pub mod policy;
mod stack;
pub mod steering;
mod wait;
pub mod wire;

use std::env;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use seine_model::wiring::DEFAULT_GATEWAY;
use seine_model::{
    DesiredState, DualStack, EgressMode, Family, Frontend, Kind, Masquerade, NodeNetwork, Peer,
    Protocol, Service, Transport, Tunnel, TunnelKind, Update,
};

pub use self::namespace::Namespace;
pub use self::node::{Node, Pod, next_events, rows};
pub use self::stack::{Server, Stack, Stream, accept_at_any, echo_at_any, read_datagram};
pub use self::wait::{eventually, in_parallel, patience, repeat_during, slowdown, stretched};
use super::Backend;
use crate::ConnectionLimits;
use crate::suite::Difference;

const OUTSIDE: u8 = 100;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub nodes: u8,
    /// The family that carries the tunnel, or `None` for no tunnel.
    pub tunnel: Option<Family>,
    pub tunnel_kind: TunnelKind,
    pub tunnel_checksum: bool,
    pub underlay_mtu: u32,
    pub masquerade: bool,
    pub tx_checksum_offload: bool,
    /// With this, each family is tunnelled over itself, as on dual-stack Nodes.
    pub egress: Option<EgressMode>,
    pub limits: ConnectionLimits,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            nodes: 2,
            tunnel: Some(Family::V4),
            tunnel_kind: match env::var("SEINE_TEST_TUNNEL").as_deref() {
                Ok("vxlan") | Err(_) => TunnelKind::Vxlan,
                Ok("geneve") => TunnelKind::Geneve,
                Ok(other) => panic!("SEINE_TEST_TUNNEL is {other:?}, and not vxlan or geneve"),
            },
            tunnel_checksum: false,
            underlay_mtu: 1500,
            masquerade: true,
            tx_checksum_offload: true,
            egress: None,
            limits: limits(16384),
        }
    }
}

impl Plan {
    pub fn one_node() -> Self {
        Self {
            nodes: 1,
            ..Self::default()
        }
    }
}

/// With timeouts that no test meets.
pub fn limits(capacity: u32) -> ConnectionLimits {
    ConnectionLimits {
        capacity,
        tcp_idle: Duration::from_secs(3600),
        udp_idle: Duration::from_secs(3600),
    }
}

pub struct Bed {
    pub nodes: Vec<Node>,
    /// The Nodes' default gateway. It does not forward, and has no route to Pods.
    pub outside: Stack,
    plan: Plan,
    cluster_ips_made: AtomicU16,
    bridge: Namespace,
}

impl Bed {
    pub fn new(backend: Backend) -> Self {
        Self::with(backend, Plan::default())
    }

    pub fn with(backend: Backend, mut plan: Plan) -> Self {
        if backend.has(Difference::NoEviction) && plan.limits == Plan::default().limits {
            plan.limits = limits(1 << 20);
        }
        let backends = [backend, backend.second()];
        let bridge = Namespace::new();
        bridge.ip("link add bridge0 up type bridge mcast_snooping 0");
        let outside = plug(&bridge, Namespace::new(), OUTSIDE, plan);
        let node = |(number, &backend)| {
            let stack = plug(&bridge, Namespace::with_own_mounts(), 10 + number, plan);
            let [v4, v6] = Family::ALL.map(|family| outside.address(family));
            stack.ip(&format!(
                "route add default via {v4}\nroute add ::/0 via {v6}"
            ));
            let network = network(number, stack.addresses, plan);
            Node::new(stack, network, backend)
        };
        let bed = Self {
            nodes: in_parallel((1..=plan.nodes).zip(backends.iter().cycle()), node),
            outside,
            plan,
            cluster_ips_made: AtomicU16::default(),
            bridge,
        };
        in_parallel(&bed.nodes, |node| {
            let mut state = DesiredState {
                node: Some(node.network.clone()),
                ..DesiredState::default()
            };
            for other in bed.nodes.iter().filter(|n| n.network != node.network) {
                for update in bed.peer_rows(other, Some(other.addresses)) {
                    state.update(update);
                }
            }
            node.open(node.backend, plan.limits, &state).unwrap();
            node.sync(&Kind::ALL);
        });
        bed
    }

    /// What the other Nodes are told when `node` has these addresses, or has left.
    pub fn peer_rows(&self, node: &Node, addresses: Option<DualStack<IpAddr>>) -> Vec<Update> {
        let cidrs = node.network.pod_cidrs.iter();
        let rows = cidrs.map(|cidr| {
            let outer = self.plan.tunnel.filter(|_| self.plan.egress.is_none());
            let family = outer.unwrap_or(cidr.family());
            let address = addresses.and_then(|addresses| addresses.get(family));
            Update::Peer(cidr, address.map(|address| Peer { address }))
        });
        rows.collect()
    }

    /// Makes the Nodes receive packets as a wire carries them: cut to size, with their checksums.
    pub fn segment_on_the_bridge(&self) {
        for number in 1..=self.plan.nodes {
            self.bridge.sum_in_software(&format!("port{}", 10 + number));
        }
    }

    /// A client on the first Node, and a Pod for it to talk to on each Node.
    pub fn pods(&self) -> (Pod, Vec<Pod>) {
        let client = self.nodes[0].pod();
        (client, self.nodes.iter().map(Node::pod).collect())
    }

    /// One that no Service has yet.
    pub fn cluster_ip(&self, family: Family) -> SocketAddr {
        let number = self.cluster_ips_made.fetch_add(1, Ordering::Relaxed) + 1;
        let [high, low] = number.to_be_bytes();
        match family {
            Family::V4 => (Ipv4Addr::new(10, 96, high, low), 80).into(),
            Family::V6 => (Ipv6Addr::new(0xfd5e, 0x96, 0, 0, 0, 0, 0, number), 80).into(),
        }
    }

    /// Makes a Service, and returns its ClusterIP.
    pub fn expose(&self, endpoints: &[SocketAddr]) -> SocketAddr {
        let address = self.cluster_ip(Family::of(endpoints[0].ip()));
        self.set_service(address, Some(service(endpoints)));
        address
    }

    /// For every protocol, on every Node.
    pub fn set_service(&self, address: SocketAddr, service: Option<Service>) {
        in_parallel(&self.nodes, |node| {
            node.apply(
                Protocol::ALL.map(|protocol| {
                    Update::Service(Frontend { address, protocol }, service.clone())
                }),
            );
        });
    }

    /// The two ways to dial an endpoint: as it is, and through a new Service.
    pub fn ways_to(&self, endpoint: SocketAddr) -> [SocketAddr; 2] {
        [endpoint, self.expose(&[endpoint])]
    }

    #[track_caller]
    pub fn assert_no_drops(&self) {
        for node in &self.nodes {
            node.assert_drops(&[]);
        }
    }
}

pub fn service(endpoints: &[SocketAddr]) -> Service {
    Service {
        endpoints: endpoints.iter().copied().collect(),
        ..Service::default()
    }
}

pub fn addresses_of(servers: &[Server]) -> Vec<SocketAddr> {
    servers.iter().map(|server| server.address).collect()
}

/// Both families. A failed test's output ends with the one that it was at.
pub fn families() -> impl Iterator<Item = Family> {
    Family::ALL
        .into_iter()
        .inspect(|family| println!("{family}"))
}

/// Each Pod in each family, likewise.
pub fn cases(pods: &[Pod]) -> impl Iterator<Item = (Family, &Pod)> {
    let all = Family::ALL
        .into_iter()
        .flat_map(move |family| pods.iter().map(move |pod| (family, pod)));
    all.inspect(|(family, pod)| println!("with {}", pod.address(*family)))
}

/// The addresses of the host with this number on the bridge.
pub fn underlay(host: u8) -> DualStack<IpAddr> {
    let both = [format!("198.18.0.{host}"), format!("fd5e:18::{host}")];
    both.iter()
        .map(|text| text.parse::<IpAddr>().unwrap())
        .collect()
}

/// Commands for `ip` that add or delete these addresses.
pub fn address_commands(verb: &str, link: &str, addresses: DualStack<IpAddr>) -> String {
    let command = |address| match address {
        IpAddr::V4(_) => format!("address {verb} {address}/24 dev {link}\n"),
        IpAddr::V6(_) => format!("address {verb} {address}/64 dev {link} nodad\n"),
    };
    addresses.iter().map(command).collect()
}

fn plug(bridge: &Namespace, namespace: Namespace, host: u8, plan: Plan) -> Stack {
    let port = format!("port{host}");
    let stack = cable(bridge, &port, namespace, underlay(host), plan.underlay_mtu);
    bridge.ip(&format!("link set {port} master bridge0"));
    stack
}

/// A new host, whose `eth0` leads to a new link of `router`.
pub fn host_behind(
    router: &Namespace,
    link: &str,
    addresses: DualStack<IpAddr>,
    mtu: u32,
) -> Stack {
    cable(router, link, Namespace::new(), addresses, mtu)
}

fn cable(
    near: &Namespace,
    link: &str,
    far: Namespace,
    addresses: DualStack<IpAddr>,
    mtu: u32,
) -> Stack {
    for end in [near, &far] {
        end.sysctl("ipv6/conf/default/accept_dad", "0");
    }
    // The kernel takes up to a second to notice the carrier of a veth whose ends have one index.
    near.ip(&format!(
        "link add {link} up mtu {mtu} type veth peer name eth0 index 99 mtu {mtu} netns {}",
        far.path()
    ));
    far.ip(&(address_commands("add", "eth0", addresses) + "link set eth0 up"));
    for (end, name) in [(near, link), (&far, "eth0")] {
        eventually("a link has its carrier", || {
            end.run(|| {
                getifaddrs().unwrap().any(|found| {
                    found.interface_name == name
                        && found.flags.contains(InterfaceFlags::IFF_RUNNING)
                })
            })
        });
    }
    Stack::new(far, addresses)
}

fn network(number: u8, addresses: DualStack<IpAddr>, plan: Plan) -> NodeNetwork {
    let kind = plan.tunnel_kind;
    let cidrs = [
        format!("10.244.{number}.0/24"),
        format!("fd5e:244:{number}::/64"),
    ];
    let widest = plan.egress.map(|_| Family::V6).or(plan.tunnel);
    let overhead = widest.map_or(0, |outer| kind.overhead(outer));
    NodeNetwork {
        pod_cidrs: cidrs
            .iter()
            .map(|text| text.parse::<seine_model::PodCidr>().unwrap())
            .collect(),
        gateway: DEFAULT_GATEWAY.parse().unwrap(),
        transport: Transport {
            interface: "eth0".parse().unwrap(),
            addresses,
            mtu: plan.underlay_mtu.try_into().unwrap(),
        },
        mtu: (plan.underlay_mtu - overhead).try_into().unwrap(),
        tunnel: plan.tunnel.map(|_| Tunnel {
            kind,
            port: kind.default_port(),
            checksum: plan.tunnel_checksum,
        }),
        masquerade: plan.masquerade.then(Masquerade::default),
        tx_checksum_offload: plan.tx_checksum_offload,
        proxy_all: false,
        local_port_range: None,
        kube_proxy_cidrs: Vec::new(),
        egress: plan.egress,
    }
}
