//! The entries of the pinned maps, field by field, for whoever looks from outside the agent.

use std::collections::BTreeMap;
use std::path::Path;

use crate::Error;
use crate::layout::{Layout, Record};
use crate::map::for_each_entry;
use crate::pins;

/// Each field's bytes, by a path such as `key.frontend.port` or `value.revision`.
pub type Entry = BTreeMap<String, Vec<u8>>;

/// The entries of each map whose pin's name, without its capacity, `wanted` accepts.
pub fn list_pinned(
    bpffs: &Path,
    wanted: impl Fn(&str) -> bool,
) -> Result<BTreeMap<String, Vec<Entry>>, Error> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for path in pins::listed(&pins::folder(bpffs))? {
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        let name = file.rsplit_once('_').map_or(&*file, |(name, _)| name);
        let entries = all.entry(name.to_owned()).or_default();
        if wanted(name) {
            let map = pins::open_pinned(&path)?;
            let layout = Layout::of_pinned(&map)?;
            for_each_entry(&map, |key, value| {
                let fields = split("key", &layout.key, key);
                entries.push(fields.chain(split("value", &layout.value, value)).collect());
            })?;
        }
    }
    Ok(all)
}

fn split(part: &str, record: &Record, bytes: &[u8]) -> impl Iterator<Item = (String, Vec<u8>)> {
    record.fields.iter().map(move |field| {
        let path = format!("{part}.{}", field.path);
        let value = bytes[field.bytes.clone()].to_vec();
        (path.trim_end_matches('.').to_owned(), value)
    })
}
