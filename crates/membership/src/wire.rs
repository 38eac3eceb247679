//! The bytes of a datagram: a version, a nonce, and a message under ChaCha20-Poly1305.
//! Numbers are big-endian.

use std::net::IpAddr;

use ring::aead::{Aad, MAX_TAG_LEN, NONCE_LEN, Nonce};

use crate::keys::Key;
use crate::plan::NodeId;
use crate::roster::{Claim, Health};

/// It fits the smallest IPv6 MTU.
pub const MAX_DATAGRAM: usize = 1200;
pub const MAX_PARTS: usize = (MAX_DATAGRAM - SHORTEST) / LONGEST_PART;

const VERSION: u8 = 1;
const CLEAR: usize = 1 + NONCE_LEN;
const HEADER: usize = 7 * size_of::<u64>();
const SHORTEST: usize = CLEAR + HEADER + MAX_TAG_LEN;
const LONGEST_PART: usize = 18;

/// A moment in the life of one agent, which only that agent can interpret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// Never zero.
    pub session: u64,
    pub millis: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub from: NodeId,
    pub to: NodeId,
    /// Counts all that the session has sent.
    pub sequence: u64,
    pub stamp: Stamp,
    /// The receiver's latest stamp. A greeting has none.
    pub echo: Option<Stamp>,
    pub parts: Vec<Part>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Ping,
    Pong,
    /// Ping this Node, and vouch for it if it answers.
    Ask(NodeId),
    Vouch(NodeId),
    Rumour(NodeId, Claim),
    /// The sender has seen this itself, and the receiver has addresses to take.
    Verdict(NodeId, Claim),
    /// Of the sender's claims. If the receiver's differ, it sends them and a `Compare`.
    Digest(u64),
    /// As `Digest`, but answered by claims alone.
    Compare(u64),
    Handover(Step, IpAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// From a holder to the Node that it takes for the owner.
    Offer,
    /// The owner agrees.
    Accept,
    /// The holder's kernel no longer has the address.
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    Malformed,
    Unauthentic,
}

impl Message {
    pub fn seal(&self, key: &Key) -> Vec<u8> {
        // Sessions are random, so each counts up from a point far from any other's.
        let nonce = (u128::from(self.stamp.session) << 32).wrapping_add(self.sequence.into());
        let [_, _, _, _, nonce @ ..] = nonce.to_be_bytes();
        let mut bytes = Vec::with_capacity(SHORTEST + self.parts.len() * LONGEST_PART);
        bytes.push(VERSION);
        bytes.extend(nonce);
        for number in [
            self.from.0,
            self.to.0,
            self.sequence,
            self.stamp.session,
            self.stamp.millis,
            self.echo.map_or(0, |echo| echo.session),
            self.echo.map_or(0, |echo| echo.millis),
        ] {
            bytes.extend(number.to_be_bytes());
        }
        self.parts.iter().for_each(|part| part.write(&mut bytes));
        let (nonce, cipher) = (Nonce::assume_unique_for_key(nonce), key.cipher());
        let tag =
            cipher.seal_in_place_separate_tag(nonce, Aad::from([VERSION]), &mut bytes[CLEAR..]);
        bytes.extend(tag.expect("a datagram is short enough to seal").as_ref());
        bytes
    }

    /// Also returns the key that it was sealed with.
    pub fn open<'a>(
        datagram: &[u8],
        keys: impl IntoIterator<Item = &'a Key>,
    ) -> Result<(Self, &'a Key), Unreadable> {
        let mut sealed = Reader(datagram);
        let fits = (SHORTEST..=MAX_DATAGRAM).contains(&datagram.len());
        let (true, Some([VERSION]), Some(nonce)) = (fits, sealed.bytes(), sealed.bytes()) else {
            return Err(Unreadable::Malformed);
        };
        for key in keys {
            let (nonce, mut copy) = (Nonce::assume_unique_for_key(nonce), sealed.0.to_vec());
            if let Ok(plain) = key
                .cipher()
                .open_in_place(nonce, Aad::from([VERSION]), &mut copy)
            {
                return Ok((Reader(plain).message().ok_or(Unreadable::Malformed)?, key));
            }
        }
        Err(Unreadable::Unauthentic)
    }
}

impl Part {
    fn write(self, bytes: &mut Vec<u8>) {
        let (tag, number) = match self {
            Self::Ping => (0, None),
            Self::Pong => (1, None),
            Self::Ask(node) => (2, Some(node.0)),
            Self::Vouch(node) => (3, Some(node.0)),
            Self::Rumour(node, _) => (4, Some(node.0)),
            Self::Verdict(node, _) => (5, Some(node.0)),
            Self::Digest(digest) => (6, Some(digest)),
            Self::Compare(digest) => (7, Some(digest)),
            Self::Handover(Step::Offer, _) => (8, None),
            Self::Handover(Step::Accept, _) => (9, None),
            Self::Handover(Step::Done, _) => (10, None),
        };
        bytes.push(tag);
        bytes.extend(number.into_iter().flat_map(u64::to_be_bytes));
        match self {
            Self::Rumour(_, claim) | Self::Verdict(_, claim) => {
                bytes.extend(claim.incarnation.to_be_bytes());
                bytes.push(claim.health as u8);
            }
            Self::Handover(_, IpAddr::V4(ip)) => bytes.extend([4].into_iter().chain(ip.octets())),
            Self::Handover(_, IpAddr::V6(ip)) => bytes.extend([6].into_iter().chain(ip.octets())),
            _ => {}
        }
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    fn number(&mut self) -> Option<u64> {
        self.bytes().map(u64::from_be_bytes)
    }

    fn node(&mut self) -> Option<NodeId> {
        self.number().map(NodeId)
    }

    fn stamp(&mut self) -> Option<Stamp> {
        let (session, millis) = (self.number()?, self.number()?);
        Some(Stamp { session, millis })
    }

    fn claim(&mut self) -> Option<Claim> {
        let (incarnation, [health]) = (self.number()?, self.bytes()?);
        let all = [Health::Alive, Health::Lapsed, Health::Gone];
        let health = all.into_iter().find(|it| *it as u8 == health)?;
        Some(Claim {
            incarnation,
            health,
        })
    }

    fn address(&mut self) -> Option<IpAddr> {
        match self.bytes()? {
            [4] => self.bytes::<4>().map(IpAddr::from),
            [6] => self.bytes::<16>().map(IpAddr::from),
            _ => None,
        }
    }

    fn part(&mut self) -> Option<Part> {
        Some(match self.bytes()? {
            [0] => Part::Ping,
            [1] => Part::Pong,
            [2] => Part::Ask(self.node()?),
            [3] => Part::Vouch(self.node()?),
            [4] => Part::Rumour(self.node()?, self.claim()?),
            [5] => Part::Verdict(self.node()?, self.claim()?),
            [6] => Part::Digest(self.number()?),
            [7] => Part::Compare(self.number()?),
            [8] => Part::Handover(Step::Offer, self.address()?),
            [9] => Part::Handover(Step::Accept, self.address()?),
            [10] => Part::Handover(Step::Done, self.address()?),
            _ => return None,
        })
    }

    fn message(mut self) -> Option<Message> {
        let mut message = Message {
            from: self.node()?,
            to: self.node()?,
            sequence: self.number()?,
            stamp: self.stamp()?,
            echo: Some(self.stamp()?).filter(|echo| echo.session != 0),
            parts: Vec::new(),
        };
        while !self.0.is_empty() {
            message.parts.push(self.part()?);
        }
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key() -> Key {
        Key::try_from("A".repeat(43) + "=").unwrap()
    }

    fn message(parts: Vec<Part>) -> Message {
        let stamp = |session| Stamp { session, millis: 9 };
        Message {
            from: NodeId(1),
            to: NodeId(2),
            sequence: 3,
            stamp: stamp(u64::MAX),
            echo: Some(stamp(4)),
            parts,
        }
    }

    #[test]
    fn a_datagram_full_of_any_part_fits_and_reads_back() {
        let (node, incarnation) = (NodeId(7), u64::MAX);
        let claim = |health| Claim {
            incarnation,
            health,
        };
        for part in [
            Part::Ping,
            Part::Pong,
            Part::Ask(node),
            Part::Vouch(node),
            Part::Rumour(node, claim(Health::Alive)),
            Part::Rumour(node, claim(Health::Lapsed)),
            Part::Verdict(node, claim(Health::Gone)),
            Part::Digest(5),
            Part::Compare(6),
            Part::Handover(Step::Offer, [1; 4].into()),
            Part::Handover(Step::Accept, [2u8; 16].into()),
            Part::Handover(Step::Done, [3; 4].into()),
        ] {
            let (message, key) = (message(vec![part; MAX_PARTS]), key());
            assert_eq!(
                Message::open(&message.seal(&key), [&key]),
                Ok((message, &key))
            );
        }
    }

    #[test]
    fn every_flipped_bit_and_every_truncation_is_refused() {
        let key = key();
        let datagram = message(vec![Part::Ping, Part::Digest(1)]).seal(&key);
        for bit in 0..datagram.len() * 8 {
            let mut altered = datagram.clone();
            altered[bit / 8] ^= 1 << (bit % 8);
            assert!(Message::open(&altered, [&key]).is_err());
            assert!(Message::open(&datagram[..bit / 8], [&key]).is_err());
        }
    }

    #[test]
    fn an_unknown_or_unfinished_part_spoils_the_message() {
        let read = |part: &[u8]| Reader(&[&[1; HEADER], part].concat()).message();
        assert!(read(&[8, 4, 1, 1, 1, 1]).is_some());
        for part in [&[11][..], &[8, 4, 1], &[8, 5, 1, 1, 1, 1], &[4; 18]] {
            assert_eq!(read(part), None);
        }
    }

    #[test]
    fn any_content_under_a_right_key_is_refused_or_reads_back() {
        let (key, mut sample) = (key(), vec![1; HEADER]);
        let handover = Part::Handover(Step::Accept, [2u8; 16].into());
        [Part::Ping, Part::Ask(NodeId(7)), Part::Digest(5), handover]
            .into_iter()
            .for_each(|part| part.write(&mut sample));
        let mut read = 0;
        for bytes in seine_damage::bytes(&sample, 5000) {
            assert!(Message::open(&bytes, [&key]).is_err());
            if let Some(message) = Reader(&bytes)
                .message()
                .filter(|it| it.parts.len() <= MAX_PARTS)
            {
                assert_eq!(
                    Message::open(&message.seal(&key), [&key]),
                    Ok((message, &key))
                );
                read += 1;
            }
        }
        assert!(read > 500, "{read}");
    }
}
