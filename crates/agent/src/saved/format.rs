//! The bytes of a saved view. Numbers are big-endian.
//!
//! | Bytes | Hold |
//! |---|---|
//! | 8 | [`MAGIC`] |
//! | 4 | The format |
//! | 4 | The CRC-32 of all that follows |
//! | 4 | The length of the Node's name |
//! | | The name, and then a snapshot as the controller would send it |

use std::io;

use prost::Message;
use seine_api::protocol::{Batch, Malformed, wire};
use seine_model::policy::View;

use crate::file::checksum;

const MAGIC: [u8; 8] = *b"SEINEVW\n";
const FORMAT: u32 = 1;

/// Why the saved view cannot stand in for the controller's. Each completes "the saved view ...".
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("does not exist")]
    Missing,
    #[error("cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("is damaged or cut short")]
    Damaged,
    #[error("has format {0}, and this release reads format {FORMAT}")]
    Format(u32),
    #[error("is that of Node {0:?}")]
    Foreign(String),
    #[error("is from another release: {0}")]
    Malformed(Malformed),
    #[error("may be older than the policies in the kernel")]
    Stale,
}

pub fn encode(node: &str, view: &View) -> Vec<u8> {
    let mut body = Vec::from((node.len() as u32).to_be_bytes());
    body.extend(node.as_bytes());
    body.extend(wire::Batch::from(view).encode_to_vec());
    let checksum = checksum(&body).to_be_bytes();
    [&MAGIC[..], &FORMAT.to_be_bytes(), &checksum, &body].concat()
}

pub fn decode(node: &str, bytes: &[u8]) -> Result<View, Unusable> {
    let (format, rest) = number(bytes.strip_prefix(&MAGIC).ok_or(Unusable::Damaged)?)?;
    if format != FORMAT {
        return Err(Unusable::Format(format));
    }
    let (expected, body) = number(rest)?;
    if checksum(body) != expected {
        return Err(Unusable::Damaged);
    }
    let (length, rest) = number(body)?;
    let parts = rest.split_at_checked(length as usize);
    let (name, batch) = parts.ok_or(Unusable::Damaged)?;
    if name != node.as_bytes() {
        return Err(Unusable::Foreign(String::from_utf8_lossy(name).into()));
    }
    let batch = wire::Batch::decode(batch).map_err(|_| Unusable::Damaged)?;
    match batch.try_into().map_err(Unusable::Malformed)? {
        Batch::Snapshot(view) => Ok(view),
        Batch::Delta(_) => Err(Unusable::Damaged),
    }
}

fn number(bytes: &[u8]) -> Result<(u32, &[u8]), Unusable> {
    let (number, rest) = bytes.split_first_chunk().ok_or(Unusable::Damaged)?;
    Ok((u32::from_be_bytes(*number), rest))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::samples;

    const FORMAT_1: &[u8] = include_bytes!("fixtures/policy-format-1.view");

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        assert_eq!(decode("node1", FORMAT_1).unwrap(), samples::view());
        assert_eq!(encode("node1", &samples::view()), FORMAT_1);
    }

    #[test]
    fn a_file_that_is_cut_or_changed_anywhere_is_refused() {
        for at in 0..FORMAT_1.len() {
            let cut = decode("node1", &FORMAT_1[..at]);
            assert!(matches!(cut, Err(Unusable::Damaged)), "{at}");
            let mut changed = FORMAT_1.to_vec();
            changed[at] ^= 1;
            assert!(decode("node1", &changed).is_err(), "{at}");
        }
    }

    #[test]
    fn another_nodes_file_and_a_newer_format_are_refused_by_name() {
        let foreign = decode("node2", FORMAT_1).unwrap_err();
        assert_eq!(foreign.to_string(), r#"is that of Node "node1""#);
        let newer = decode("node1", b"SEINEVW\n\0\0\0\x02anything").unwrap_err();
        assert!(matches!(newer, Unusable::Format(2)));
    }

    #[test]
    fn damage_under_a_right_checksum_is_refused_or_gives_a_whole_view() {
        let (head, body) = FORMAT_1.split_at(MAGIC.len() + 8);
        for body in seine_damage::bytes(body, 2000) {
            let file = [
                &head[..MAGIC.len() + 4],
                &checksum(&body).to_be_bytes(),
                &body,
            ]
            .concat();
            if let Ok(view) = decode("node1", &file) {
                assert_eq!(decode("node1", &encode("node1", &view)).unwrap(), view);
            }
        }
    }
}
