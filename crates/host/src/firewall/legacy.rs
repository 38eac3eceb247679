//! Reads the FORWARD chain of iptables-legacy, without a child process or the xtables lock.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use seine_model::Family;

use crate::Error;
use crate::error::Context;

// From linux/netfilter_ipv4/ip_tables.h. IPv6 differs only in the size of an entry.
const SO_GET_INFO: libc::c_int = 64;
const SO_GET_ENTRIES: libc::c_int = 65;
/// `struct ipt_getinfo`: its size, and where three of its fields are.
const INFO: usize = 84;
const INFO_FORWARD_START: usize = 44;
const INFO_FORWARD_POLICY: usize = 64;
const INFO_TABLE_SIZE: usize = 80;
/// `struct ipt_get_entries`: its size without the entries, and where its `size` is.
const ENTRIES: usize = 40;
const ENTRIES_TABLE_SIZE: usize = 32;
/// Where the verdict is in `struct xt_standard_target`.
const TARGET_VERDICT: usize = 32;
const VERDICT_DROP: u32 = (-libc::NF_DROP - 1).cast_unsigned();

const TABLE: &str = "filter";
const ATTEMPTS: usize = 8;

pub struct Chain {
    pub drops_by_default: bool,
    /// As the kernel encodes them.
    pub rules: Vec<u8>,
}

struct Abi {
    table_names: &'static str,
    domain: AddressFamily,
    level: libc::c_int,
    /// The size of `struct ipt_entry` or `struct ip6t_entry`.
    entry: usize,
}

const V4: Abi = Abi {
    table_names: "/proc/thread-self/net/ip_tables_names",
    domain: AddressFamily::Inet,
    level: libc::SOL_IP,
    entry: 112,
};
const V6: Abi = Abi {
    table_names: "/proc/thread-self/net/ip6_tables_names",
    domain: AddressFamily::Inet6,
    level: libc::SOL_IPV6,
    entry: 168,
};

/// `None` where the filter table is not loaded. Asking the kernel for it would load it.
pub fn forward_chain(family: Family) -> Result<Option<Chain>, Error> {
    let abi = match family {
        Family::V4 => V4,
        Family::V6 => V6,
    };
    let names = match fs::read_to_string(abi.table_names) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        names => names.to(format_args!("read {}", abi.table_names))?,
    };
    if !names.lines().any(|name| name == TABLE) {
        return Ok(None);
    }
    let socket = match socket(abi.domain, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None) {
        Err(Errno::EAFNOSUPPORT) => return Ok(None),
        socket => socket.to("open a socket")?,
    };
    // `EAGAIN` says that the table was replaced between the two calls.
    let mut attempts = (0..ATTEMPTS).map(|_| read(&socket, &abi));
    let chain = attempts.find(|chain| !matches!(chain, Err(Errno::EAGAIN)));
    let chain = chain.unwrap_or(Err(Errno::EAGAIN)).map(Some);
    chain.to(format_args!("read iptables-legacy's {family} filter table"))
}

fn read(socket: &OwnedFd, abi: &Abi) -> nix::Result<Chain> {
    let info = get(socket, abi, SO_GET_INFO, vec![0; INFO])?;
    let size = word(&info, INFO_TABLE_SIZE)?;
    let start = ENTRIES + word(&info, INFO_FORWARD_START)? as usize;
    let policy = ENTRIES + word(&info, INFO_FORWARD_POLICY)? as usize;

    let mut request = vec![0; ENTRIES + size as usize];
    request[ENTRIES_TABLE_SIZE..][..4].copy_from_slice(&size.to_ne_bytes());
    let table = get(socket, abi, SO_GET_ENTRIES, request)?;
    Ok(Chain {
        drops_by_default: word(&table, policy + abi.entry + TARGET_VERDICT)? == VERDICT_DROP,
        rules: table.get(start..policy).ok_or(Errno::EBADMSG)?.to_vec(),
    })
}

/// Both requests start with the table's name, and are answered in place.
fn get(
    socket: &OwnedFd,
    abi: &Abi,
    option: libc::c_int,
    mut buffer: Vec<u8>,
) -> nix::Result<Vec<u8>> {
    buffer[..TABLE.len()].copy_from_slice(TABLE.as_bytes());
    let mut length = buffer.len() as libc::socklen_t;
    let pointer = buffer.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `buffer`.
    let result =
        unsafe { libc::getsockopt(socket.as_raw_fd(), abi.level, option, pointer, &mut length) };
    Errno::result(result).map(|_| buffer)
}

fn word(bytes: &[u8], offset: usize) -> nix::Result<u32> {
    let word = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    word.copied().map(u32::from_ne_bytes).ok_or(Errno::EBADMSG)
}
