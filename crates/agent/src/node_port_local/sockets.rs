//! Reserves ports against the Node's other processes, with one bound socket each.
//!
//! No packet should reach these sockets, since the host translates it first. A process that bound
//! such a port would likewise get none, which is why it must not be able to.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::net::Shutdown;

use seine_api::open_files;
use seine_model::policy::PortRange;
use seine_model::{Family, Frontend, Protocol};
use socket2::{Domain, Socket, Type};

use super::index::{Refusal, Reserve};

/// Descriptors that are left to the rest of the agent.
const HEADROOM: u64 = 1024;

pub struct Sockets {
    bound: BTreeMap<Frontend, Socket>,
    most: u64,
}

impl Sockets {
    pub fn new() -> io::Result<Self> {
        let limit = open_files::raise_limit()?;
        Ok(Self::at_most(limit - HEADROOM.min(limit / 2)))
    }

    fn at_most(most: u64) -> Self {
        let bound = BTreeMap::new();
        Self { bound, most }
    }

    pub fn retain(&mut self, keep: impl Fn(Frontend) -> bool) {
        self.bound.retain(|port, _| keep(*port));
    }
}

impl Reserve for Sockets {
    fn reserve(&mut self, port: Frontend) -> Result<(), Refusal> {
        if self.bound.contains_key(&port) {
            return Ok(());
        }
        if self.bound.len() as u64 >= self.most {
            let reason = format!("the agent's limit of open files allows {} ports", self.most);
            return Err(Refusal::Failed(reason));
        }
        let socket = bind(port).map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => Refusal::InUse,
            _ => Refusal::Failed(error.to_string()),
        })?;
        self.bound.insert(port, socket);
        Ok(())
    }

    fn release(&mut self, port: Frontend) {
        self.bound.remove(&port);
    }
}

/// The ports that the kernel gives to clients, if `range` has any of them. A client that takes one
/// while no agent runs keeps the next agent from reserving it.
pub fn overlapping_client_ports(range: PortRange) -> Option<String> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut bounds = text.split_whitespace().map(str::parse::<u16>);
    let (first, last) = (bounds.next()?.ok()?, bounds.next()?.ok()?);
    (first <= range.last() && range.first() <= last).then(|| format!("{first}-{last}"))
}

fn bind(port: Frontend) -> io::Result<Socket> {
    let kind = match port.protocol {
        Protocol::Tcp => Type::STREAM,
        Protocol::Udp => Type::DGRAM,
        Protocol::Sctp => return Err(ErrorKind::Unsupported.into()),
    };
    let socket = Socket::new(Domain::for_address(port.address), kind, None)?;
    if port.family() == Family::V6 {
        socket.set_only_v6(true)?;
    }
    if port.protocol == Protocol::Udp {
        // Nobody reads what arrives while the port leads nowhere.
        socket.set_recv_buffer_size(0)?;
        socket.bind(&port.address.into())?;
        return Ok(socket);
    }
    // SO_REUSEADDR gets past an earlier server's connections in TIME_WAIT, and would let a later
    // server past us. Listening ends that sharing for good. Shutting down keeps the port bound, and
    // has a client refused instead of accepted by nobody.
    socket.set_reuse_address(true)?;
    socket.bind(&port.address.into())?;
    socket.listen(0)?;
    socket.set_reuse_address(false)?;
    socket.shutdown(Shutdown::Read)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream, UdpSocket};
    use std::os::fd::AsRawFd;
    use std::{mem, thread};

    use nix::libc;
    use nix::sched::{CloneFlags, unshare};

    use super::*;

    const PORT: u16 = 61000;

    fn port(family: Family, protocol: Protocol) -> Frontend {
        Frontend::on_node(family, PORT, protocol)
    }

    /// Not with `ip`: until it had started, that process would keep other tests' sockets open.
    fn raise_loopback() {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
        // SAFETY: zero is a valid value of each field.
        let mut request: libc::ifreq = unsafe { mem::zeroed() };
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as _));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        // SAFETY: this request reads one `ifreq`, which outlives the call.
        let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) };
        assert_eq!(result, 0, "{}", io::Error::last_os_error());
    }

    /// In a network namespace of its own, where no other process has a port.
    fn isolated(test: fn(Sockets)) {
        let thread = thread::spawn(move || {
            unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root");
            raise_loopback();
            test(Sockets::at_most(4));
        });
        thread.join().unwrap();
    }

    #[test]
    fn a_reserved_port_cannot_be_bound_and_refuses_clients_until_it_is_released() {
        isolated(|mut sockets| {
            for (family, address) in [(Family::V4, "127.0.0.1"), (Family::V6, "::1")] {
                let address = (address, PORT);
                let (tcp, udp) = (port(family, Protocol::Tcp), port(family, Protocol::Udp));
                assert_eq!(sockets.reserve(tcp), Ok(()));
                assert_eq!(sockets.reserve(udp), Ok(()));
                // This listener sets SO_REUSEADDR, as most servers do.
                let in_use = ErrorKind::AddrInUse;
                assert_eq!(TcpListener::bind(address).unwrap_err().kind(), in_use);
                assert_eq!(UdpSocket::bind(address).unwrap_err().kind(), in_use);
                let refused = TcpStream::connect(address).unwrap_err();
                assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
            }
            sockets.release(port(Family::V4, Protocol::Tcp));
            TcpListener::bind(("127.0.0.1", PORT)).unwrap();
        });
    }

    #[test]
    fn a_process_blocks_its_own_family_and_protocol_only() {
        isolated(|mut sockets| {
            let _udp = UdpSocket::bind(("127.0.0.1", PORT)).unwrap();
            let _tcp = TcpListener::bind(("::1", PORT)).unwrap();
            for (family, protocol, expected) in [
                (Family::V4, Protocol::Udp, Err(Refusal::InUse)),
                (Family::V4, Protocol::Tcp, Ok(())),
                (Family::V6, Protocol::Udp, Ok(())),
                (Family::V6, Protocol::Tcp, Err(Refusal::InUse)),
            ] {
                assert_eq!(sockets.reserve(port(family, protocol)), expected);
            }
        });
    }

    #[test]
    fn an_earlier_servers_connection_in_time_wait_neither_blocks_nor_weakens_a_reservation() {
        isolated(|mut sockets| {
            let address = ("127.0.0.1", PORT);
            let server = TcpListener::bind(address).unwrap();
            let mut client = TcpStream::connect(address).unwrap();
            drop(server.accept().unwrap());
            assert_eq!(client.read(&mut [0]).unwrap(), 0);
            drop((client, server));
            let tcp = port(Family::V4, Protocol::Tcp);
            let plain = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            assert!(plain.bind(&tcp.address.into()).is_err());

            assert_eq!(sockets.reserve(tcp), Ok(()));
            assert!(TcpListener::bind(address).is_err());
        });
    }

    #[test]
    fn a_range_that_shares_ports_with_clients_is_noticed() {
        isolated(|_| {
            let overlap = |first| overlapping_client_ports(PortRange::new(first, 62000).unwrap());
            assert_eq!(overlap(61000), None);
            assert_eq!(overlap(60999).as_deref(), Some("32768-60999"));
        });
    }

    #[test]
    fn ports_never_take_the_descriptors_that_the_agent_needs() {
        isolated(|mut sockets| {
            let port = |number| Frontend::on_node(Family::V4, number, Protocol::Udp);
            (1..=4).for_each(|n| sockets.reserve(port(PORT + n)).unwrap());
            let refusal = sockets.reserve(port(PORT));
            assert!(matches!(refusal, Err(Refusal::Failed(why)) if why.contains("open files")));
            assert_eq!(sockets.reserve(port(PORT + 1)), Ok(()));
            sockets.release(port(PORT + 1));
            assert_eq!(sockets.reserve(port(PORT)), Ok(()));
        });
    }
}
