//! Steering and port mappings, with real packets. A namespace behind the gateway holds the aliases
//! and the turnaround address in the place of a datapath, and is a Pod too.

mod connections;
mod guards;
mod mappings;
mod records;
mod sizes;
mod source_ports;
mod steering;

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};

use seine_model::policy::PortRange;
use seine_model::wiring::{TURNAROUND_V4, TURNAROUND_V6};
use seine_model::{
    Alias, External, Family, Frontend, HostPort, Outside, PodPort, Protocol, RowKey, Service,
};

use crate::fixture::{
    FAMILIES, NODE, Netns, Node, OUTSIDE, PATIENCE, POD, eventually, exchange_at, ip, link,
};

const CLUSTER_IP: [&str; 2] = ["10.96.0.10", "fd5e:96::10"];
const GATEWAY: [&str; 2] = ["10.244.1.1", "fd5e:244:1::1"];
const ANY: [&str; 2] = ["0.0.0.0", "::"];
const LOOPBACK: &str = "127.0.0.1";
const TURNAROUND: [IpAddr; 2] = [IpAddr::V4(TURNAROUND_V4), IpAddr::V6(TURNAROUND_V6)];

fn at(address: &str, port: u16) -> SocketAddr {
    SocketAddr::new(ip(address), port)
}

fn udp(address: &str, port: u16) -> Frontend {
    let (address, protocol) = (at(address, port), Protocol::Udp);
    Frontend { address, protocol }
}

fn tcp(address: &str, port: u16) -> Frontend {
    let (address, protocol) = (at(address, port), Protocol::Tcp);
    Frontend { address, protocol }
}

/// One of those at the first address of the range.
fn alias(number: u16) -> Alias {
    Alias::at(at("169.254.94.16", 40_000 + number)).unwrap()
}

fn alias_address(number: u16, family: usize) -> SocketAddr {
    alias(number).address(Family::ALL[family])
}

/// With proxyAll and NodePortLocal on. It serves NodePorts at [`NODE`].
struct Bed {
    node: Node,
    pod: Netns,
}

impl Bed {
    fn new() -> Self {
        let mut node = Node::new();
        node.row().proxy_all = true;
        node.row().local_port_range = Some(PortRange::new(61_000, 62_000).unwrap());
        node.state.node_port_addresses.extend(NODE.map(ip));
        node.converge();
        let pod = node.wired_pod();
        for family in FAMILIES {
            for address in [alias_address(0, family).ip(), TURNAROUND[family]] {
                add_address(&pod, address);
            }
            node.sh(&format!("ip route add default via {}", OUTSIDE[family]));
            let route = format!("ip route add default via {}", NODE[family]);
            node.outside.sh(&route);
        }
        Self { node, pod }
    }

    fn want_service(&mut self, frontend: Frontend, number: u16) -> RowKey {
        let service = Service {
            alias: Some(alias(number)),
            ..Service::default()
        };
        self.node.state.services.insert(frontend, service);
        RowKey::Service(frontend)
    }

    /// Returns the socket that stands for the datapath.
    fn serve(&mut self, frontend: Frontend, number: u16) -> UdpSocket {
        let row = self.want_service(frontend, number);
        self.node.apply(&[row]);
        bind(&self.pod, alias(number).address(frontend.family()))
    }

    fn serve_on_host(&mut self, frontend: Frontend, endpoint: SocketAddr, from: Option<&[&str]>) {
        let service = self.node.state.services.get_mut(&frontend).unwrap();
        service.external = Some(Box::new(External {
            cluster_ip: frontend.address,
            outside: Outside::Host(endpoint),
            sources: from.map(|ranges| ranges.iter().map(|r| r.parse().unwrap()).collect()),
        }));
        self.node.apply(&[RowKey::Service(frontend)]);
    }

    fn withdraw(&mut self, frontend: Frontend) {
        self.node.state.services.remove(&frontend);
        self.node.apply(&[RowKey::Service(frontend)]);
    }

    fn serve_node_ports_at(&mut self, address: &str, wanted: bool) {
        let addresses = &mut self.node.state.node_port_addresses;
        match wanted {
            true => addresses.insert(ip(address)),
            false => addresses.remove(&ip(address)),
        };
        self.node.apply(&[RowKey::NodePortAddress(ip(address))]);
    }

    fn set_host_ports(&mut self, ports: &[(Frontend, u16)]) {
        let ports = ports.iter();
        let ports = ports.map(|&(frontend, port)| HostPort { frontend, port });
        self.node.state.pods.get_mut(&link(1)).unwrap().host_ports = ports.collect();
        self.node.apply(&[RowKey::Pod(link(1))]);
    }

    fn set_local_port(&mut self, frontend: Frontend, port: Option<u16>) {
        let rows = &mut self.node.state.local_ports;
        match port {
            Some(port) => rows.insert(frontend, PodPort { pod: link(1), port }),
            None => rows.remove(&frontend),
        };
        self.node.apply(&[RowKey::LocalPort(frontend)]);
    }

    fn outsider(&self, family: usize) -> UdpSocket {
        self.node.outside.udp(OUTSIDE[family], 0)
    }

    fn own(&self, family: usize) -> UdpSocket {
        self.node.netns.udp(NODE[family], 0)
    }

    fn pods(&self, family: usize) -> UdpSocket {
        self.pod.udp(POD[family], 0)
    }

    /// Checks that the Node's own stack gets what is sent to one of its addresses.
    #[track_caller]
    fn assert_untranslated(&self, client: &UdpSocket, dialled: SocketAddr) {
        exchange_at(client, dialled, &bind(&self.node.netns, dialled));
    }
}

fn add_address(netns: &Netns, address: IpAddr) {
    add_address_to(netns, "eth0", address);
}

/// Deprecated, so that it is no socket's source unasked.
fn add_address_to(netns: &Netns, link: &str, address: IpAddr) {
    netns.add_address(address, link, "preferred_lft 0");
}

fn bind(netns: &Netns, address: SocketAddr) -> UdpSocket {
    netns.udp(&address.ip().to_string(), address.port())
}

fn listen(netns: &Netns, address: SocketAddr) -> TcpListener {
    netns.once_free(|| TcpListener::bind(address))
}

/// Returns the client's end and the server's.
#[track_caller]
fn connect(from: &Netns, dialled: SocketAddr, server: &TcpListener) -> [TcpStream; 2] {
    let client = from.run(|| TcpStream::connect_timeout(&dialled, PATIENCE));
    let ends = [client.unwrap(), server.accept().unwrap().0];
    for end in &ends {
        end.set_read_timeout(Some(PATIENCE)).unwrap();
    }
    ends
}

/// Puts a rule where kube-proxy has its own.
fn translate_as_kube_proxy(node: &Node, frontend: Frontend, to: SocketAddr) {
    let ip = if to.is_ipv4() { "ip" } else { "ip6" };
    let (address, port) = (frontend.address.ip(), frontend.address.port());
    let protocol = frontend.protocol.number();
    for hook in ["prerouting", "output"] {
        node.sh(&format!(
            "nft 'add table inet proxy
                  add chain inet proxy {hook} {{ type nat hook {hook} priority -100; }}
                  add rule inet proxy {hook} {ip} daddr {address} meta l4proto {protocol} \
                    th dport {port} dnat {ip} to {to}'"
        ));
    }
}
