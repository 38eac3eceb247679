//! A server for the tour and for chaos, which says who it is and whom it sees and then echoes, and its client.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use socket2::SockRef;

use crate::error::Context;
use crate::{Namespace, Result};

pub const PORT: u16 = 8080;
pub const TIMEOUT: Duration = Duration::from_secs(5);

/// Listens until dropped.
pub struct Server {
    pub addresses: Vec<SocketAddr>,
    listeners: Vec<Arc<TcpListener>>,
}

pub struct Greeting {
    pub server: String,
    /// The client's address, as the server saw it.
    pub source: IpAddr,
}

impl Server {
    pub fn start(network: &Namespace, name: &str, port: u16, addresses: &[IpAddr]) -> Result<Self> {
        let mut server = Self {
            addresses: Vec::new(),
            listeners: Vec::new(),
        };
        for &address in addresses {
            let action = format!("listen on {address} in {name}");
            let listener = Arc::new(
                network
                    .run(|| TcpListener::bind((address, port)))?
                    .could_not(&action)?,
            );
            server
                .addresses
                .push(listener.local_addr().could_not(&action)?);
            server.listeners.push(Arc::clone(&listener));
            let name = name.to_owned();
            thread::spawn(move || {
                while let Ok((stream, peer)) = listener.accept() {
                    let greeting = format!("{name} {}\n", peer.ip());
                    thread::spawn(move || {
                        (&stream).write_all(greeting.as_bytes())?;
                        io::copy(&mut &stream, &mut &stream)
                    });
                }
            });
        }
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This fails the pending accept, which ends its thread.
        for listener in &self.listeners {
            let _ = SockRef::from(&**listener).shutdown(Shutdown::Both);
        }
    }
}

/// Connects from the calling thread's network namespace.
pub fn dial(address: SocketAddr) -> io::Result<(TcpStream, Greeting)> {
    let stream = TcpStream::connect_timeout(&address, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut line = String::new();
    BufReader::new(&stream).read_line(&mut line)?;
    let greeting = line
        .trim_end()
        .split_once(' ')
        .and_then(|(server, source)| {
            Some(Greeting {
                server: server.into(),
                source: source.parse().ok()?,
            })
        });
    let greeting = greeting.ok_or_else(|| io::Error::other(format!("the server said {line:?}")))?;
    Ok((stream, greeting))
}
