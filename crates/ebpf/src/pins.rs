//! Where the maps are pinned: `seine/vFORMAT/NAME_CAPACITY` in the BPF file system.
//!
//! A map cannot be resized. With the capacity in its name, a new one stands beside the old until
//! the entries are copied and the programs replaced, and a crash on the way only repeats that.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use libbpf_rs::{MapCore, MapHandle, Object};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use crate::Error;
use crate::map::{Map, Plain};

/// The version of the layout in `bpf/types.h`.
pub const FORMAT: u32 = 1;
pub const FOLDER: &str = "seine";

pub struct Pins {
    folder: PathBuf,
}

impl Pins {
    pub fn open(bpffs: &Path) -> Result<Self, Error> {
        let mounted = statfs(bpffs).map(|found| found.filesystem_type() == BPF_FS_MAGIC);
        let result = match mounted {
            Ok(false) => mount(
                Some("bpf"),
                bpffs,
                Some("bpf"),
                MsFlags::empty(),
                Some("mode=0700"),
            ),
            other => other.map(drop),
        };
        result.map_err(|source| Error::Mount {
            path: bpffs.to_owned(),
            source,
        })?;

        let folder = bpffs.join(format!("{FOLDER}/v{FORMAT}"));
        fs::create_dir_all(&folder).map_err(pin_error(&folder))?;
        Ok(Self { folder })
    }

    pub fn path(&self, name: &str, capacity: u32) -> PathBuf {
        self.folder.join(format!("{name}_{capacity}"))
    }

    /// The pinned maps that `object` does not use.
    pub fn other_than(&self, object: &Object) -> Result<Retiring, Error> {
        let used: BTreeSet<_> = object
            .maps()
            .map(|map| self.path(&map.name().to_string_lossy(), map.max_entries()))
            .collect();
        let listed = fs::read_dir(&self.folder)
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<PathBuf> = listed.map_err(pin_error(&self.folder))?;
        paths.retain(|path| !used.contains(path));
        Ok(Retiring { paths })
    }
}

/// Pinned maps that new ones replace.
pub struct Retiring {
    paths: Vec<PathBuf>,
}

impl Retiring {
    pub fn named<K: Plain, V: Plain>(&self, name: &str) -> Result<Vec<Map<K, V>>, Error> {
        let mut maps = Vec::new();
        for path in &self.paths {
            let handle = MapHandle::from_pinned_path(path).map_err(|source| Error::Map {
                name: path.display().to_string(),
                source,
            })?;
            if handle.name() == name {
                maps.push(Map::new(handle)?);
            }
        }
        Ok(maps)
    }

    pub fn unpin(&mut self) -> Result<(), Error> {
        while let Some(path) = self.paths.last() {
            fs::remove_file(path).map_err(pin_error(path))?;
            self.paths.pop();
        }
        Ok(())
    }
}

pub fn pin_error(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Pins {
        path: path.to_owned(),
        source,
    }
}
