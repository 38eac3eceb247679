//! The load generator: a client and a server thread, pinned to one core.
//!
//! On one core the rate is the inverse of the whole path's CPU cost, with no wake-up between cores
//! to drown it. Any failed connection fails the measurement.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use socket2::{Domain, SockRef, Socket, Type};

use super::series::Series;
use crate::error::Context;
use crate::namespace::finish;
use crate::{Namespace, Result};

/// The length of a turn.
pub const SLICE: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(5);
const CHUNK: usize = 128 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Measure {
    /// One-byte requests and responses on one connection, per second.
    Exchanges,
    /// Connections with one such exchange each, per second.
    Connections,
    /// Bits per second on one connection.
    Throughput,
}

impl Measure {
    pub const ALL: [Self; 3] = [Self::Exchanges, Self::Connections, Self::Throughput];
}

pub struct Ends {
    pub client: Namespace,
    pub server: Namespace,
    pub listen: SocketAddr,
    pub dial: SocketAddr,
}

impl Ends {
    pub fn measure(&self, measure: Measure, duration: Duration) -> Result<f64> {
        let listener = self
            .server
            .run(|| TcpListener::bind(self.listen))?
            .could_not("listen")?;
        thread::scope(|scope| {
            let server = scope.spawn(|| pin().and_then(|()| serve(&listener, measure)));
            let rate = self
                .client
                .run(|| pin().and_then(|()| drive(self.dial, measure, duration)));
            // This fails the pending accept, which ends the server.
            SockRef::from(&listener)
                .shutdown(Shutdown::Both)
                .could_not("stop the server")?;
            let rate = rate?.could_not(format_args!("talk to {}", self.dial))?;
            finish(server).could_not("serve")?;
            Ok(rate)
        })
    }
}

/// Pins the calling thread to the last core that it may use.
fn pin() -> io::Result<()> {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread)?;
    let core = (0..CpuSet::count()).rfind(|&core| allowed.is_set(core) == Ok(true));
    let mut one = CpuSet::new();
    one.set(core.unwrap_or_default())?;
    Ok(sched_setaffinity(this_thread, &one)?)
}

fn serve(listener: &TcpListener, measure: Measure) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        let mut stream = match listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) if error.kind() == ErrorKind::InvalidInput => return Ok(()),
            Err(error) => return Err(error),
        };
        stream.set_read_timeout(Some(TIMEOUT))?;
        loop {
            match stream.read(&mut buffer) {
                Ok(0) => break,
                Ok(_) if measure == Measure::Throughput => {}
                Ok(_) => stream.write_all(b"!")?,
                Err(error) if error.kind() == ErrorKind::ConnectionReset => break,
                Err(error) => return Err(error),
            }
        }
    }
}

/// The connection ends with a reset. That leaves no TIME_WAIT, which would use up the client's
/// ports and measure the search for a free one.
fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    // This bounds connect too.
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket
        .connect(&address.into())
        .map_err(|error| match error.raw_os_error() {
            Some(libc::EINPROGRESS) => ErrorKind::TimedOut.into(),
            _ => error,
        })?;
    Ok(socket.into())
}

fn exchange(mut stream: &TcpStream) -> io::Result<()> {
    stream.write_all(b"?")?;
    stream.read_exact(&mut [0])
}

fn drive(address: SocketAddr, measure: Measure, duration: Duration) -> io::Result<f64> {
    let repeat = |work: &dyn Fn() -> io::Result<()>| {
        let (start, mut count) = (Instant::now(), 0.0);
        while start.elapsed() < duration {
            work()?;
            count += 1.0;
        }
        io::Result::Ok((start, count))
    };
    let (start, amount) = match measure {
        Measure::Exchanges => {
            let stream = connect(address)?;
            repeat(&|| exchange(&stream))?
        }
        Measure::Connections => repeat(&|| exchange(&connect(address)?))?,
        Measure::Throughput => {
            let (stream, chunk) = (connect(address)?, vec![0; CHUNK]);
            let (start, chunks) = repeat(&|| (&stream).write_all(&chunk))?;
            // The server closes once it has read everything, so only delivered bytes count.
            stream.shutdown(Shutdown::Write)?;
            (&stream).read_to_end(&mut Vec::new())?;
            (start, chunks * (CHUNK * 8) as f64)
        }
    };
    Ok(amount / start.elapsed().as_secs_f64())
}

/// The rates of two paths over many short turns, because a machine's speed wanders from one second
/// to the next.
pub fn connection_rates(paths: [&Ends; 2]) -> Result<[Series; 2]> {
    const ROUNDS: usize = 75;
    let mut rates = [Vec::new(), Vec::new()];
    for round in 0..ROUNDS {
        for turn in alternating(round) {
            rates[turn].push(paths[turn].measure(Measure::Connections, SLICE)?);
        }
    }
    Ok(rates.map(Series::from_iter))
}

/// The order of two contenders in a round. Neither always goes first.
pub fn alternating(round: usize) -> [usize; 2] {
    [round % 2, (round + 1) % 2]
}
