//! Removes what does not go with Seine's own links: the program on the transport link, and the pins.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::path::Path;

use libbpf_rs::{PrintLevel, ProgramHandle};
use nix::net::if_::if_nameindex;

use crate::Error;
use crate::pins::{self, pin_error};
use crate::programs::{Role, hook};

/// What is gone already is no error. The link keeps its `clsact` qdisc, which others may share.
pub fn remove_everything(bpffs: &Path) -> Result<(), Error> {
    // libbpf would complain of each link that has no such filter.
    libbpf_rs::set_print(Some((PrintLevel::Warn, |_, _| ())));
    let links = if_nameindex().map_err(|source| Error::Links { source })?;
    // A hook cannot be named without a program, which finding and detaching do not use.
    let any = File::open("/").map_err(pin_error(Path::new("/")))?;
    for link in &links {
        let mut hook = hook(any.as_fd(), Role::Transport, link.index());
        let program = hook.query().and_then(ProgramHandle::from_prog_id);
        if program.is_ok_and(|program| program.name() == "from_transport") {
            hook.detach().map_err(|source| Error::Detach {
                link: link.name().to_string_lossy().into(),
                source,
            })?;
        }
    }
    let folder = bpffs.join(pins::FOLDER);
    match fs::remove_dir_all(&folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.map_err(pin_error(&folder)),
    }
}
