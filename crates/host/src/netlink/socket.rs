//! Requests and dumps on a netlink socket of any protocol.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{fmt, io, iter};

use netlink_packet_core::{
    Emitable, NLM_F_ACK, NLM_F_ACK_TLVS, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE,
    NLMSG_ERROR, NetlinkBuffer, NlaBuffer, NlasIterator,
};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};

use crate::Error;
use crate::error::Context;

const HEADER: usize = 16;
/// The kernel fills at most 32 KiB at a time, unless a single message is larger.
const BUFFER: usize = 64 * 1024;
const DUMP_ATTEMPTS: usize = 32;
const NLMSGERR_ATTR_MSG: u16 = 1;

/// A refusal, with the kernel's own explanation where it gave one.
#[derive(Debug)]
pub struct Fault {
    pub errno: Errno,
    explanation: Option<String>,
}

impl From<Errno> for Fault {
    fn from(errno: Errno) -> Self {
        Self {
            errno,
            explanation: None,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.errno.desc())?;
        match &self.explanation {
            Some(text) => write!(f, " ({text})"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Fault {}

pub struct Socket {
    socket: netlink_sys::Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

struct Answer {
    payloads: Vec<Vec<u8>>,
    /// The objects changed during the dump, so it may have missed some.
    interrupted: bool,
}

impl Socket {
    pub fn open(protocol: isize) -> Result<Self, Error> {
        let open = || -> io::Result<_> {
            let mut socket = netlink_sys::Socket::new(protocol)?;
            socket.bind_auto()?;
            socket.set_cap_ack(true)?;
            socket.set_ext_ack(true)?;
            // Has the kernel apply the filters of a dump.
            socket.set_netlink_get_strict_chk(true)?;
            Ok(socket)
        };
        Ok(Self {
            socket: open().to("open a netlink socket")?,
            sequence: 0,
            buffer: vec![0; BUFFER],
        })
    }

    pub fn subscribe(&self, group: u32) -> io::Result<()> {
        self.socket.add_membership(group)
    }

    /// Returns the payload of the reply, for the requests that have one.
    pub fn request(&mut self, kind: u16, flags: u16, payload: &[u8]) -> Result<Vec<u8>, Fault> {
        let mut answer = self.exchange(kind, flags | NLM_F_ACK, payload, |_| true)?;
        Ok(answer.payloads.pop().unwrap_or_default())
    }

    pub fn dump(&mut self, kind: u16, payload: &[u8]) -> Result<Vec<Vec<u8>>, Fault> {
        self.dump_where(kind, payload, |_| true)
    }

    /// For lists that may be too long to keep whole.
    pub fn dump_where(
        &mut self,
        kind: u16,
        payload: &[u8],
        keep: impl Fn(&[u8]) -> bool,
    ) -> Result<Vec<Vec<u8>>, Fault> {
        for _ in 0..DUMP_ATTEMPTS {
            let answer = self.exchange(kind, NLM_F_DUMP, payload, &keep)?;
            if !answer.interrupted {
                return Ok(answer.payloads);
            }
        }
        Err(Fault {
            errno: Errno::EAGAIN,
            explanation: Some("the list kept changing while it was read".into()),
        })
    }

    /// Blocks for one datagram.
    pub fn receive(&mut self) -> nix::Result<&[u8]> {
        loop {
            match recv(
                self.socket.as_raw_fd(),
                &mut self.buffer,
                MsgFlags::MSG_TRUNC,
            ) {
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno),
                Ok(length) if length <= self.buffer.len() => return Ok(&self.buffer[..length]),
                Ok(length) => {
                    self.buffer.resize(length, 0);
                    return Err(Errno::EMSGSIZE);
                }
            }
        }
    }

    fn exchange(
        &mut self,
        kind: u16,
        flags: u16,
        payload: &[u8],
        keep: impl Fn(&[u8]) -> bool,
    ) -> Result<Answer, Fault> {
        self.sequence = self.sequence.wrapping_add(1);
        let sequence = self.sequence;
        let mut request = [&[0; HEADER], payload].concat();
        let length = request.len() as u32;
        let mut header = NetlinkBuffer::new(&mut request);
        header.set_length(length);
        header.set_message_type(kind);
        header.set_flags(flags | NLM_F_REQUEST);
        header.set_sequence_number(sequence);
        send(self.socket.as_raw_fd(), &request, MsgFlags::empty())?;

        let mut answer = Answer {
            payloads: Vec::new(),
            interrupted: false,
        };
        // A dump must be read to its end, even after a loss, or the socket refuses the next one.
        let mut truncated = false;
        loop {
            let datagram = match self.receive() {
                Err(Errno::EMSGSIZE) if flags & NLM_F_DUMP == NLM_F_DUMP && !truncated => {
                    truncated = true;
                    answer.interrupted = true;
                    continue;
                }
                received => received?,
            };
            for message in messages(datagram).filter(|m| m.sequence_number() == sequence) {
                answer.interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
                match message.message_type() {
                    NLMSG_DONE | NLMSG_ERROR => return verdict(&message).map(|()| answer),
                    _ if keep(message.payload()) => {
                        answer.payloads.push(message.payload().to_vec())
                    }
                    _ => {}
                }
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(f)
    }
}

/// Reads the message that ends an answer.
fn verdict(message: &NetlinkBuffer<&[u8]>) -> Result<(), Fault> {
    let payload = message.payload();
    let code = payload.first_chunk().copied().map_or(0, i32::from_ne_bytes);
    if code >= 0 {
        return Ok(());
    }
    // An error repeats the request's header between the code and the attributes.
    let skip = match message.message_type() {
        NLMSG_ERROR => 4 + HEADER,
        _ => 4,
    };
    let explanation = attribute(payload, skip, NLMSGERR_ATTR_MSG)
        .filter(|_| message.flags() & NLM_F_ACK_TLVS != 0)
        .map(|text| String::from_utf8_lossy(text).trim_end_matches('\0').into());
    Err(Fault {
        errno: Errno::from_raw(-code),
        explanation,
    })
}

pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        let length = (message.length() as usize).next_multiple_of(4);
        datagram = datagram.get(length..).unwrap_or_default();
        Some(message)
    })
}

/// The attributes that follow `header` bytes of a payload.
pub fn attributes(payload: &[u8], header: usize) -> impl Iterator<Item = NlaBuffer<&[u8]>> {
    NlasIterator::new(payload.get(header..).unwrap_or_default()).map_while(Result::ok)
}

/// The value of the first attribute of a kind.
pub fn attribute(payload: &[u8], header: usize, kind: u16) -> Option<&[u8]> {
    let found = attributes(payload, header).find(|attribute| attribute.kind() == kind)?;
    let length = found.length().into();
    found.into_inner().get(4..length)
}

pub fn encode(message: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};
    use std::net::{IpAddr, Ipv4Addr};

    use nix::sched::{CloneFlags, unshare};

    use super::*;
    use crate::netlink::{Address, Link, Route, Rtnetlink};

    /// Dumps more addresses than the kernel sends ahead, and deletes one in each of the first
    /// `disturbed` attempts. The kernel resumes by position, so each of those misses another.
    /// Returns how many were deleted.
    fn dump_while_deleting(disturbed: u32) -> Result<u32, Fault> {
        let address = |number: u32| {
            let ip = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + number);
            Address::new(1, IpAddr::from(ip).into())
        };
        let dump = move || {
            unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root");
            let other = RefCell::new(Rtnetlink::open().unwrap());
            (0..2000).for_each(|it| other.borrow_mut().add_address(&address(it)).unwrap());
            let (deleted, is_due) = (Cell::new(0), Cell::new(true));
            let mut socket = Socket::open(netlink_sys::protocols::NETLINK_ROUTE).unwrap();
            let delete_first = |payload: &[u8]| {
                let is_last = Address::parse(payload).unwrap().net == address(1999).net;
                if is_due.replace(is_last) && deleted.get() < disturbed {
                    let first = address(deleted.get());
                    other.borrow_mut().delete_address(&first).unwrap();
                    deleted.set(deleted.get() + 1);
                }
                true
            };
            let found = socket.dump_where(libc::RTM_GETADDR, &[0; 8], delete_first)?;
            let found = found.iter().map(|it| Address::parse(it).unwrap().net);
            assert!(found.eq((deleted.get()..2000).map(|it| address(it).net)));
            Ok(deleted.get())
        };
        std::thread::spawn(dump).join().unwrap()
    }

    #[test]
    fn a_dump_that_is_interrupted_is_made_again() {
        assert_eq!(dump_while_deleting(3).unwrap(), 3);
        let fault = dump_while_deleting(u32::MAX).unwrap_err();
        assert!(fault.to_string().contains("kept changing"), "{fault}");
    }

    #[test]
    fn no_damage_to_the_kernels_answers_is_fatal() {
        let mut socket = Socket::open(netlink_sys::protocols::NETLINK_ROUTE).unwrap();
        let mut read = 0;
        for (kind, header) in [
            (libc::RTM_GETLINK, 16),
            (libc::RTM_GETADDR, 8),
            (libc::RTM_GETROUTE, 12),
        ] {
            let sample = socket.dump(kind, &vec![0; header]).unwrap().swap_remove(0);
            for bytes in seine_damage::bytes(&sample, 2000) {
                messages(&bytes).for_each(|message| drop(verdict(&message)));
                let parsed = [
                    Link::parse(&bytes).is_some(),
                    Address::parse(&bytes).is_some(),
                    Route::parse(&bytes).is_some(),
                ];
                read += usize::from(parsed.contains(&true));
            }
        }
        assert!(read > 1000, "{read}");
    }
}
