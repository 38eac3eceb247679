//! Accepts the gateway's traffic in iptables' FORWARD chain, where that drops by default.
//!
//! A packet must be accepted by every table, so an accept in our own could not do this.

use std::ffi::CStr;

use seine_model::{Family, InterfaceName, NodeNetwork};

use super::nftables::{Nftables, TableId};
use super::{legacy, program};
use crate::Error;
use crate::mode::Mode;

const CHAIN: &str = "FORWARD";
/// Starts the comment of our rules. The rest of the comment says all there is to the rule.
const COMMENT: &str = "seine: accept ";
const LOCK_WAIT_SECONDS: &str = "5";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Nft,
    Legacy,
}

impl Backend {
    fn program(self, family: Family) -> &'static str {
        match (self, family) {
            (Self::Nft, Family::V4) => "iptables-nft",
            (Self::Nft, Family::V6) => "ip6tables-nft",
            (Self::Legacy, Family::V4) => "iptables-legacy",
            (Self::Legacy, Family::V6) => "ip6tables-legacy",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Accept {
    From(InterfaceName),
    To(InterfaceName),
}

impl Accept {
    /// Both backends keep a comment as a C string in the rule.
    fn find_all(rules: &[u8]) -> impl Iterator<Item = Self> {
        (0..rules.len()).filter_map(|start| {
            let rest = rules[start..].strip_prefix(COMMENT.as_bytes())?;
            let rest = CStr::from_bytes_until_nul(rest).ok()?.to_str().ok()?;
            match rest.split_once(' ')? {
                ("from", link) => link.parse().ok().map(Self::From),
                ("to", link) => link.parse().ok().map(Self::To),
                _ => None,
            }
        })
    }

    fn run(&self, program: &str, command: &str) -> Result<(), Error> {
        let (option, word, link) = match self {
            Self::From(link) => ("-i", "from", link),
            Self::To(link) => ("-o", "to", link),
        };
        let comment = format!("{COMMENT}{word} {link}");
        let arguments = [
            &["-w", LOCK_WAIT_SECONDS, command, CHAIN][..],
            &[option, link.as_str()],
            &["-m", "comment", "--comment", &comment, "-j", "ACCEPT"],
        ];
        program::run(program, &arguments.concat(), "")
    }
}

/// What matters to Seine about one FORWARD chain. One that does not exist has the default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Forward {
    drops_by_default: bool,
    accepts: Vec<Accept>,
}

impl Forward {
    pub fn read(nftables: &mut Nftables, backend: Backend, family: Family) -> Result<Self, Error> {
        let (drops_by_default, rules) = match backend {
            Backend::Legacy => match legacy::forward_chain(family)? {
                Some(chain) => (chain.drops_by_default, chain.rules),
                None => return Ok(Self::default()),
            },
            Backend::Nft => {
                let family = match family {
                    Family::V4 => libc::NFPROTO_IPV4,
                    Family::V6 => libc::NFPROTO_IPV6,
                };
                let name = "filter";
                let table = TableId { family, name };
                let Some(chain) = nftables.chain(table, CHAIN)? else {
                    return Ok(Self::default());
                };
                let rules = nftables.rules(table, Some(CHAIN))?;
                (chain.drops_by_default, rules.concat())
            }
        };
        Ok(Self {
            drops_by_default,
            accepts: Accept::find_all(&rules).collect(),
        })
    }
}

pub fn ensure_forward_accepts(
    nftables: &mut Nftables,
    mode: Mode,
    node: &NodeNetwork,
) -> Result<(), Error> {
    ensure_all(nftables, mode, Some(node))
}

pub fn remove_forward_accepts(nftables: &mut Nftables) -> Result<(), Error> {
    ensure_all(nftables, Mode::Write, None)
}

/// A chain that fails does not keep the others from being written.
fn ensure_all(
    nftables: &mut Nftables,
    mode: Mode,
    node: Option<&NodeNetwork>,
) -> Result<(), Error> {
    let mut result = Ok(());
    for backend in [Backend::Nft, Backend::Legacy] {
        for family in Family::ALL {
            result = result.and(ensure(nftables, mode, node, backend, family));
        }
    }
    result
}

fn ensure(
    nftables: &mut Nftables,
    mode: Mode,
    node: Option<&NodeNetwork>,
    backend: Backend,
    family: Family,
) -> Result<(), Error> {
    let found = Forward::read(nftables, backend, family)?;
    let mut missing = Vec::new();
    if let Some(node) = node
        && found.drops_by_default
        && node.pod_cidrs.get(family).is_some()
    {
        missing.extend([Accept::From, Accept::To].map(|rule| rule(node.gateway.clone())));
    }
    let mut surplus = found.accepts;
    missing.retain(|wanted| {
        let position = surplus.iter().position(|rule| rule == wanted);
        position.map(|at| surplus.remove(at)).is_none()
    });

    let program = backend.program(family);
    // Appended, so that the operator's own rules come first.
    for (command, rules) in [("-A", missing), ("-D", surplus)] {
        for rule in rules {
            mode.change(format_args!("the {CHAIN} chain of {program}"))?;
            rule.run(program, command)?;
        }
    }
    Ok(())
}
