//! The little OpenFlow that the agent speaks itself: reading the switch needs no child process, and
//! no parsing of text. It is version 1.3, whose statistics have fixed places.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use crate::install::Listed;
use crate::openflow::{Cookie, GroupId, Table};
use crate::pipeline::table;

const TIMEOUT: Duration = Duration::from_secs(30);
const VERSION: u8 = 4;
const ANY: [u8; 4] = [0xff; 4];
const ALL_TABLES: u8 = 0xff;
const ALL_GROUPS: u32 = 0xffff_fffc;
const MATCH_ALL: [u8; 8] = [0, 1, 0, 4, 0, 0, 0, 0];
/// After an action's type and length: Nicira's vendor id, and the subtype of `note`.
const NOTE: [u8; 6] = [0, 0, 0x23, 0x20, 0, 8];

mod message {
    pub const HELLO: u8 = 0;
    pub const ERROR: u8 = 1;
    pub const FLOW_MOD: u8 = 14;
    pub const MULTIPART_REQUEST: u8 = 18;
    pub const MULTIPART_REPLY: u8 = 19;
    pub const BARRIER_REQUEST: u8 = 20;
    pub const BARRIER_REPLY: u8 = 21;
}

#[derive(Clone, Copy)]
enum Listing {
    Flows = 1,
    Tables = 3,
    Groups = 6,
    Meters = 9,
}

#[derive(Clone, Copy)]
pub enum Selection {
    All,
    Table(Table),
    Kind(seine_model::Kind),
}

/// For one job. The switch hangs up on a connection that stays silent.
pub struct Wire(UnixStream);

impl Wire {
    pub fn connect(path: &Path) -> io::Result<Self> {
        let mut wire = Self(crate::daemon::connect(path, TIMEOUT)?);
        wire.send(message::HELLO, &[])?;
        Ok(wire)
    }

    pub fn barrier(&mut self) -> io::Result<()> {
        self.send(message::BARRIER_REQUEST, &[])?;
        self.receive(message::BARRIER_REPLY).map(drop)
    }

    /// Deletes a flow that does not exist. Any flow change starts a round of revalidation.
    pub fn poke(&mut self) -> io::Result<()> {
        const DELETE_STRICT: u8 = 4;
        let (cookie_and_mask, timeouts, priority) = ([0; 16], [0; 4], [0xff; 2]);
        let (buffer, port, group, flags) = (ANY, ANY, ANY, [0; 4]);
        let command = [table::LEDGER.0, DELETE_STRICT];
        let head = [&cookie_and_mask[..], &command, &timeouts, &priority].concat();
        let tail = [buffer, port, group, flags].concat();
        self.send(message::FLOW_MOD, &[&head, &tail, &MATCH_ALL])
    }

    pub fn flows(&mut self, selection: Selection) -> io::Result<Vec<Listed>> {
        let (table, cookie, mask) = match selection {
            Selection::All => (ALL_TABLES, 0, 0),
            Selection::Table(table) => (table.0, 0, 0),
            Selection::Kind(kind) => (ALL_TABLES, Cookie::first(kind).0, Cookie::KIND_MASK),
        };
        let place = [[table, 0, 0, 0], ANY, ANY, [0; 4]].concat();
        let (cookie, mask) = (cookie.to_be_bytes(), mask.to_be_bytes());
        let request = [&place[..], &cookie, &mask, &MATCH_ALL].concat();
        self.list(Listing::Flows, &request, |all| length_at(all, 0), flow)
    }

    pub fn flow_counts(&mut self) -> io::Result<BTreeMap<Table, u32>> {
        let count = |it: &[u8]| Some((Table(*it.first()?), u32::from_be_bytes(at(it, 4)?)));
        self.list(Listing::Tables, &[], |_| Some(24), count)
    }

    pub fn groups(&mut self) -> io::Result<BTreeSet<GroupId>> {
        let request = [ALL_GROUPS.to_be_bytes(), [0; 4]].concat();
        let id = |it: &[u8]| Some(GroupId(u32::from_be_bytes(at(it, 4)?)));
        self.list(Listing::Groups, &request, |all| length_at(all, 0), id)
    }

    /// The packets that each meter's first band has dropped.
    pub fn meters(&mut self) -> io::Result<BTreeMap<u32, u64>> {
        let meter = |it: &[u8]| {
            let dropped = at(it, 40).map_or(0, u64::from_be_bytes);
            Some((u32::from_be_bytes(at(it, 0)?), dropped))
        };
        let request = [ANY, [0; 4]].concat();
        self.list(Listing::Meters, &request, |all| length_at(all, 4), meter)
    }

    fn list<T, C: FromIterator<T>>(
        &mut self,
        listing: Listing,
        request: &[u8],
        length: impl Fn(&[u8]) -> Option<usize>,
        decode: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<C> {
        let header = [0, listing as u8, 0, 0, 0, 0, 0, 0];
        self.send(message::MULTIPART_REQUEST, &[&header, request])?;
        let mut items = Vec::new();
        loop {
            let reply = self.receive(message::MULTIPART_REPLY)?;
            let (header, mut rest) = reply.split_first_chunk::<8>().ok_or_else(malformed)?;
            while !rest.is_empty() {
                let split = length(rest).and_then(|length| rest.split_at_checked(length));
                let (item, others) = split.ok_or_else(malformed)?;
                items.push(decode(item).ok_or_else(malformed)?);
                rest = others;
            }
            let more_follow = header[3] & 1 != 0;
            if !more_follow {
                return Ok(items.into_iter().collect());
            }
        }
    }

    fn send(&mut self, kind: u8, body: &[&[u8]]) -> io::Result<()> {
        let body = body.concat();
        let [high, low] = (8 + body.len() as u16).to_be_bytes();
        let header = [VERSION, kind, high, low, 0, 0, 0, 0];
        self.0.write_all(&[&header[..], &body].concat())
    }

    fn receive(&mut self, wanted: u8) -> io::Result<Vec<u8>> {
        loop {
            let mut header = [0; 8];
            self.0.read_exact(&mut header)?;
            let length = length_at(&header, 2).and_then(|length| length.checked_sub(8));
            let mut body = vec![0; length.ok_or_else(malformed)?];
            self.0.read_exact(&mut body)?;
            if header[1] == wanted {
                return Ok(body);
            }
            if header[1] == message::ERROR {
                let [kind, code] = [0, 2].map(|offset| length_at(&body, offset).unwrap_or(0));
                let text = format!("OpenFlow error of type {kind}, code {code}");
                return Err(io::Error::other(text));
            }
        }
    }
}

fn flow(bytes: &[u8]) -> Option<Listed> {
    let table = Table(*bytes.get(2)?);
    let instructions = bytes.get(48 + length_at(bytes, 50)?.next_multiple_of(8)..)?;
    let is_note = table == table::LEDGER && at(instructions, 12) == Some(NOTE);
    Some(Listed {
        table,
        priority: u16::from_be_bytes(at(bytes, 12)?),
        expires: at(bytes, 14)? != [0; 4],
        cookie: Cookie(u64::from_be_bytes(at(bytes, 24)?)),
        packets: u64::from_be_bytes(at(bytes, 32)?),
        bytes: u64::from_be_bytes(at(bytes, 40)?),
        note: match is_note {
            true => instructions.get(18..)?.to_vec(),
            false => Vec::new(),
        },
    })
}

fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn length_at(bytes: &[u8], offset: usize) -> Option<usize> {
    at(bytes, offset).map(|it| u16::from_be_bytes(it).into())
}

fn malformed() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a malformed OpenFlow message")
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;

    use super::*;

    /// Has all of `reply` to read, and then the end.
    fn answered_with(reply: &[u8]) -> (Wire, UnixStream) {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(reply).unwrap();
        theirs.shutdown(Shutdown::Write).unwrap();
        (Wire(ours), theirs)
    }

    #[test]
    fn a_damaged_reply_is_an_error_or_lists_no_more_than_it_holds() {
        let header = [VERSION, message::MULTIPART_REPLY, 0, 96];
        let statistics = [&[0, 80, table::LEDGER.0][..], &[0; 45]].concat();
        let note = [&[0; 12][..], &NOTE, b"a note"].concat();
        let sample = [&header[..], &[0; 12], &statistics, &MATCH_ALL, &note].concat();
        let listed = answered_with(&sample).0.flows(Selection::All).unwrap();
        assert_eq!(listed[0].note, b"a note");
        for bytes in seine_damage::bytes(&sample, 2000) {
            let reply = || answered_with(&bytes);
            let counts = [
                reply().0.flows(Selection::All).map(|it| it.len()),
                reply().0.flow_counts().map(|it| it.len()),
                reply().0.groups().map(|it| it.len()),
                reply().0.meters().map(|it| it.len()),
            ];
            assert!(counts.into_iter().flatten().all(|it| 4 * it < bytes.len()));
        }
    }
}
