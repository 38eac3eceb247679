//! File operations whose errors name the file.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::error::Context;

pub fn read(path: impl AsRef<Path>) -> Result<Vec<u8>> {
    let path = path.as_ref();
    fs::read(path).could_not(format_args!("read {}", path.display()))
}

pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    Ok(String::from_utf8_lossy(&read(path)?).into_owned())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&read(path)?).could_not(format_args!("parse {}", path.display()))
}

pub fn create_dir(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    fs::create_dir_all(path).could_not(format_args!("create {}", path.display()))
}

/// Writes a file, making its folder if need be.
pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
    let path = path.as_ref();
    path.parent().map_or(Ok(()), create_dir)?;
    fs::write(path, content).could_not(format_args!("write {}", path.display()))
}

/// Replaces a file atomically, since other processes may be reading it.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let action = format!("write {}", path.display());
    let draft = path.with_extension("draft");
    write(&draft, serde_json::to_vec_pretty(value).could_not(&action)?)?;
    fs::rename(draft, path).could_not(action)
}

pub fn copy(from: &Path, to: &Path) -> Result<()> {
    to.parent().map_or(Ok(()), create_dir)?;
    fs::copy(from, to).could_not(format_args!("copy {}", from.display()))?;
    Ok(())
}

/// Makes a symbolic link, unless one is there.
pub fn symlink(target: impl AsRef<Path>, link: &Path) -> Result<()> {
    if link.is_symlink() {
        return Ok(());
    }
    link.parent().map_or(Ok(()), create_dir)?;
    std::os::unix::fs::symlink(target, link).could_not(format_args!("link {}", link.display()))
}

pub fn remove_tree(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.could_not(format_args!("remove {}", path.display())),
    }
}

/// The last lines of a log, or nothing if there is no log.
pub fn tail(path: &Path, lines: usize) -> String {
    let text = read_text(path).unwrap_or_default();
    let all: Vec<_> = text.lines().collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}
