//! The agent's own files. Each is replaced so that a reader, or a crash, finds the old contents or the new and nothing else.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Survives a loss of power.
    Synced,
    /// Survives the death of the process.
    Unsynced,
}

/// One path has one writer at a time.
pub fn replace(path: &Path, bytes: &[u8], mode: u32, durability: Durability) -> io::Result<()> {
    // Runtimes pick CNI configs by their extension, so they pass this one over.
    let draft = path.with_added_extension("tmp");
    let result = write(&draft, bytes, mode, durability).and_then(|()| fs::rename(&draft, path));
    if result.is_err() {
        // The first error is the one to report; a draft that stays is overwritten next time.
        let _ = fs::remove_file(&draft);
    }
    result?;
    match durability {
        Durability::Synced => sync_folder_of(path),
        Durability::Unsynced => Ok(()),
    }
}

/// Refuses a file that is larger than any that the agent writes.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    const LARGEST: u64 = 2 * seine_api::protocol::MAX_BATCH_BYTES as u64;
    if fs::metadata(path)?.len() > LARGEST {
        let message = format!("it has more than {} MiB", LARGEST >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    fs::read(path)
}

pub fn checksum(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

/// A loss of power does not bring the file back.
pub fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path)?;
    sync_folder_of(path)
}

fn sync_folder_of(path: &Path) -> io::Result<()> {
    let folder = path.parent();
    folder.map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}

fn write(path: &Path, bytes: &[u8], mode: u32, durability: Durability) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.write_all(bytes)?;
    match durability {
        Durability::Synced => file.sync_all(),
        Durability::Unsynced => Ok(()),
    }
}
