//! A BPF map whose keys and values are the skeleton's types rather than bytes.

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};
use std::{ptr, slice, vec};

use libbpf_rs::{ErrorKind, MapCore, MapFlags, MapHandle, libbpf_sys};
use nix::libc;

use crate::Error;
use crate::skeleton::types;

/// Entries to a system call. More than any hash bucket holds, as the kernel requires.
const BATCH: usize = 1024;

/// A type that is nothing but its bytes.
///
/// # Safety
///
/// It has no implicit padding, and every bit pattern is valid.
pub unsafe trait Plain: Copy {
    fn bytes(&self) -> &[u8] {
        // SAFETY: without padding, every byte of `self` is initialised.
        unsafe { slice::from_raw_parts(ptr::from_ref(self).cast(), size_of::<Self>()) }
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        // SAFETY: the length is right, and any bytes make a value.
        (bytes.len() == size_of::<Self>())
            .then(|| unsafe { bytes.as_ptr().cast::<Self>().read_unaligned() })
    }
}

macro_rules! plain {
    ($($name:ty),*) => {$(
        // SAFETY: integers, and structs of them whose padding the headers in `bpf/` spell out.
        unsafe impl Plain for $name {}
    )*};
}

plain!(
    u8,
    u32,
    u64,
    types::addr,
    types::alias_key,
    types::connection,
    types::endpoint,
    types::endpoint_key
);
plain!(
    types::fast_path,
    types::frontend,
    types::node_settings,
    types::pod,
    types::prefix,
    types::service
);
plain!(
    types::block,
    types::egress_ip,
    types::egress_settings,
    types::exit_key
);
plain!(
    types::policy_entry,
    types::policy_key,
    types::policy_state,
    types::port_entry,
    types::port_key,
    types::rule_counts
);

pub struct Map<K, V> {
    handle: MapHandle,
    types: PhantomData<(K, V)>,
}

impl<K: Plain, V: Plain> Map<K, V> {
    pub fn of(map: &libbpf_rs::MapMut<'_>) -> Result<Self, Error> {
        Self::new(MapHandle::try_from(map).map_err(|source| error(map, source))?)
    }

    fn new(handle: MapHandle) -> Result<Self, Error> {
        if (handle.key_size() as usize, handle.value_size() as usize)
            != (size_of::<K>(), size_of::<V>())
        {
            return Err(Error::Layout {
                name: name(&handle),
            });
        }
        Ok(Self {
            handle,
            types: PhantomData,
        })
    }

    pub fn capacity(&self) -> u32 {
        self.handle.max_entries()
    }

    pub fn get(&self, key: &K) -> Result<Option<V>, Error> {
        let value = self.checked(self.handle.lookup(key.bytes(), MapFlags::ANY))?;
        Ok(value.and_then(|bytes| V::from_bytes(&bytes)))
    }

    /// Each CPU's value, from a per-CPU map.
    pub fn get_per_cpu(&self, key: &K) -> Result<Vec<V>, Error> {
        let values = self.checked(self.handle.lookup_percpu(key.bytes(), MapFlags::ANY))?;
        Ok(values
            .iter()
            .flatten()
            .filter_map(|bytes| V::from_bytes(bytes))
            .collect())
    }

    pub fn set(&self, key: &K, value: &V) -> Result<(), Error> {
        self.checked(
            self.handle
                .update(key.bytes(), value.bytes(), MapFlags::ANY),
        )
    }

    /// Leaves an entry that is right alone, because a program can miss one that is being replaced.
    pub fn ensure(&self, key: &K, value: &V) -> Result<(), Error> {
        match self.get(key)? {
            Some(found) if found.bytes() == value.bytes() => Ok(()),
            _ => self.set(key, value),
        }
    }

    /// Succeeds if the key is absent already.
    pub fn remove(&self, key: &K) -> Result<(), Error> {
        match self.handle.delete(key.bytes()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => self.checked(result),
        }
    }

    pub fn entries(&self) -> Result<vec::IntoIter<(K, V)>, Error> {
        self.entries_where(|_, _| true)
    }

    pub fn count(&self, counts: impl Fn(&K) -> bool) -> Result<usize, Error> {
        let mut count = 0;
        self.entries_where(|key, _| {
            count += usize::from(counts(key));
            false
        })?;
        Ok(count)
    }

    /// Keeps no more than a batch of the others in memory.
    pub fn entries_where(
        &self,
        mut wanted: impl FnMut(&K, &V) -> bool,
    ) -> Result<vec::IntoIter<(K, V)>, Error> {
        let mut entries = Vec::new();
        for_each_entry(&self.handle, |key, value| {
            let entry = K::from_bytes(key).zip(V::from_bytes(value));
            entries.extend(entry.filter(|(key, value)| wanted(key, value)));
        })?;
        Ok(entries.into_iter())
    }

    /// Removes every entry that `keep` does not want.
    pub fn retain(&self, mut keep: impl FnMut(&K, &V) -> bool) -> Result<(), Error> {
        self.entries_where(|key, value| !keep(key, value))?
            .try_for_each(|(key, _)| self.remove(&key))
    }

    fn checked<T>(&self, result: libbpf_rs::Result<T>) -> Result<T, Error> {
        result.map_err(|source| error(&self.handle, source))
    }
}

/// libbpf-rs's iterator cannot be used: it takes an error for the end, and also a short batch,
/// which a hash map gives whenever a bucket does not fit.
pub fn for_each_entry(map: &MapHandle, mut take: impl FnMut(&[u8], &[u8])) -> Result<(), Error> {
    assert!(!map.map_type().is_percpu());
    let (key_size, value_size) = (map.key_size() as usize, map.value_size() as usize);
    let batch = BATCH.min(map.max_entries() as usize);
    let (mut keys, mut values) = (vec![0; batch * key_size], vec![0; batch * value_size]);
    let mut position = None::<Vec<u8>>;
    loop {
        // A hash map's position is the number of a bucket, any other's a key.
        let mut next = vec![0_u8; key_size.max(size_of::<u32>())];
        let mut count = batch as u32;
        // SAFETY: the map has one value to a key, so each buffer has room for what the kernel writes.
        let result = unsafe {
            libbpf_sys::bpf_map_lookup_batch(
                map.as_fd().as_raw_fd(),
                position
                    .as_mut()
                    .map_or(ptr::null_mut(), |at| at.as_mut_ptr().cast()),
                next.as_mut_ptr().cast(),
                keys.as_mut_ptr().cast(),
                values.as_mut_ptr().cast(),
                &mut count,
                ptr::null(),
            )
        };
        if result != 0 && result != -libc::ENOENT {
            return Err(error(map, libbpf_rs::Error::from_raw_os_error(-result)));
        }
        let entries = keys.chunks(key_size).zip(values.chunks(value_size));
        (entries.take(count as usize)).for_each(|(key, value)| take(key, value));
        if result != 0 {
            return Ok(());
        }
        position = Some(next);
    }
}

pub fn name(map: &impl MapCore) -> String {
    map.name().to_string_lossy().into_owned()
}

pub fn error(map: &impl MapCore, source: libbpf_rs::Error) -> Error {
    Error::Map {
        name: name(map),
        source,
    }
}
