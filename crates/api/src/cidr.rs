//! CIDRs as users write them.

use std::net::IpAddr;

use ipnet::IpNet;

/// With its host bits zero. An IPv4 part with a leading zero is refused: other programs read it as
/// octal.
pub fn parse(text: &str) -> Option<IpNet> {
    text.split_once('/')?.0.parse::<IpAddr>().ok()?;
    Some(text.parse::<IpNet>().ok()?.trunc())
}
