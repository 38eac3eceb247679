//! Where the maps are pinned: `seine/vFORMAT/NAME_CAPACITY` in the BPF file system.
//!
//! A map cannot be changed. One of another capacity has another name, and one of another layout is
//! pinned with a suffix. Either stands beside the old until the entries are copied and the programs
//! replaced, and a crash on the way only repeats that.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, OpenObject};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use crate::layout::{Conversion, Layout};
use crate::map::{self, Plain, for_each_entry};
use crate::{Error, succession};

/// Raised only for a change that [`Conversion`] cannot make.
pub const FORMAT: u32 = 1;
pub const FOLDER: &str = "seine";

/// The second leads to slots of the first, so they are replaced together, and not entry by entry.
const CONNECTIONS: &str = "connections";
const FLOWS: &str = "flows";
/// The old programs write to these until they are replaced, which can be long after the first copy.
const LIVE: [&str; 3] = ["affinities", "datagrams", "rule_counts"];

pub struct Pins {
    folder: PathBuf,
    places: Vec<Place>,
}

struct Place {
    name: String,
    layout: Layout,
    usual: PathBuf,
    /// While a map of another layout has the usual path.
    interim: Option<PathBuf>,
}

pub fn folder(bpffs: &Path) -> PathBuf {
    bpffs.join(format!("{FOLDER}/v{FORMAT}"))
}

pub fn open_pinned(path: &Path) -> Result<MapHandle, Error> {
    MapHandle::from_pinned_path(path).map_err(|source| Error::Map {
        name: path.display().to_string(),
        source,
    })
}

pub fn listed(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = fs::read_dir(folder).map_err(pin_error(folder))?;
    let paths = entries.map(|entry| Ok(entry?.path()));
    paths.collect::<io::Result<_>>().map_err(pin_error(folder))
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

        let (folder, places) = (folder(bpffs), Vec::new());
        fs::create_dir_all(&folder).map_err(pin_error(&folder))?;
        Ok(Self { folder, places })
    }

    /// Tells each map of `object` where it is pinned, or will be.
    pub fn place(&mut self, object: &mut OpenObject) -> Result<(), Error> {
        for map in object.maps() {
            let name = map.name().to_string_lossy().into_owned();
            // The sections of global variables, such as `switch.bss`, belong to these programs alone.
            if !name.contains('.') && !succession::MAPS.contains(&&*name) {
                self.places.push(Place {
                    layout: Layout::of_open(object, &map),
                    usual: self.folder.join(format!("{name}_{}", map.max_entries())),
                    interim: None,
                    name,
                });
            }
        }
        // So `connections` comes before `flows`, here and when they take their usual paths.
        self.places.sort_by(|a, b| a.name.cmp(&b.name));
        let mut table = None;
        for place in &mut self.places {
            let own = (place.layout.digest(), false);
            let (digest, must_move) = table.filter(|_| place.name == FLOWS).unwrap_or(own);
            let interim = PathBuf::from(format!("{}_{digest:x}", place.usual.display()));
            let is_taken = place.usual.exists()
                && (must_move
                    || !Layout::of_pinned(&open_pinned(&place.usual)?)?.matches(&place.layout));
            if place.name == FLOWS && is_taken && !must_move && !interim.exists() {
                // Only a table of connections that is imported fills it.
                return Err(Error::Layout { name: FLOWS.into() });
            }
            place.interim = (is_taken || interim.exists()).then_some(interim);
            if place.name == CONNECTIONS {
                table = Some((digest, place.interim.is_some()));
            }
        }
        for mut map in object.maps_mut() {
            if let Some(place) = self.places.iter().find(|it| map.name() == &*it.name) {
                map.set_pin_path(place.path()).map_err(Error::Load)?;
            }
        }
        Ok(())
    }

    /// Once the maps exist. Fills those that have a new layout from the old.
    pub fn adopt(self) -> Result<Retiring, Error> {
        for place in &self.places {
            if place.interim.is_some() && ![CONNECTIONS, FLOWS].contains(&&*place.name) {
                tracing::info!(
                    map = place.name,
                    "converting a map to this release's layout"
                );
                place.convert()?;
            }
        }
        let mut paths = listed(&self.folder)?;
        paths.retain(|path| self.places.iter().all(|it| it.path() != path));
        let places = self.places;
        Ok(Retiring {
            paths,
            places,
            has_caught_up: false,
        })
    }
}

impl Place {
    fn path(&self) -> &Path {
        self.interim.as_ref().unwrap_or(&self.usual)
    }

    fn convert(&self) -> Result<(), Error> {
        match &self.interim {
            Some(interim) => {
                Former::open(&self.usual, &self.layout)?.copy_to(&open_pinned(interim)?)
            }
            None => Ok(()),
        }
    }
}

/// A map that an earlier agent made, read as if it had this release's layout.
pub struct Former {
    map: MapHandle,
    key: Conversion,
    value: Conversion,
}

impl Former {
    fn open(path: &Path, wanted: &Layout) -> Result<Self, Error> {
        let map = open_pinned(path)?;
        let found = Layout::of_pinned(&map)?;
        // A prefix's length counts bits of the key as it was, so it would come to match others.
        let key = Conversion::between(&found.key, &wanted.key)
            .filter(|_| map.map_type() != MapType::LpmTrie || found.key == wanted.key);
        match key.zip(Conversion::between(&found.value, &wanted.value)) {
            Some((key, value)) => Ok(Self { map, key, value }),
            None => Err(Error::Layout {
                name: map::name(&map),
            }),
        }
    }

    /// Keeps no more than a batch of the others in memory.
    pub fn entries_where<K: Plain, V: Plain>(
        &self,
        mut wanted: impl FnMut(&K, &V) -> bool,
    ) -> Result<Vec<(K, V)>, Error> {
        let mut entries = Vec::new();
        for_each_entry(&self.map, |key, value| {
            let key = K::from_bytes(&self.key.apply(key));
            let entry = key.zip(V::from_bytes(&self.value.apply(value)));
            entries.extend(entry.filter(|(key, value)| wanted(key, value)));
        })?;
        Ok(entries)
    }

    /// `new` may hold what an earlier attempt copied, and be in use.
    fn copy_to(&self, new: &MapHandle) -> Result<(), Error> {
        // Only counters are, and those may start again.
        if new.map_type().is_percpu() {
            return Ok(());
        }
        let (mut copied, mut result) = (HashSet::new(), Ok(()));
        for_each_entry(&self.map, |key, value| {
            let (key, value) = (self.key.apply(key), self.value.apply(value));
            if result.is_ok() {
                result = new.update(&key, &value, MapFlags::ANY);
            }
            copied.insert(key);
        })?;
        let mut stale = Vec::new();
        for_each_entry(new, |key, _| {
            stale.extend((!copied.contains(key)).then(|| key.to_vec()));
        })?;
        // The programs may have removed one meanwhile.
        stale.iter().for_each(|key| drop(new.delete(key)));
        result.map_err(|source| map::error(new, source))
    }
}

/// Pinned maps that new ones replace.
pub struct Retiring {
    paths: Vec<PathBuf>,
    places: Vec<Place>,
    has_caught_up: bool,
}

impl Retiring {
    pub fn named(&self, name: &str) -> Result<Vec<Former>, Error> {
        let mut maps = Vec::new();
        for place in self.places.iter().filter(|it| it.name == name) {
            for path in &self.paths {
                if open_pinned(path)?.name() == name {
                    maps.push(Former::open(path, &place.layout)?);
                }
            }
        }
        Ok(maps)
    }

    /// Just before the programs are replaced. A second attempt at that finds some of ours running,
    /// and so copies nothing.
    pub fn catch_up(&mut self) -> Result<(), Error> {
        if !self.has_caught_up {
            let mut live = self.places.iter().filter(|it| LIVE.contains(&&*it.name));
            live.try_for_each(Place::convert)?;
            self.has_caught_up = true;
        }
        Ok(())
    }

    /// Once no program uses them.
    pub fn unpin(&mut self) -> Result<(), Error> {
        for place in &mut self.places {
            if let Some(interim) = &place.interim {
                fs::rename(interim, &place.usual).map_err(pin_error(interim))?;
                self.paths.retain(|path| *path != place.usual);
                place.interim = None;
            }
        }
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
