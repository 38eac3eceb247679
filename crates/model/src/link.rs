//! What describes a network link: its name, hardware address and MTU.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A link name that is plain text wherever it goes: in a path, a command or an nftables rule.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct InterfaceName(String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not an interface name: use 1 to 15 letters, digits, '-', '_' or '.', \
     starting with a letter, a digit or '_'"
)]
pub struct InvalidInterfaceName(String);

impl InterfaceName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for InterfaceName {
    type Error = InvalidInterfaceName;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
        if (1..=15).contains(&name.len())
            && name.chars().all(plain)
            && !name.starts_with(['-', '.'])
        {
            Ok(Self(name))
        } else {
            Err(InvalidInterfaceName(name))
        }
    }
}

impl FromStr for InterfaceName {
    type Err = InvalidInterfaceName;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for InterfaceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MacAddr(pub [u8; 6]);

impl fmt::Display for MacAddr {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u16);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("MTU {0} is outside {min}-65535", min = Mtu::MIN.0)]
pub struct InvalidMtu(u32);

impl Mtu {
    /// What every IPv4 host must accept.
    pub const MIN: Self = Self(576);
    /// Below this the kernel turns IPv6 off on a link.
    pub const MIN_IPV6: Self = Self(1280);

    pub fn get(self) -> u32 {
        self.0.into()
    }
}

impl TryFrom<u32> for Mtu {
    type Error = InvalidMtu;

    fn try_from(bytes: u32) -> Result<Self, Self::Error> {
        u16::try_from(bytes)
            .ok()
            .map(Self)
            .filter(|mtu| *mtu >= Self::MIN)
            .ok_or(InvalidMtu(bytes))
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_could_be_read_as_syntax_is_refused() {
        for name in [
            "",
            "..",
            "-j",
            "a/b",
            "a b",
            "a\"",
            "eth*",
            "a\n",
            "sixteen-letters-",
        ] {
            assert!(name.parse::<InterfaceName>().is_err(), "{name:?}");
        }
        assert_eq!(
            "bond0.12".parse::<InterfaceName>().unwrap().as_str(),
            "bond0.12"
        );
    }
}
