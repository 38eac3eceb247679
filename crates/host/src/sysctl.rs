//! Settings under `/proc/sys/net`, in the calling thread's network namespace.

use std::fs;
use std::path::PathBuf;

use seine_model::Family;

use crate::Error;
use crate::error::Context;
use crate::mode::Mode;

pub struct Sysctl(PathBuf);

impl Sysctl {
    /// `link` is a link's name, or `all`.
    pub fn of(family: Family, link: &str, name: &str) -> Self {
        let family = match family {
            Family::V4 => "ipv4",
            Family::V6 => "ipv6",
        };
        Self(format!("/proc/sys/net/{family}/conf/{link}/{name}").into())
    }

    /// IPv6 settings are absent where the kernel has no IPv6, or the link's MTU is too small for it.
    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    pub fn is(&self, value: u8) -> Result<bool, Error> {
        let text = fs::read_to_string(&self.0).to(format_args!("read {}", self.0.display()))?;
        Ok(text.trim().parse() == Ok(value))
    }

    /// Writes only on a difference, because some writes have effects even when they change nothing.
    pub fn ensure(&self, mode: Mode, value: u8) -> Result<(), Error> {
        if self.is(value)? {
            return Ok(());
        }
        let path = self.0.display();
        mode.change(&path)?;
        fs::write(&self.0, value.to_string()).to(format_args!("set {path} to {value}"))
    }
}
