//! TCP connections that carry one probe each. Nothing here blocks.

use std::io::{self, Read};
use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

/// Long enough for a SYN that was dropped to be sent again.
const LIFETIME: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct Dialler(Vec<(Instant, Socket, Vec<u8>)>);

impl Dialler {
    /// From the calling thread's network namespace. Returns whether a SYN has left.
    pub fn dial(&mut self, to: SocketAddr, message: Vec<u8>) -> bool {
        let Ok(socket) = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)
        else {
            return false;
        };
        let error = socket.connect(&to.into()).err();
        self.0.push((Instant::now(), socket, message));
        error.is_none_or(|it| it.raw_os_error() == Some(libc::EINPROGRESS))
    }

    /// Sends on each connection that is open by now, and closes it.
    pub fn go_on(&mut self) {
        self.0.retain(|(since, socket, message)| {
            let sent = socket.send_with_flags(message, libc::MSG_NOSIGNAL);
            is_early(&sent) && since.elapsed() < LIFETIME
        });
    }
}

pub struct Listener {
    socket: TcpListener,
    silent: Vec<(Instant, TcpStream, SocketAddr)>,
}

impl Listener {
    /// For both families.
    pub fn bind(port: u16) -> io::Result<Self> {
        let (socket, silent) = (
            TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))?,
            Vec::new(),
        );
        socket.set_nonblocking(true)?;
        Ok(Self { socket, silent })
    }

    /// Gives `take` each message that has come since the last call.
    pub fn receive(&mut self, mut take: impl FnMut(&[u8], SocketAddr)) {
        while let Ok((stream, source)) = self.socket.accept() {
            if stream.set_nonblocking(true).is_ok() {
                self.silent.push((Instant::now(), stream, source));
            }
        }
        self.silent.retain_mut(|(since, stream, source)| {
            let mut buffer = [0; 256];
            let read = stream.read(&mut buffer);
            (read.iter()).for_each(|length| take(&buffer[..*length], *source));
            is_early(&read) && since.elapsed() < LIFETIME
        });
    }
}

fn is_early(attempt: &io::Result<usize>) -> bool {
    (attempt.as_ref()).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock)
}
