//! A Pod's steady traffic to `outside`: a UDP flow and a TCP connection, both echoed.
//!
//! One thread plays both ends on sockets that never block, so a starved probe is late at both.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::Context;
use crate::namespace::finish;
use crate::workload::Pod;
use crate::{Error, Host, Lab, Namespace, Result, interrupt};

/// How long traffic may take to recover once the address has moved. TCP backs off meanwhile.
const RECOVERY: Duration = Duration::from_secs(15);
const HANDSHAKE: Duration = Duration::from_secs(5);

pub struct Probe {
    pod: Namespace,
    outside: Namespace,
    client: UdpSocket,
    server: UdpSocket,
    /// `None` once it has failed, until the next passage opens another.
    connection: Option<Connection>,
    /// Every source address that `outside` has seen.
    pub sources: BTreeSet<IpAddr>,
}

/// What the probe saw of one event.
#[derive(Clone, Copy, Debug)]
pub struct Passage {
    /// The longest time between two answered datagrams.
    pub gap: Duration,
    pub connection_survived: bool,
}

impl Probe {
    pub const INTERVAL: Duration = Duration::from_millis(10);

    /// Waits until the Pod's new flows leave from `egress_ip`.
    pub fn open(lab: &Lab, pod: &Pod, egress_ip: IpAddr) -> Result<Self> {
        let in_family = |addresses: &[IpAddr]| {
            let address = addresses
                .iter()
                .find(|it| it.is_ipv4() == egress_ip.is_ipv4());
            let address = address.map(|&address| SocketAddr::new(address, 0));
            address.ok_or_else(|| Error::Invalid(format!("the lab has no family for {egress_ip}")))
        };
        let (from, to) = (
            in_family(&pod.addresses)?,
            in_family(&lab.addresses(Host::Outside)?)?,
        );
        let outside = lab.namespace(Host::Outside)?;
        super::wait(&format!("{} to leave from {egress_ip}", pod.name), || {
            let bind = |network: &Namespace, address| {
                network
                    .run(|| UdpSocket::bind(address))?
                    .could_not("make a UDP socket")
            };
            let (client, server) = (bind(&pod.network, from)?, bind(&outside, to)?);
            let first = || {
                client.connect(server.local_addr()?)?;
                client.set_nonblocking(true)?;
                client.send(b"?")?;
                server.set_read_timeout(Some(20 * Self::INTERVAL))?;
                let (_, source) = server.recv_from(&mut [0])?;
                server.set_nonblocking(true).map(|()| source.ip())
            };
            match first().could_not("reach outside")? {
                source if source == egress_ip => Ok(Self {
                    pod: pod.network.clone(),
                    outside: outside.clone(),
                    client,
                    server,
                    connection: None,
                    sources: [source].into(),
                }),
                source => Err(Error::Failed(format!("outside saw {source}"))),
            }
        })
    }

    /// Probes from before `event` until traffic has recovered from it.
    pub fn through<T: Send>(
        &mut self,
        event: impl FnOnce() -> Result<T> + Send,
    ) -> Result<(T, Passage)> {
        if self.connection.is_none() {
            self.connection = Some(self.connect()?);
        }
        let mut gaps = Gaps::since(Instant::now());
        let value = thread::scope(|scope| {
            let event = scope.spawn(event);
            while !event.is_finished() {
                self.tick(&mut gaps);
            }
            finish(event)
        })?;

        let ended = Instant::now();
        let sent = self.connection.as_ref().map_or(0, |it| it.sent);
        let lagging = |it: &Connection| it.echoed <= sent;
        while ended.elapsed() < RECOVERY
            && (gaps.last < ended || self.connection.as_ref().is_some_and(lagging))
        {
            interrupt::check()?;
            self.tick(&mut gaps);
        }
        if gaps.last < ended {
            let silence = gaps.last.elapsed();
            return Err(Error::Failed(format!(
                "no datagram has been answered for {silence:.1?}"
            )));
        }
        self.connection.take_if(|it| lagging(it));
        let passage = Passage {
            gap: gaps.longest,
            connection_survived: self.connection.is_some(),
        };
        Ok((value, passage))
    }

    fn connect(&mut self) -> Result<Connection> {
        let action = "open a connection to outside";
        let address = (self.server.local_addr().could_not(action)?.ip(), 0);
        let listener = self.outside.run(|| TcpListener::bind(address))?;
        let listener = listener.could_not(action)?;
        let open = || {
            let client = TcpStream::connect_timeout(&listener.local_addr()?, HANDSHAKE)?;
            // The last packet of the handshake may be lost, and data makes up for it.
            (&client).write_all(b"?")?;
            socket2::SockRef::from(&listener).set_read_timeout(Some(HANDSHAKE))?;
            let (server, source) = listener.accept()?;
            for stream in [&client, &server] {
                stream.set_nodelay(true)?;
                stream.set_nonblocking(true)?;
            }
            io::Result::Ok((client, server, source))
        };
        let (client, server, source) = self.pod.run(open)?.could_not(action)?;
        self.sources.insert(source.ip());
        Ok(Connection {
            client,
            server,
            sent: 1,
            echoed: 0,
        })
    }

    /// An error on the UDP flow shows as a missing answer.
    fn tick(&mut self, gaps: &mut Gaps) {
        let start = Instant::now();
        let _ = self.client.send(b"?");
        while let Ok((_, source)) = self.server.recv_from(&mut [0]) {
            self.sources.insert(source.ip());
            let _ = self.server.send_to(b"!", source);
        }
        while self.client.recv(&mut [0]).is_ok() {
            gaps.answered(Instant::now());
        }
        self.connection.take_if(|it| it.exchange().is_err());
        thread::sleep(Self::INTERVAL.saturating_sub(start.elapsed()));
    }
}

struct Connection {
    client: TcpStream,
    server: TcpStream,
    sent: usize,
    echoed: usize,
}

impl Connection {
    /// The buffers hold far more than an outage's bytes, so no write would block.
    fn exchange(&mut self) -> io::Result<()> {
        let mut buffer = [0; 4096];
        self.client.write_all(b"?")?;
        self.sent += 1;
        let length = available(&self.server, &mut buffer)?;
        self.server.write_all(&buffer[..length])?;
        self.echoed += available(&self.client, &mut buffer)?;
        Ok(())
    }
}

fn available(mut stream: &TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
    match stream.read(buffer) {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        result => result,
    }
}

struct Gaps {
    last: Instant,
    longest: Duration,
}

impl Gaps {
    fn since(start: Instant) -> Self {
        Self {
            last: start,
            longest: Duration::ZERO,
        }
    }

    fn answered(&mut self, now: Instant) {
        self.longest = self.longest.max(now - self.last);
        self.last = now;
    }
}
