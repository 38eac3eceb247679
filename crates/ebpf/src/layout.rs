//! Where each field of a map's keys and values lies, read from the map's own type information.
//!
//! So an agent can take over the maps of any other release, older or newer, field by field.

use std::ffi::CStr;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::{io, slice};

use libbpf_rs::libbpf_sys::{self as sys, btf, btf_array, btf_member};
use libbpf_rs::{AsRawLibbpf, MapCore, MapHandle, OpenMap, OpenObject};

use crate::Error;
use crate::map::error;

/// The name of explicit padding.
const PADDING: &str = "zero";

/// An integer, or an array of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    /// Such as `side.1.flow.sport`. Empty if the field is the whole.
    pub path: String,
    pub bytes: Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Record {
    pub size: usize,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub key: Record,
    pub value: Record,
}

impl Layout {
    pub fn of_open(object: &OpenObject, map: &OpenMap<'_>) -> Self {
        let raw = map.as_libbpf_object().as_ptr();
        // SAFETY: both are borrowed, and the object owns the types, which may be null.
        let (types, key, value) = unsafe {
            (
                sys::bpf_object__btf(object.as_libbpf_object().as_ptr()),
                sys::bpf_map__btf_key_type_id(raw),
                sys::bpf_map__btf_value_type_id(raw),
            )
        };
        let types = Types(types);
        Self {
            key: types.record(key, map.key_size()),
            value: types.record(value, map.value_size()),
        }
    }

    pub fn of_pinned(map: &MapHandle) -> Result<Self, Error> {
        let info = map.info().map_err(|source| error(map, source))?.info;
        let types = Types(match info.btf_id {
            0 => std::ptr::null_mut(),
            // SAFETY: it takes any number.
            id => unsafe { sys::btf__load_from_kernel_by_id(id) },
        });
        if info.btf_id != 0 && types.0.is_null() {
            return Err(error(map, io::Error::last_os_error().into()));
        }
        let layout = Self {
            key: types.record(info.btf_key_type_id, info.key_size),
            value: types.record(info.btf_value_type_id, info.value_size),
        };
        // SAFETY: nothing borrows from the types any more, and null is allowed.
        unsafe { sys::btf__free(types.0) };
        Ok(layout)
    }

    /// Whether a map with one can stand in for a map with the other.
    pub fn matches(&self, other: &Self) -> bool {
        let same = |a: &Record, b: &Record| {
            a.size == b.size && (a.fields == b.fields || a.fields.is_empty() || b.fields.is_empty())
        };
        same(&self.key, &other.key) && same(&self.value, &other.value)
    }

    /// The same for every run of one build.
    pub fn digest(&self) -> u64 {
        let mut hasher = std::hash::DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
}

/// Turns the bytes of one record into those of another.
///
/// Fields are matched by path. A new one is zero, and one of another size keeps its first bytes,
/// which on the little-endian machines that Seine runs on are the low ones.
pub struct Conversion {
    size: usize,
    moves: Vec<(Range<usize>, usize)>,
}

impl Conversion {
    /// `None` if the two have nothing in common.
    pub fn between(old: &Record, new: &Record) -> Option<Self> {
        let is_opaque = old.fields.is_empty() || new.fields.is_empty();
        let moves = match is_opaque {
            true => Vec::from_iter((old.size == new.size).then_some((0..new.size, 0))),
            false => Vec::from_iter(new.fields.iter().filter_map(|to| {
                let from = &old.fields.iter().find(|it| it.path == to.path)?.bytes;
                let length = from.len().min(to.bytes.len());
                Some((from.start..from.start + length, to.bytes.start))
            })),
        };
        let size = new.size;
        (!moves.is_empty()).then_some(Self { size, moves })
    }

    pub fn apply(&self, old: &[u8]) -> Vec<u8> {
        let mut new = vec![0; self.size];
        for (from, to) in &self.moves {
            new[*to..to + from.len()].copy_from_slice(&old[from.clone()]);
        }
        new
    }
}

/// Null, or valid for as long as this lives.
struct Types(*mut btf);

impl Types {
    /// It has no fields if the map was made without types.
    fn record(&self, id: u32, size: u32) -> Record {
        let (size, mut fields) = (size as usize, Vec::new());
        if !self.0.is_null() && id != 0 {
            self.flatten(id, String::new(), 0, &mut fields);
        }
        fields.retain(|it| it.bytes.end <= size);
        Record { size, fields }
    }

    fn flatten(&self, id: u32, path: String, offset: usize, fields: &mut Vec<Field>) {
        let child = |name: &str| match path.is_empty() {
            true => name.to_owned(),
            false => format!("{path}.{name}"),
        };
        match self.shape(id) {
            Shape::Struct(members) => {
                for member in members {
                    let (name, offset) = (self.name(member), offset + member.offset as usize / 8);
                    if name != PADDING {
                        self.flatten(member.type_, child(&name), offset, fields);
                    }
                }
            }
            Shape::Array(array) if !matches!(self.shape(array.type_), Shape::Number) => {
                for index in 0..array.nelems as usize {
                    let offset = offset + index * self.size(array.type_);
                    self.flatten(array.type_, child(&index.to_string()), offset, fields);
                }
            }
            Shape::Array(_) | Shape::Number => {
                let bytes = offset..offset + self.size(id);
                fields.push(Field { path, bytes });
            }
        }
    }

    fn shape(&self, id: u32) -> Shape<'_> {
        // SAFETY: libbpf has validated the types. It gives null for an id that is not one, and a
        // struct's members or an array's description follow the common header.
        unsafe {
            let id = sys::btf__resolve_type(self.0, id).cast_unsigned();
            let header = sys::btf__type_by_id(self.0, id);
            let Some(info) = header.as_ref().map(|it| it.info) else {
                return Shape::Number;
            };
            let (rest, count) = (header.add(1), info as u16);
            match info >> 24 & 0x1f {
                sys::BTF_KIND_STRUCT => {
                    Shape::Struct(slice::from_raw_parts(rest.cast(), count.into()))
                }
                sys::BTF_KIND_ARRAY => Shape::Array(&*rest.cast()),
                _ => Shape::Number,
            }
        }
    }

    fn size(&self, id: u32) -> usize {
        // SAFETY: it takes any number, and is negative if that has no size.
        usize::try_from(unsafe { sys::btf__resolve_size(self.0, id) }).unwrap_or(0)
    }

    fn name(&self, member: &btf_member) -> String {
        // SAFETY: it gives null, or a string within the types.
        let name = unsafe { sys::btf__name_by_offset(self.0, member.name_off) };
        // SAFETY: as above.
        let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
        name.unwrap_or_default().to_string_lossy().into_owned()
    }
}

enum Shape<'a> {
    Struct(&'a [btf_member]),
    Array(&'a btf_array),
    Number,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(fields: &[(&str, usize)]) -> Record {
        let mut size = 0;
        let fields = fields.iter().map(|(path, length)| {
            size += length;
            Field {
                path: (*path).to_owned(),
                bytes: size - length..size,
            }
        });
        let fields = fields.collect();
        Record { size, fields }
    }

    #[test]
    fn fields_keep_their_values_when_they_move_grow_come_and_go() {
        let old = record(&[("a", 2), ("gone", 1), ("b", 1)]);
        let new = record(&[("b", 2), ("come", 1), ("a", 2)]);
        let forth = Conversion::between(&old, &new).unwrap();
        assert_eq!(forth.apply(&[1, 2, 3, 4]), [4, 0, 0, 1, 2]);
        let back = Conversion::between(&new, &old).unwrap();
        assert_eq!(back.apply(&[4, 0, 9, 1, 2]), [1, 2, 0, 4]);
    }

    #[test]
    fn records_with_nothing_in_common_are_not_converted() {
        let opaque = |size| Record {
            size,
            fields: Vec::new(),
        };
        let named = record(&[("a", 2)]);
        assert!(Conversion::between(&named, &record(&[("b", 2)])).is_none());
        assert!(Conversion::between(&opaque(3), &named).is_none());
        let same_size = Conversion::between(&opaque(2), &named).unwrap();
        assert_eq!(same_size.apply(&[1, 2]), [1, 2]);
    }
}
