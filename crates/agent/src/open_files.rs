//! The limit of open files, for the features that hold a socket for each of thousands of ports.

use std::io;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Raises it as far as the process may, and returns it.
pub fn raise_limit() -> io::Result<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok(hard)
}
