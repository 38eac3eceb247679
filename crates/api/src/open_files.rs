//! The limit of open files, for the programs that hold thousands of sockets.

use std::io;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Raises it as far as the process may, and returns it.
pub fn raise_limit() -> io::Result<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok(hard)
}
