//! A TCP and UDP server that says who it is and whom it sees, and echoes.
//!
//! A connection starts with the line `NAME SOURCE`. A datagram that starts with `?` comes back with
//! that line after it, and any other comes back as it is.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use seine_lab::Node;
use socket2::Type;

use crate::Stack;

/// Listens until dropped. Connections that are open by then carry on.
pub struct Server {
    pub name: String,
    pub node: Option<Node>,
    pub port: u16,
    pub addresses: Vec<SocketAddr>,
    datagrams: Arc<AtomicU64>,
    /// Closing the socket ends the thread.
    running: Option<(UnixStream, JoinHandle<()>)>,
}

impl Server {
    /// A port that no other test uses, below those of clients and above those of Kubernetes.
    pub fn free_port() -> u16 {
        static NEXT: AtomicU16 = AtomicU16::new(11000);
        NEXT.fetch_add(1, Ordering::Relaxed)
    }

    pub fn start(stack: &Stack) -> Result<Self> {
        Self::on_port(stack, Self::free_port())
    }

    /// Servers with one port, as the Pods of a Service have.
    pub fn group<const N: usize>(stacks: [&Stack; N]) -> Result<[Self; N]> {
        let port = Self::free_port();
        let servers = stacks.iter().map(|stack| Self::on_port(stack, port));
        let servers = servers.collect::<Result<Vec<_>>>()?;
        servers
            .try_into()
            .map_err(|_| anyhow!("a server is missing"))
    }

    pub fn on_port(stack: &Stack, port: u16) -> Result<Self> {
        let name = format!("{}:{port}", stack.name);
        let addresses = stack.addresses.iter().map(|&ip| SocketAddr::new(ip, port));
        let addresses: Vec<_> = addresses.collect();
        let sockets = addresses.iter().map(|&address| bind(stack, address));
        let listening = Listening {
            sockets: sockets
                .collect::<io::Result<_>>()
                .with_context(|| format!("listen on {name}"))?,
            name: name.clone(),
            datagrams: Arc::default(),
        };
        let datagrams = Arc::clone(&listening.datagrams);
        let (stop, stopped) = UnixStream::pair()?;
        let thread = thread::spawn(move || listening.serve(&stopped));
        Ok(Self {
            name,
            node: stack.node,
            port,
            addresses,
            datagrams,
            running: Some((stop, thread)),
        })
    }

    /// How many it has received.
    pub fn datagrams(&self) -> u64 {
        self.datagrams.load(Ordering::SeqCst)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn bind(stack: &Stack, address: SocketAddr) -> io::Result<(TcpListener, UdpSocket)> {
    let tcp = stack.socket(address, Type::STREAM, None)?;
    let udp = stack.socket(address, Type::DGRAM, None)?;
    tcp.set_reuse_address(true)?;
    // Accepted connections inherit these, and may stay idle for long.
    tcp.set_read_timeout(None)?;
    tcp.set_write_timeout(None)?;
    for socket in [&tcp, &udp] {
        socket.bind(&address.into())?;
        socket.set_nonblocking(true)?;
    }
    tcp.listen(1024)?;
    Ok((tcp.into(), udp.into()))
}

struct Listening {
    name: String,
    sockets: Vec<(TcpListener, UdpSocket)>,
    datagrams: Arc<AtomicU64>,
}

impl Listening {
    fn serve(&self, stopped: &UnixStream) {
        let sockets = self.sockets.iter();
        let files = sockets.flat_map(|(tcp, udp)| [tcp.as_fd(), udp.as_fd()]);
        let files = [stopped.as_fd()].into_iter().chain(files);
        let mut files: Vec<_> = files.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let mut buffer = vec![0; 1 << 16];
        while matches!(
            poll(&mut files, PollTimeout::NONE),
            Ok(_) | Err(Errno::EINTR)
        ) && files[0].any() == Some(false)
        {
            // Whatever fails here shows as a missing answer.
            for (tcp, udp) in &self.sockets {
                let _ = self.accept(tcp);
                let _ = self.answer(udp, &mut buffer);
            }
        }
    }

    fn greeting(&self, peer: SocketAddr) -> String {
        format!("{} {}\n", self.name, peer.ip())
    }

    fn accept(&self, listener: &TcpListener) -> io::Result<()> {
        let (stream, peer) = listener.accept()?;
        stream.set_nodelay(true)?;
        (&stream).write_all(self.greeting(peer).as_bytes())?;
        thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        Ok(())
    }

    fn answer(&self, socket: &UdpSocket, buffer: &mut [u8]) -> io::Result<()> {
        let (length, peer) = socket.recv_from(buffer)?;
        self.datagrams.fetch_add(1, Ordering::SeqCst);
        let mut answer = buffer[..length].to_vec();
        if answer.starts_with(b"?") {
            answer.extend(self.greeting(peer).bytes());
        }
        socket.send_to(&answer, peer).map(drop)
    }
}
