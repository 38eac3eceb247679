//! A layer's files, and the shared libraries that its programs need.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use crate::error::Context;
use crate::{Error, Result, files, tools};

enum Entry {
    File { mode: u32, content: Vec<u8> },
    Link(String),
}

/// Entries by absolute path. Their folders are implied.
#[derive(Default)]
pub struct Layer {
    entries: BTreeMap<PathBuf, Entry>,
    /// The machine's files that were copied.
    sources: BTreeSet<PathBuf>,
}

impl Layer {
    pub fn text(&mut self, path: &str, text: &str) {
        self.data(Path::new(path), text.into());
    }

    pub fn data(&mut self, path: &Path, content: Vec<u8>) {
        let mode = 0o644;
        self.entries
            .insert(path.into(), Entry::File { mode, content });
    }

    pub fn sources(&self) -> impl Iterator<Item = &Path> {
        self.sources.iter().map(PathBuf::as_path)
    }

    pub fn link(&mut self, target: &str, path: String) {
        self.entries.insert(path.into(), Entry::Link(target.into()));
    }

    pub fn copy(&mut self, source: &Path, path: impl Into<PathBuf>) -> Result<()> {
        self.sources.insert(source.into());
        self.entries.insert(
            path.into(),
            Entry::File {
                mode: 0o755,
                content: files::read(source)?,
            },
        );
        Ok(())
    }

    pub fn add_program(&mut self, source: &Path, path: impl Into<PathBuf>) -> Result<()> {
        self.copy(source, path)?;
        self.add_libraries_of(source)
    }

    pub fn add_libraries_of(&mut self, program: &Path) -> Result<()> {
        // ldd fails on a static program, and lists nothing.
        let mut ldd = tools::command("ldd")?;
        ldd.arg(program)
            .env_remove("LD_LIBRARY_PATH")
            .env_remove("LD_PRELOAD");
        let listing = ldd.output().could_not("run ldd")?.stdout;
        let placed = place_libraries(&String::from_utf8_lossy(&listing)).map_err(|library| {
            Error::Failed(format!(
                "{} needs {library}, which is not installed",
                program.display()
            ))
        })?;
        for (path, source) in placed {
            if !self.entries.contains_key(&path) {
                self.copy(&source, path)?;
            }
        }
        Ok(())
    }

    pub fn to_tar(&self) -> io::Result<Vec<u8>> {
        let relative = |path: &Path| path.strip_prefix("/").unwrap_or(path).to_owned();
        let mut tar = Builder::new(Vec::new());
        let parents = self
            .entries
            .keys()
            .flat_map(|path| path.ancestors().skip(1));
        let dirs: BTreeSet<_> = parents.chain(["/run", "/tmp"].map(Path::new)).collect();
        for dir in dirs.into_iter().filter(|dir| dir.parent().is_some()) {
            let mode = if dir == Path::new("/tmp") {
                0o1777
            } else {
                0o755
            };
            tar.append_data(
                &mut header(EntryType::Directory, mode, 0),
                relative(dir),
                io::empty(),
            )?;
        }
        for (path, entry) in &self.entries {
            match entry {
                Entry::File { mode, content } => {
                    append_file(&mut tar, &relative(path), *mode, content)?
                }
                Entry::Link(target) => {
                    tar.append_link(
                        &mut header(EntryType::Symlink, 0o777, 0),
                        relative(path),
                        target,
                    )?;
                }
            }
        }
        tar.into_inner()
    }
}

pub fn append_file(
    tar: &mut Builder<Vec<u8>>,
    path: &Path,
    mode: u32,
    content: &[u8],
) -> io::Result<()> {
    tar.append_data(
        &mut header(EntryType::Regular, mode, content.len()),
        path,
        content,
    )
}

/// Owned by root and dated 1970, so that the bytes depend on the content alone.
fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

/// From ldd's listing, each library's path in the image and on the machine, or a missing one's name.
///
/// The image has no ld.so.cache, so libraries go beside libc, where the loader looks without one.
fn place_libraries(listing: &str) -> Result<BTreeMap<PathBuf, PathBuf>, String> {
    let mut placed = BTreeMap::new();
    let mut libraries = BTreeMap::new();
    for line in listing.lines() {
        let line = line.trim().split(" (0x").next().unwrap_or_default();
        match line.split_once(" => ") {
            Some((name, "not found")) => return Err(name.into()),
            Some((name, source)) => drop(libraries.insert(name, Path::new(source))),
            None if line.starts_with('/') => drop(placed.insert(line.into(), line.into())),
            None => {}
        }
    }
    let libc = libraries.iter().find(|(name, _)| name.starts_with("libc."));
    let dir = libc
        .and_then(|(_, source)| source.parent())
        .unwrap_or(Path::new("/lib"));
    placed.extend(
        libraries
            .iter()
            .map(|(name, &source)| (dir.join(name), source.into())),
    );
    Ok(placed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_go_beside_libc_and_the_loader_keeps_its_path() {
        let listing = "\tlinux-vdso.so.1 (0x01)
\tlibelf.so.1 => /opt/elf/libelf.so.1 (0x02)
\tlibc.so.6 => /lib/arch/libc.so.6 (0x03)
\t/lib64/ld.so.2 (0x04)";
        let expected = [
            ("/lib/arch/libelf.so.1", "/opt/elf/libelf.so.1"),
            ("/lib/arch/libc.so.6", "/lib/arch/libc.so.6"),
            ("/lib64/ld.so.2", "/lib64/ld.so.2"),
        ];
        let expected = expected.map(|(path, source)| (path.into(), source.into()));
        assert_eq!(place_libraries(listing), Ok(expected.into()));
    }

    #[test]
    fn a_missing_library_is_named() {
        assert_eq!(
            place_libraries("\tlibz.so.1 => not found"),
            Err("libz.so.1".into())
        );
    }
}
