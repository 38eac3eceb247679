//! The clients of a [`Server`]. None of them retries, so one lost datagram is a failure.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use socket2::{SockRef, Socket, Type};

use crate::{Server, Stack, eventually};

/// How long an answer that must come may take.
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// How long to listen for an answer that may not come. It is less than the pause before a SYN is
/// sent again, so what arrives within it answers the first.
pub const SILENCE: Duration = Duration::from_millis(500);
/// Enough that a fair choice among three endpoints never misses one.
const SAMPLE: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// The server's name.
    pub server: String,
    /// The client's address, as the server saw it.
    pub source: IpAddr,
}

impl Greeting {
    pub(crate) fn parse(line: &str) -> io::Result<Self> {
        let parsed = line
            .trim_end()
            .split_once(' ')
            .and_then(|(server, source)| {
                Some(Self {
                    server: server.into(),
                    source: source.parse().ok()?,
                })
            });
        parsed.ok_or_else(|| io::Error::other(format!("the server said {line:?}")))
    }
}

/// Puts the path in an error and keeps its kind, except that every timeout becomes `TimedOut`.
fn on(path: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        let error = match error.kind() {
            ErrorKind::WouldBlock => ErrorKind::TimedOut.into(),
            _ => error,
        };
        io::Error::new(error.kind(), format!("{path}: {error}"))
    }
}

/// Bytes that show a shift or a swap, and do not start with `?`.
fn pattern(size: usize) -> Vec<u8> {
    (0..size).map(|index| (index % 251) as u8).collect()
}

fn same(sent: &[u8], received: &[u8]) -> io::Result<()> {
    let (out, back) = (sent.len(), received.len());
    let differs = || io::Error::other(format!("{out} bytes came back as {back} others"));
    (sent == received).then_some(()).ok_or_else(differs)
}

pub struct Connection {
    pub stream: TcpStream,
    pub greeting: Greeting,
    path: String,
}

impl Connection {
    /// Sends `size` bytes, and checks that they come back.
    pub fn echo(&self, size: usize) -> io::Result<()> {
        let (sent, mut received) = (pattern(size), vec![0; size]);
        let send = || (&self.stream).write_all(&sent);
        let mut receive = || (&self.stream).read_exact(&mut received);
        let moved = if size <= 4096 {
            send().and_then(|()| receive())
        } else {
            // The writer's failure is the reader's too.
            thread::scope(|scope| {
                scope.spawn(send);
                receive()
            })
        };
        moved
            .and_then(|()| same(&sent, &received))
            .map_err(on(&self.path))
    }

    /// Closes with a reset.
    pub fn abort(self) -> io::Result<()> {
        SockRef::from(&self.stream).set_linger(Some(Duration::ZERO))
    }
}

/// A connected UDP socket, which hears only from the address that it dialled.
pub struct Flow {
    pub socket: UdpSocket,
    path: String,
    questions: u32,
}

impl Flow {
    pub fn ask(&mut self, limit: Duration) -> io::Result<Greeting> {
        self.questions += 1;
        let question = format!("?{} ", self.questions);
        let exchange = || {
            self.socket.set_read_timeout(Some(limit))?;
            self.socket.send(question.as_bytes())?;
            let mut buffer = [0; 256];
            // A late answer to an earlier question is passed over.
            loop {
                let length = self.socket.recv(&mut buffer)?;
                if let Some(line) = buffer[..length].strip_prefix(question.as_bytes()) {
                    return Greeting::parse(&String::from_utf8_lossy(line));
                }
            }
        };
        exchange().map_err(on(&self.path))
    }

    /// Sends a datagram of `size` bytes, and checks that it comes back.
    pub fn echo(&self, size: usize) -> io::Result<()> {
        self.echo_with(size, |payload| self.socket.send(payload).map(drop))
    }

    /// The same, with the caller's way of sending.
    pub fn echo_with(&self, size: usize, send: impl Fn(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let (sent, mut received) = (pattern(size), vec![0; size + 1]);
        let mut exchange = || {
            self.socket.set_read_timeout(Some(TIMEOUT))?;
            send(&sent)?;
            let length = self.socket.recv(&mut received)?;
            same(&sent, &received[..length])
        };
        exchange().map_err(on(&format!("{}, {size} bytes", self.path)))
    }
}

impl Stack {
    pub fn connect(&self, to: SocketAddr) -> io::Result<Connection> {
        self.connect_from(0, to, TIMEOUT)
    }

    /// Port 0 is any. `limit` is for the handshake, which needs nothing but the two kernels.
    pub fn connect_from(
        &self,
        port: u16,
        to: SocketAddr,
        limit: Duration,
    ) -> io::Result<Connection> {
        let path = format!("TCP from {} to {to}", self.name);
        let open = || {
            let socket = self.bound(Type::STREAM, port, to)?;
            socket.set_tcp_nodelay(true)?;
            socket.connect_timeout(&to.into(), limit)?;
            let (stream, mut line) = (TcpStream::from(socket), String::new());
            BufReader::new(&stream).read_line(&mut line)?;
            Ok((stream, Greeting::parse(&line)?))
        };
        let (stream, greeting) = open().map_err(on(&path))?;
        Ok(Connection {
            stream,
            greeting,
            path,
        })
    }

    pub fn flow(&self, to: SocketAddr) -> io::Result<Flow> {
        self.flow_from(0, to)
    }

    pub fn flow_from(&self, port: u16, to: SocketAddr) -> io::Result<Flow> {
        let path = format!("UDP from {} to {to}", self.name);
        let socket = self.bound(Type::DGRAM, port, to).map_err(on(&path))?;
        socket.connect(&to.into()).map_err(on(&path))?;
        Ok(Flow {
            socket: socket.into(),
            path,
            questions: 0,
        })
    }

    fn bound(&self, kind: Type, port: u16, to: SocketAddr) -> io::Result<Socket> {
        let socket = self.socket(to, kind, None)?;
        if port != 0 {
            socket.set_reuse_address(true)?;
            socket.bind(&SocketAddr::new(self.address_for(to), port).into())?;
        }
        Ok(socket)
    }

    /// One exchange from a new socket.
    pub fn greet(&self, protocol: Protocol, to: SocketAddr) -> io::Result<Greeting> {
        self.greet_within(TIMEOUT, protocol, to)
    }

    pub fn greet_within(
        &self,
        limit: Duration,
        protocol: Protocol,
        to: SocketAddr,
    ) -> io::Result<Greeting> {
        match protocol {
            Protocol::Tcp => Ok(self.connect_from(0, to, limit)?.greeting),
            Protocol::Udp => self.flow(to)?.ask(limit),
        }
    }

    /// Checks that `server` answers now, over both protocols and in each family.
    pub fn reaches(&self, server: &Server) -> Result<()> {
        for &to in &server.addresses {
            for protocol in Protocol::BOTH {
                let answered = self.greet(protocol, to)?.server;
                ensure!(answered == server.name, "{answered} answered at {to}");
            }
        }
        Ok(())
    }

    /// The same, and that the server sees the address of `source`.
    pub fn reaches_as(&self, server: &Server, source: &Self) -> Result<()> {
        for &to in &server.addresses {
            let expected = Greeting {
                server: server.name.clone(),
                source: source.address_for(to),
            };
            for protocol in Protocol::BOTH {
                let got = self.greet(protocol, to)?;
                ensure!(
                    got == expected,
                    "{protocol:?} from {}: {got:?}, not {expected:?}",
                    self.name
                );
            }
        }
        Ok(())
    }

    /// The servers that answer a run of new connections, none of which may fail.
    pub fn sample(&self, protocol: Protocol, to: SocketAddr) -> io::Result<BTreeSet<String>> {
        let greet = |_| Ok(self.greet_within(SILENCE, protocol, to)?.server);
        (0..SAMPLE).map(greet).collect()
    }

    /// Waits until new connections get each of `servers` and no other.
    pub fn settles_on(
        &self,
        protocol: Protocol,
        to: SocketAddr,
        servers: &[&Server],
    ) -> Result<()> {
        let expected: BTreeSet<_> = servers.iter().map(|server| server.name.clone()).collect();
        let what = format!(
            "{protocol:?} from {} to {to} to get {expected:?}",
            self.name
        );
        eventually(&what, || {
            let answered = self.sample(protocol, to)?;
            ensure!(answered == expected, "{answered:?} answered");
            Ok(())
        })
    }

    /// Waits until the first packet of a new connection is refused, or with `TimedOut` ignored.
    pub fn settles_on_error(
        &self,
        protocol: Protocol,
        to: SocketAddr,
        kind: ErrorKind,
    ) -> Result<()> {
        eventually(&format!("{kind} from {to}"), || {
            match self.greet_within(SILENCE, protocol, to) {
                Err(error) if error.kind() == kind => Ok(()),
                other => bail!("{other:?}"),
            }
        })
    }
}
