//! Addresses and `ipBlock`s, read as leniently as the API server stores them.

use std::borrow::Cow;
use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};
use seine_policy::Block;

use super::field::{Field, quoted};

/// Leading zeros are padding, never octal.
fn unpadded(text: &str) -> Cow<'_, str> {
    const SEPARATORS: [char; 3] = ['.', ':', '/'];
    let padded = |number: &str| number.len() > 1 && number.starts_with('0');
    if !text.split(SEPARATORS).any(padded) {
        return text.into();
    }
    let parts = text.split_inclusive(SEPARATORS).map(|mut part| {
        while padded(part.trim_end_matches(SEPARATORS)) {
            part = &part[1..];
        }
        part
    });
    String::from_iter(parts).into()
}

pub fn address(text: &str) -> Option<IpAddr> {
    let address: IpAddr = unpadded(text).parse().ok()?;
    Some(address.to_canonical())
}

/// Host bits are dropped, and an IPv4-mapped range is the IPv4 range.
pub fn cidr(text: &str) -> Option<IpNet> {
    let text = unpadded(text);
    let (address, length) = text.split_once('/')?;
    let length = length.parse().ok().filter(|_| !length.starts_with('+'))?;
    let net = IpNet::new(address.parse().ok()?, length).ok()?.trunc();
    match (net, net.addr().to_canonical()) {
        (IpNet::V6(_), IpAddr::V4(mapped)) => Some(Ipv4Net::new(mapped, length - 96).ok()?.into()),
        _ => Some(net),
    }
}

pub fn block(range: &str, except: &[String], field: Field) -> Option<Block> {
    let read = |text: &str, field: Field| match text {
        "" => field.refuse("it is missing: set it to a range such as 10.0.0.0/8"),
        _ => cidr(text).or_else(|| {
            let text = quoted(text);
            field.refuse(format!("{text} is not a CIDR: write it like 10.0.0.0/8"))
        }),
    };
    let cidr = read(range, field.at("cidr"));
    let except = field.each("except", except, |text, field| {
        let (hole, cidr) = (read(text, field)?, cidr?);
        if hole == cidr || !cidr.contains(&hole) {
            return field.refuse(format!(
                "{hole} is not a smaller range inside {cidr}: remove it, or widen cidr"
            ));
        }
        Some(hole)
    });
    Some(Block {
        cidr: cidr?,
        except: except.into_iter().collect::<Option<_>>()?,
    })
}

/// Whether any of the blocks is multicast, and whether any is not.
pub fn casts<'a>(blocks: impl IntoIterator<Item = &'a Block>) -> (bool, bool) {
    let multicast = blocks.into_iter().map(|it| it.cidr.addr().is_multicast());
    multicast.fold((false, false), |(any, other), is| (any || is, other || !is))
}
