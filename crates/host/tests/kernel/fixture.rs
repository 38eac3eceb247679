//! A Node in a namespace of its own, with a neighbour called `outside`.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{self, Command, Output};
use std::thread;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns, unshare};
use seine_host::{Host, Observer};
use seine_model::wiring::Needs;
use seine_model::wiring::{GATEWAY_MAC, GATEWAY_PORT};
use seine_model::{
    DesiredState, DualStack, Kind, Masquerade, NodeNetwork, Peer, Pod, PodCidr, PodLink, RowKey,
    Sandbox, Transport, Tunnel, TunnelKind, Writer,
};

pub const PATIENCE: Duration = Duration::from_secs(20);
/// Indices into the pairs of addresses.
pub const FAMILIES: [usize; 2] = [0, 1];
pub const NODE: [&str; 2] = ["198.18.0.11", "fd5e:18::11"];
pub const OUTSIDE: [&str; 2] = ["198.18.0.100", "fd5e:18::100"];
pub const POD: [&str; 2] = ["10.244.1.2", "fd5e:244:1::2"];
pub const LINK: &str = "seine0000000001";

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn ips(texts: &[&str]) -> DualStack<IpAddr> {
    texts.iter().map(|text| ip(text)).collect()
}

pub fn cidr(text: &str) -> PodCidr {
    text.parse().unwrap()
}

pub fn link(id: u8) -> PodLink {
    PodLink::new([0, 0, 0, 0, id])
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "never happened: {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

pub struct Netns(File);

impl Netns {
    pub fn new() -> Self {
        let make = || {
            unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        Self(thread::spawn(make).join().unwrap())
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd()).into()
    }

    pub fn sandbox(&self) -> Sandbox {
        Sandbox {
            netns: self.path(),
            interface: "eth0".parse().unwrap(),
        }
    }

    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    fn output(&self, script: &str) -> Output {
        self.run(|| Command::new("sh").args(["-ec", script]).output().unwrap())
    }

    pub fn succeeds(&self, script: &str) -> bool {
        self.output(script).status.success()
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self.output(script);
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{script}: {complaint}");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// Waits until it is usable: even with `nodad`, the kernel routes an IPv6 address in the background.
    #[track_caller]
    pub fn add_address(&self, address: impl Display, link: &str, options: &str) {
        let nodad = if address.to_string().contains(':') {
            "nodad"
        } else {
            ""
        };
        self.sh(&format!(
            "ip addr add {address} dev {link} {nodad} {options}"
        ));
        eventually("the address is usable", || {
            self.succeeds(&format!("ip route get {address} | grep -q ^local"))
        });
    }

    pub fn index(&self, link: &str) -> String {
        self.sh(&format!("ip -o link show {link} | cut -d: -f1"))
    }

    pub fn sysctl(&self, name: &str) -> String {
        self.sh(&format!("cat /proc/sys/net/{name}"))
    }

    /// A socket that was closed lives on in a child that another test has just forked, until its `exec`.
    #[track_caller]
    pub fn once_free<T: Send>(&self, bind: impl Fn() -> io::Result<T> + Sync) -> T {
        let mut bound = None;
        eventually("the port is free", || {
            bound = match self.run(&bind) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => None,
                result => Some(result.unwrap()),
            };
            bound.is_some()
        });
        bound.unwrap()
    }

    pub fn udp(&self, address: &str, port: u16) -> UdpSocket {
        let socket = self.once_free(|| UdpSocket::bind((ip(address), port)));
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }
}

/// Sends one datagram and its answer, neither twice, and returns the source that the server saw.
#[track_caller]
pub fn exchange(client: &UdpSocket, server: &UdpSocket) -> SocketAddr {
    exchange_at(client, server.local_addr().unwrap(), server)
}

/// As [`exchange`], where `dialled` should lead to the server.
#[track_caller]
pub fn exchange_at(client: &UdpSocket, dialled: SocketAddr, server: &UdpSocket) -> SocketAddr {
    client.send_to(b"?", dialled).unwrap();
    let (_, seen) = server.recv_from(&mut [0; 8]).expect("no request");
    server.send_to(b"!", seen).unwrap();
    assert_eq!(client.recv_from(&mut [0; 8]).expect("no reply").1, dialled);
    seen
}

#[track_caller]
pub fn assert_silent(socket: &UdpSocket) {
    socket.set_nonblocking(true).unwrap();
    let heard = socket.recv_from(&mut [0; 8]).map_err(|error| error.kind());
    assert_eq!(heard, Err(ErrorKind::WouldBlock));
    socket.set_nonblocking(false).unwrap();
}

pub struct Node {
    pub netns: Netns,
    pub outside: Netns,
    pub host: Host,
    pub observer: Observer,
    pub state: DesiredState,
}

impl Node {
    /// Dual-stack, with VXLAN and masquerade. Nothing is written yet.
    pub fn new() -> Self {
        // The host is used from a namespace that is neither its own nor the machine's, so a write
        // to the wrong one fails a test and harms nothing.
        unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
        let (netns, outside) = (Netns::new(), Netns::new());
        // A new namespace inherits the machine's IPv4 settings.
        netns.sh(&format!(
            "cd /proc/sys/net/ipv4; echo 0 > ip_forward; echo 1 > conf/all/rp_filter
             ip link add eth0 index 100 type veth peer name eth0 netns {}",
            outside.path().display()
        ));
        for (side, [v4, v6]) in [(&netns, NODE), (&outside, OUTSIDE)] {
            side.sh(&format!(
                "echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad
                 ip link set lo up; ip link set eth0 up
                 ip addr add {v4}/24 dev eth0; ip addr add {v6}/64 dev eth0 nodad"
            ));
        }
        for side in [&netns, &outside] {
            eventually("eth0 has a link-local address", || {
                side.succeeds("ip -6 route show table local | grep -q '^local fe80'")
            });
        }
        let row = NodeNetwork {
            pod_cidrs: ["10.244.1.0/24", "fd5e:244:1::/64"]
                .map(cidr)
                .into_iter()
                .collect(),
            gateway: "seine-gw0".parse().unwrap(),
            transport: Transport {
                interface: "eth0".parse().unwrap(),
                addresses: ips(&NODE),
                mtu: 1500.try_into().unwrap(),
            },
            mtu: 1450.try_into().unwrap(),
            tunnel: Some(Tunnel {
                kind: TunnelKind::Vxlan,
                port: 4789,
                checksum: false,
            }),
            masquerade: Some(Masquerade::default()),
            tx_checksum_offload: true,
            proxy_all: false,
            local_port_range: None,
            kube_proxy_cidrs: Vec::new(),
            egress: None,
        };
        Self {
            host: netns.run(|| Host::open(Needs::PLAIN)).unwrap(),
            observer: netns.run(Observer::open).unwrap(),
            state: DesiredState {
                node: Some(row),
                ..DesiredState::default()
            },
            netns,
            outside,
        }
    }

    pub fn written() -> Self {
        let mut node = Self::new();
        node.converge();
        node
    }

    pub fn row(&mut self) -> &mut NodeNetwork {
        self.state.node.as_mut().unwrap()
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.netns.sh(script)
    }

    pub fn restart(&mut self) {
        self.restart_for(Needs::PLAIN);
    }

    pub fn restart_for(&mut self, needs: Needs) {
        self.host = self.netns.run(|| Host::open(needs)).unwrap();
    }

    #[track_caller]
    pub fn apply(&mut self, rows: &[RowKey]) {
        assert_eq!(self.host.apply(&self.state, rows), []);
    }

    #[track_caller]
    pub fn refusal(&mut self, row: RowKey) -> String {
        let failures = self.host.apply(&self.state, &[row]);
        assert_eq!(failures.len(), 1, "{row} was written");
        failures[0].error.to_string()
    }

    #[track_caller]
    pub fn resync(&mut self, kind: Kind) -> Vec<RowKey> {
        self.host.resync(&self.state, kind).unwrap()
    }

    /// Writes what differs, checks that once was enough, and returns the rows that it wrote.
    #[track_caller]
    pub fn converge(&mut self) -> Vec<RowKey> {
        let mut written = Vec::new();
        for kind in Kind::ALL {
            let rows = self.resync(kind);
            self.apply(&rows);
            assert_eq!(self.resync(kind), []);
            written.extend(rows);
        }
        written
    }

    pub fn want_peer(&mut self, range: &str, address: &str) -> RowKey {
        let address = ip(address);
        self.state.peers.insert(cidr(range), Peer { address });
        RowKey::Peer(cidr(range))
    }

    pub fn want_pod(&mut self, id: u8, addresses: &[&str], sandbox: Sandbox) -> RowKey {
        let pod = Pod {
            addresses: ips(addresses),
            sandbox: Some(sandbox),
            host_ports: Vec::new(),
        };
        self.state.pods.insert(link(id), pod);
        RowKey::Pod(link(id))
    }

    /// Makes a Pod, and wires its link straight to the gateway in the place of a datapath.
    pub fn wired_pod(&mut self) -> Netns {
        let pod = Netns::new();
        let row = self.want_pod(1, &POD, pod.sandbox());
        self.apply(&[row]);
        self.sh(&format!(
            "nft -f - <<END
table netdev wire {{
  chain from_pod {{ type filter hook ingress device {LINK} priority 0; fwd to {GATEWAY_PORT}; }}
  chain to_pod {{
    type filter hook ingress device {GATEWAY_PORT} priority 0; ether daddr set {} fwd to {LINK}
  }}
}}
END",
            link(1).pod_mac()
        ));
        for gateway in ["10.244.1.1", "fd5e:244:1::1"] {
            pod.sh(&format!(
                "ip neigh replace {gateway} lladdr {GATEWAY_MAC} dev eth0"
            ));
        }
        pod
    }

    pub fn count(&self, counter: &str) -> u64 {
        let text = self.sh(&format!("nft list counter inet seine {counter}"));
        let mut words = text.split_whitespace().skip_while(|w| *w != "packets");
        words.nth(1).unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn expect_count(&self, counter: &str, packets: u64) {
        eventually(counter, || self.count(counter) >= packets);
        assert_eq!(self.count(counter), packets);
    }

    pub fn tracked(&self) -> String {
        self.sh("conntrack -L -f ipv4; conntrack -L -f ipv6")
    }

    /// Counts the transactions of nftables.
    pub fn generation(&self) -> u32 {
        let ask = || netlink_sys::Socket::new(netlink_sys::protocols::NETLINK_NETFILTER);
        let socket = self.netns.run(ask).unwrap();
        let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETGEN) as u16;
        let mut request = [0; 20];
        let mut header = netlink_packet_core::NetlinkBuffer::new(&mut request);
        header.set_length(20);
        header.set_message_type(kind);
        header.set_flags(netlink_packet_core::NLM_F_REQUEST);
        socket.send(&request, 0).unwrap();
        // The first attribute, after the two headers.
        let (reply, _) = socket.recv_from_full().unwrap();
        u32::from_be_bytes(reply[24..28].try_into().unwrap())
    }

    pub fn routes(&self) -> String {
        self.sh("ip -4 route show proto 94; ip -6 route show proto 94")
    }

    pub fn table(&self) -> String {
        self.sh("nft list table inet seine")
    }

    /// The elements of the peer sets, sorted as text.
    pub fn elements(&self) -> Vec<String> {
        let sets = self.sh("for s in cidrs_v4 cidrs_v6 nodes_v4 nodes_v6; do
            nft list set inet seine peer_$s; done");
        let lists = sets.split("elements = {").skip(1);
        let mut elements: Vec<_> = lists
            .flat_map(|list| list.split('}').next().unwrap().split(','))
            .map(|element| element.trim().to_owned())
            .collect();
        elements.sort();
        elements
    }
}
