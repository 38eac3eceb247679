//! What the switch leaves to the agent: logs, sightings, refusals and neighbour advertisements.
//!
//! [`crate::render::trap`] has the flows. No allowed packet waits for any of it.

mod answer;
mod notes;

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::libc::ETH_P_ALL;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{LinkAddr, bind, setsockopt, sockopt};
use seine_datapath::{Event, Events};
use seine_model::wiring::{AGENT_DUCT, GATEWAY_MAC};
use seine_model::{MacAddr, WriteError};
use socket2::{Domain, Socket, Type};

use self::answer::Packet;
use self::notes::Notes;
use crate::daemon::Error;
use crate::edge::mac_number;
use crate::pipeline::subject_of;
use crate::render::policy::Numbers;
use crate::render::trap::{self, Errand};

/// Events that wait for their reader.
const BACKLOG: usize = 8192;
const SOCKET_BUFFER: usize = 8 << 20;

pub struct Errands {
    notes: Notes,
    events: Arc<Mutex<Receiver<Event>>>,
    listener: Option<Listener>,
}

struct Listener {
    link: usize,
    /// Closing it ends the thread.
    running: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Errands {
    pub fn new(numbers: Numbers) -> Self {
        let (events, receiver) = mpsc::sync_channel(BACKLOG);
        Self {
            notes: Notes::new(numbers, events),
            events: Arc::new(Mutex::new(receiver)),
            listener: None,
        }
    }

    /// Starts to read the agent's duct, unless it does. Call it in the Node's network namespace.
    pub fn listen(&mut self) -> Result<(), Error> {
        let listened = self.try_to_listen();
        listened.map_err(Error::failed_to(format_args!("read {}", AGENT_DUCT.far)))
    }

    fn try_to_listen(&mut self) -> io::Result<()> {
        let mut links =
            nix::ifaddrs::getifaddrs()?.filter(|it| it.interface_name == AGENT_DUCT.far);
        let link = links.find_map(|it| it.address?.as_link_addr().copied());
        let link = link.ok_or(io::ErrorKind::NotFound)?;
        if (self.listener.as_ref()).is_some_and(|it| it.link == link.ifindex()) {
            return Ok(());
        }
        let socket = open(&link)?;
        let (running, ended) = UnixStream::pair()?;
        let mut notes = self.notes.clone();
        let thread = thread::Builder::new().name("ovs-errands".into());
        self.listener = Some(Listener {
            link: link.ifindex(),
            running,
            thread: Some(thread.spawn(move || serve(&socket, &ended, &mut notes))?),
        });
        Ok(())
    }

    pub fn events(&self) -> impl Events + use<> {
        Reader(self.events.clone())
    }

    pub fn lost(&self) -> u64 {
        self.notes.unlogged()
    }

    pub fn unseen(&self) -> u64 {
        self.notes.unseen()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.running.shutdown(std::net::Shutdown::Both).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

fn open(link: &LinkAddr) -> io::Result<Socket> {
    let every_protocol = i32::from((ETH_P_ALL as u16).to_be());
    let socket = Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol.into()))?;
    socket.set_nonblocking(true)?;
    setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER)?;
    bind(socket.as_raw_fd(), link)?;
    // Until it was bound it heard every link, and a Pod could have sent what looks like an errand.
    let mut frame = [0; 1];
    while (&socket).read(&mut frame).is_ok() {}
    Ok(socket)
}

fn serve(mut socket: &Socket, ended: &UnixStream, notes: &mut Notes) {
    let mut frame = [0; trap::COPIED as usize];
    loop {
        let mut both = [socket.as_fd(), ended.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        if poll(&mut both, PollTimeout::NONE).is_ok() && both[1].any() != Some(false) {
            return;
        }
        let Ok(length) = socket.read(&mut frame) else {
            continue;
        };
        if let Some(answer) = run(&frame[..length], notes)
            && let Err(error) = socket.send(&answer)
        {
            tracing::debug!(%error, "cannot answer a packet");
        }
    }
}

/// Returns the frame to send back.
fn run(frame: &[u8], notes: &mut Notes) -> Option<Vec<u8>> {
    let (destination, rest) = frame.split_first_chunk::<6>()?;
    let (source, rest) = rest.split_first_chunk::<6>()?;
    let (ethertype, rest) = rest.split_first_chunk::<2>()?;
    let number = |mac: &[u8; 6]| u128::from(mac_number(MacAddr(*mac)));
    let errand = trap::ERRAND.read(number(source));
    let errand = Errand::ALL.into_iter().find(|it| *it as u128 == errand)?;
    let packet = Packet::read(rest)?;
    let subject = || {
        let [_, subject @ ..] = *source;
        subject_of(subject)
    };

    let (to, answer) = match errand {
        Errand::Log => {
            notes.log(&packet, number(destination), subject()?);
            return None;
        }
        Errand::Served => {
            notes.expect(&packet);
            return None;
        }
        Errand::Seen => {
            notes.sight(&packet, number(source), number(destination));
            return None;
        }
        Errand::Refuse => (*destination, packet.refuse()?),
        Errand::Prohibit => (*destination, packet.prohibit()?),
        Errand::Advertise => (subject()?.pod_mac().0, packet.advertise(false)?),
        Errand::AdvertiseRouter => (subject()?.pod_mac().0, packet.advertise(true)?),
    };
    let from = GATEWAY_MAC.0;
    Some([&to[..], &from, ethertype, &answer].concat())
}

struct Reader(Arc<Mutex<Receiver<Event>>>);

impl Events for Reader {
    fn receive(&mut self, patience: Duration) -> Result<Vec<Event>, WriteError> {
        let events = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match events.recv_timeout(patience) {
            Ok(first) => Ok([first].into_iter().chain(events.try_iter()).collect()),
            Err(mpsc::RecvTimeoutError::Timeout) => Ok(Vec::new()),
            Err(closed) => Err(closed.into()),
        }
    }
}
