//! The network stack of a Pod or a host, as a program in it sees it: addresses and sockets.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;
use std::{fs, slice, thread};

use seine_model::{DualStack, Family};
use socket2::{Domain, Protocol, SockRef, Socket, Type};

use super::namespace::Namespace;
use super::packet::{icmp_protocol, noise};
use super::wait::{first_readable, patience};

pub struct Stack {
    namespace: Namespace,
    pub addresses: DualStack<IpAddr>,
    next_port: AtomicU16,
}

impl Deref for Stack {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Stack {
    pub(super) fn new(namespace: Namespace, addresses: DualStack<IpAddr>) -> Self {
        Self {
            namespace,
            addresses,
            next_port: AtomicU16::new(8000),
        }
    }

    pub fn address(&self, family: Family) -> IpAddr {
        self.addresses.get(family).unwrap()
    }

    /// With a port that was not handed out before, and that the kernel does not pick by itself.
    pub fn unused(&self, family: Family) -> SocketAddr {
        let port = self.next_port.fetch_add(1, Ordering::Relaxed);
        SocketAddr::new(self.address(family), port)
    }

    pub fn socket(&self, local: SocketAddr, kind: Type, protocol: Option<Protocol>) -> Socket {
        let domain = Domain::for_address(local);
        let socket = self.run(|| Socket::new(domain, kind, protocol)).unwrap();
        // With port 0, this would let the kernel give two sockets one port.
        socket.set_reuse_address(local.port() != 0).unwrap();
        socket.set_read_timeout(Some(patience())).unwrap();
        socket.set_write_timeout(Some(patience())).unwrap();
        socket.bind(&local.into()).unwrap();
        socket
    }

    pub fn serve(&self, family: Family) -> Server {
        self.serve_at(self.unused(family))
    }

    pub fn serve_at(&self, address: SocketAddr) -> Server {
        let tcp = self.socket(address, Type::STREAM, None);
        tcp.listen(128).unwrap();
        Server {
            address,
            tcp: tcp.into(),
            udp: self.socket(address, Type::DGRAM, None).into(),
        }
    }

    pub fn dial(&self, to: SocketAddr) -> io::Result<TcpStream> {
        self.dial_from(anywhere(to), to)
    }

    pub fn dial_from(&self, from: SocketAddr, to: SocketAddr) -> io::Result<TcpStream> {
        let socket = self.socket(from, Type::STREAM, None);
        socket.connect_timeout(&to.into(), patience())?;
        Ok(socket.into())
    }

    /// Sends the SYN, and does not wait for an answer.
    pub fn start_dialling(&self, to: SocketAddr) -> TcpStream {
        let socket = self.socket(anywhere(to), Type::STREAM, None);
        socket.set_nonblocking(true).unwrap();
        let error = socket.connect(&to.into()).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(nix::libc::EINPROGRESS));
        socket.set_nonblocking(false).unwrap();
        socket.into()
    }

    #[track_caller]
    pub fn connect(&self, to: SocketAddr, server: &Server) -> Stream {
        server.accept(self.dial(to).expect("cannot connect"))
    }

    /// The socket is connected, so it takes replies only from the address that it dials.
    pub fn udp(&self, to: SocketAddr) -> UdpSocket {
        self.udp_from(anywhere(to), to)
    }

    pub fn udp_from(&self, from: SocketAddr, to: SocketAddr) -> UdpSocket {
        let socket = self.socket(from, Type::DGRAM, None);
        socket.connect(&to.into()).unwrap();
        socket.into()
    }

    /// Talks to `server` by UDP and TCP. Returns the address by which it knows this client.
    #[track_caller]
    pub fn reach(&self, to: SocketAddr, server: &Server) -> IpAddr {
        self.reach_from(anywhere(to), to, server)
    }

    #[track_caller]
    pub fn reach_from(&self, from: SocketAddr, to: SocketAddr, server: &Server) -> IpAddr {
        let seen = server.echo(&self.udp_from(from, to), b"hello").ip();
        let stream = server.accept(self.dial_from(from, to).expect("cannot connect"));
        assert_eq!(stream.server.peer_addr().unwrap().ip(), seen);
        seen
    }

    #[track_caller]
    pub fn ping(&self, to: IpAddr, size: usize) {
        let to = SocketAddr::new(to, 0);
        let protocol = i32::from(icmp_protocol(to.ip())).into();
        let socket = UdpSocket::from(self.socket(anywhere(to), Type::DGRAM, Some(protocol)));
        let echo = if to.is_ipv4() { 8 } else { 128 };
        let data = noise(size);
        let request = [&[echo, 0, 0, 0, 0, 0, 0, 1], &data[..]].concat();
        socket.send_to(&request, to).unwrap();
        let (reply, from) = read_datagram(&socket).expect("no echo reply");
        assert_eq!(from.ip(), to.ip());
        assert!(reply[8..] == data, "the echo was changed");
    }

    /// One of the kernel's counters in `/proc/net/snmp`, `netstat` or `snmp6`.
    pub fn statistic(&self, name: &str) -> u64 {
        let read = |file| {
            let path = format!("/proc/thread-self/net/{file}");
            self.run(|| fs::read_to_string(path).unwrap())
        };
        let (tables, list) = (read("snmp") + &read("netstat"), read("snmp6"));
        let lines: Vec<_> = tables.lines().collect();
        let columns = lines
            .chunks(2)
            .flat_map(|table| table[0].split(' ').zip(table[1].split(' ')));
        let mut all = columns.chain(list.lines().filter_map(|line| line.split_once('\t')));
        let (_, value) = all.find(|(found, _)| found.trim() == name).expect(name);
        value.parse().unwrap()
    }
}

/// Leaves the choice of the source to the kernel.
fn anywhere(to: SocketAddr) -> SocketAddr {
    match to {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

pub fn read_datagram(socket: &UdpSocket) -> io::Result<(Vec<u8>, SocketAddr)> {
    let mut bytes = vec![0; 65536];
    let (length, from) = socket.recv_from(&mut bytes)?;
    bytes.truncate(length);
    Ok((bytes, from))
}

/// A TCP and a UDP port of one number. Nothing answers but the test itself.
pub struct Server {
    pub address: SocketAddr,
    tcp: TcpListener,
    pub udp: UdpSocket,
}

impl Server {
    #[track_caller]
    pub fn accept(&self, client: TcpStream) -> Stream {
        accept_at_any(slice::from_ref(self), client).1
    }

    /// Sends `data` here and back. Returns the client's address as this server saw it.
    #[track_caller]
    pub fn echo(&self, client: &UdpSocket, data: &[u8]) -> SocketAddr {
        client.send(data).unwrap();
        self.send_back(client, data)
    }

    #[track_caller]
    fn send_back(&self, client: &UdpSocket, data: &[u8]) -> SocketAddr {
        let from = self.receives(data);
        self.udp.send_to(data, from).unwrap();
        let (reply, _) = read_datagram(client).expect("no reply");
        assert!(reply == data, "the reply is not the one sent");
        from
    }

    /// The next datagram must be `data`. Returns its sender.
    #[track_caller]
    pub fn receives(&self, data: &[u8]) -> SocketAddr {
        let (found, from) = read_datagram(&self.udp).expect("no datagram");
        assert!(
            found == data,
            "{from} sent {:?}",
            &found[..found.len().min(32)]
        );
        from
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        let sockets = [self.tcp.as_fd(), self.udp.as_fd()].into_iter();
        let touched = first_readable(sockets, Duration::ZERO).is_some();
        assert!(!touched, "something reached {}", self.address);
    }
}

/// Also returns the index of the server that got the connection.
#[track_caller]
pub fn accept_at_any(servers: &[Server], client: TcpStream) -> (usize, Stream) {
    let listeners = servers.iter().map(|server| server.tcp.as_fd());
    let index = first_readable(listeners, patience()).expect("no connection arrived");
    let (server, _) = servers[index].tcp.accept().unwrap();
    let stream = Stream { client, server };
    stream.talk();
    (index, stream)
}

/// Returns the index of the server that got the datagram.
#[track_caller]
pub fn echo_at_any(servers: &[Server], client: &UdpSocket) -> usize {
    client.send(b"anyone").unwrap();
    let sockets = servers.iter().map(|server| server.udp.as_fd());
    let index = first_readable(sockets, patience()).expect("no datagram arrived");
    servers[index].send_back(client, b"anyone");
    index
}

/// Both ends of a TCP connection.
pub struct Stream {
    pub client: TcpStream,
    pub server: TcpStream,
}

impl Stream {
    fn directions(&self) -> [(&TcpStream, &TcpStream); 2] {
        [(&self.client, &self.server), (&self.server, &self.client)]
    }

    #[track_caller]
    pub fn talk(&self) {
        for (mut from, mut to) in self.directions() {
            let mut heard = [0; 5];
            from.write_all(b"hello").expect("cannot write");
            to.read_exact(&mut heard).expect("cannot read");
            assert_eq!(&heard, b"hello");
        }
    }

    /// Moves this many bytes each way.
    pub fn transfer(&self, size: usize) {
        let data = noise(size);
        for (mut from, mut to) in self.directions() {
            let mut received = vec![0; size];
            thread::scope(|scope| {
                scope.spawn(|| from.write_all(&data).expect("cannot write"));
                to.read_exact(&mut received).expect("cannot read");
            });
            assert!(received == data, "the data was changed");
        }
    }

    /// Closes it in order, the client first.
    pub fn close(self) {
        drop(self.client);
        assert_eq!((&self.server).read(&mut [0]).unwrap(), 0);
    }

    /// Has the client send a reset.
    pub fn abort(self) {
        let linger = Some(Duration::ZERO);
        SockRef::from(&self.client).set_linger(linger).unwrap();
        drop(self.client);
        let error = (&self.server).read(&mut [0]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }

    /// The same connection, as if the server had opened it.
    pub fn reversed(self) -> Self {
        Self {
            client: self.server,
            server: self.client,
        }
    }
}
