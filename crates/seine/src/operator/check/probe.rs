//! `seine probe`: the server and the client in the Pods of `check installation`. They are in
//! Seine's own image so that a check needs no other.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket,
};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Subcommand, ValueEnum};
use nix::sys::signal::{SigSet, Signal};
use seine_api::query::short_answer;
use serde::{Deserialize, Serialize};

use crate::operator::{Ending, print};

const PATIENCE: Duration = Duration::from_secs(2);
/// The least that is sent. An answer is never longer than its question.
pub const SMALL: usize = 200;
const LARGEST: usize = 1 << 20;

#[derive(Subcommand)]
pub enum Command {
    /// Answer TCP and UDP with the client's address, until stopped
    Serve {
        /// The ports to listen on
        ports: Vec<u16>,
    },
    #[command(hide = true)]
    Dial {
        how: How,
        address: SocketAddr,
        size: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum How {
    Tcp,
    Udp,
    /// Only TCP's handshake, for a server that is not a probe's.
    Connect,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialled {
    Reached(Greeting),
    Connected,
    Refused,
    Silence,
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    /// Its host's name.
    pub server: String,
    pub saw: IpAddr,
}

/// Padded to `size`. `None` if that is too little.
fn greeting(client: SocketAddr, size: usize) -> Option<Vec<u8>> {
    let server = nix::unistd::gethostname()
        .ok()?
        .to_string_lossy()
        .into_owned();
    let saw = client.ip().to_canonical();
    let mut bytes = serde_json::to_vec(&Greeting { server, saw }).ok()?;
    (bytes.len() <= size).then(|| {
        bytes.resize(size, b' ');
        bytes
    })
}

fn answer(mut stream: TcpStream) -> io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let size = io::copy(&mut (&stream).take(LARGEST as u64), &mut io::sink())?;
    stream.write_all(&greeting(stream.peer_addr()?, size as usize).unwrap_or_default())
}

fn listen(port: u16) -> io::Result<()> {
    let any = [
        (Ipv6Addr::UNSPECIFIED, port).into(),
        SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)),
    ];
    let (tcp, udp) = (TcpListener::bind(&any[..])?, UdpSocket::bind(&any[..])?);
    // A client that fails is no reason to stop.
    thread::spawn(move || tcp.incoming().flatten().for_each(|it| drop(answer(it))));
    thread::spawn(move || {
        let mut datagram = vec![0; 1 << 16];
        loop {
            if let Ok((size, client)) = udp.recv_from(&mut datagram) {
                let _ = greeting(client, size).map(|it| udp.send_to(&it, client));
            }
        }
    });
    Ok(())
}

fn dial(how: How, address: SocketAddr, size: usize) -> io::Result<Dialled> {
    let mut bytes = vec![b' '; size.clamp(SMALL, LARGEST)];
    if how == How::Udp {
        let any = if address.is_ipv4() {
            IpAddr::from(Ipv4Addr::UNSPECIFIED)
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.connect(address)?;
        socket.send(&bytes)?;
        let length = socket.recv(&mut bytes)?;
        bytes.truncate(length);
    } else {
        let mut stream = TcpStream::connect_timeout(&address, PATIENCE)?;
        if how == How::Connect {
            return Ok(Dialled::Connected);
        }
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.write_all(&bytes)?;
        stream.shutdown(Shutdown::Write)?;
        stream.read_exact(&mut bytes)?;
    }
    Ok(Dialled::Reached(serde_json::from_slice(&bytes)?))
}

pub fn run(command: Command) -> Result<Ending> {
    match command {
        Command::Serve { ports } => {
            // As a container's first process, it would otherwise ignore them.
            let ending = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
            ending.thread_block()?;
            for port in ports {
                listen(port).with_context(|| format!("cannot listen on port {port}"))?;
            }
            ending.wait()?;
        }
        Command::Dial { how, address, size } => {
            let dialled = dial(how, address, size).unwrap_or_else(|error| match error.kind() {
                ErrorKind::ConnectionRefused => Dialled::Refused,
                ErrorKind::TimedOut | ErrorKind::WouldBlock => Dialled::Silence,
                _ => Dialled::Failed(error.to_string()),
            });
            print(&short_answer(Ok(dialled))?)?;
        }
    }
    Ok(Ending::Fine)
}
