//! Checks a document against the tables of keys and gates, and gathers every problem.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::document::{self, Node, Value};
use super::error::{Problem, clip, quoted};
use super::gates::{self, GATES};
use super::scalar::{self, Parsed};
use super::table::{Conflict, Key, Settings, Shape};
use super::{ConfigError, encoding};

/// A file with more than this is some other file, and a longer list would help nobody.
const MAX_PROBLEMS: usize = 100;

pub fn load<D: Settings>(path: &Path) -> Result<D, ConfigError> {
    // One byte past the limit shows that the file is too large, without reading all of it.
    let limit = encoding::MAX_BYTES as u64 + 1;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit).read_to_end(&mut bytes))
        .map_err(ConfigError::unreadable)
        .and_then(|_| parse(&bytes))
        .map_err(|error| error.in_file(path))
}

pub fn parse<D: Settings>(bytes: &[u8]) -> Result<D, ConfigError> {
    let text = encoding::decode(bytes)?;
    match document::parse(&text)? {
        Some(root) => read(&root),
        None => Ok(D::default()),
    }
}

fn read<D: Settings>(root: &Node) -> Result<D, ConfigError> {
    check_is_config(root, D::FILE)?;
    let keys = D::KEYS.iter().chain(Key::SHARED);
    let mut reader = Reader::new(keys.clone().map(|(path, _)| *path));
    let mut found = HashMap::new();
    reader.gather("", root, &mut found);

    let mut draft = D::default();
    let mut gates = Vec::new();
    for (name, gate) in GATES {
        let path = join(gates::SECTION, name);
        let Some(node) = found.get(&path) else {
            continue;
        };
        // Antrea takes a gate with no value as false, which its writer is unlikely to mean.
        let on = single(node).and_then(|text| scalar::boolean(text.unwrap_or_default()));
        if let Some(on) = reader.note(node.line, &path, on) {
            if let Some((_, set)) = D::GATES.iter().find(|(own, _)| own == name) {
                set(&mut draft, on);
            }
            reader.closed_gates.extend((!on).then_some(name));
            gates.push((node.line, path, gate, on));
        }
    }
    for (path, key) in keys {
        if let Some(node) = found.get(*path) {
            reader.apply(path, key, node, &mut draft);
        }
    }
    for (line, path, gate, on) in gates {
        reader.note(line, &path, gate.check(on, draft.has_proxy()));
    }
    for Conflict { keys, cause } in draft.conflicts() {
        let written = keys.iter().find_map(|key| found.get_key_value(*key));
        let (path, line) = written.map_or(("", root.line), |(path, node)| (path, node.line));
        reader.report(line, path, |_| cause);
    }
    reader.finish().map(|()| draft)
}

/// Catches what wraps a config, for which a list of unknown keys would hide the cause.
fn check_is_config(root: &Node, file: &str) -> Result<(), ConfigError> {
    let Value::Map(entries) = root.value() else {
        return Ok(());
    };
    for (key, _) in entries {
        if let Ok(Some(name)) = single(key)
            && (matches!(name, "apiVersion" | "kind" | "data") || name == file)
        {
            return Err(ConfigError::new(vec![Problem {
                line: Some(key.line),
                key: Some(name.to_owned()),
                cause: format!(
                    "this looks like a ConfigMap or another Kubernetes object; the file is \
                        only the text under a ConfigMap's {file}"
                ),
            }]));
        }
    }
    Ok(())
}

struct Reader {
    /// The paths of the keys and gates.
    leaves: BTreeSet<String>,
    /// The paths of what holds them.
    sections: BTreeSet<String>,
    /// The gates that the file itself sets to false.
    closed_gates: Vec<&'static str>,
    problems: Vec<Problem>,
    unlisted: usize,
}

impl Reader {
    fn new(keys: impl Iterator<Item = &'static str>) -> Self {
        let gates = GATES.iter().map(|(name, _)| join(gates::SECTION, name));
        let leaves: BTreeSet<String> = keys.map(str::to_owned).chain(gates).collect();
        let sections = leaves
            .iter()
            .flat_map(|path| path.match_indices('.').map(|(at, _)| path[..at].to_owned()))
            .collect();
        Self {
            leaves,
            sections,
            closed_gates: Vec::new(),
            problems: Vec::new(),
            unlisted: 0,
        }
    }

    /// Finds the value of each known key under `section`.
    fn gather<'a>(&mut self, section: &str, node: &'a Node, found: &mut HashMap<String, &'a Node>) {
        for (line, name, value) in self.entries(section, node) {
            let path = join(section, name);
            let nested = !name.contains('.');
            if nested && self.leaves.contains(&path) {
                found.insert(path, value);
            } else if nested && self.sections.contains(&path) {
                self.gather(&path, value, found);
            } else {
                self.report(line, &path, |this| this.explain_unknown(section, name));
            }
        }
    }

    /// The line, name and value of a map's entries, without those that repeat a name.
    fn entries<'a>(&mut self, path: &str, node: &'a Node) -> Vec<(usize, &'a str, &'a Node)> {
        let pairs = match node.value() {
            Value::Map(pairs) => pairs.as_slice(),
            Value::Unset => &[],
            other => {
                self.report(node.line, path, |_| {
                    mismatch("keys, each written as \"key: value\"", other)
                });
                &[]
            }
        };
        let mut first_lines = HashMap::new();
        let mut entries = Vec::new();
        for (key, value) in pairs {
            let Value::Scalar(name) = key.value() else {
                self.report(key.line, path, |_| mismatch("a key's name", key.value()));
                continue;
            };
            if let Some(first) = first_lines.get(name) {
                self.report(key.line, &join(path, name), |_| {
                    format!("is set twice, here and on line {first}")
                });
            } else {
                first_lines.insert(name, key.line);
                entries.push((key.line, name.as_str(), value));
            }
        }
        entries
    }

    fn apply<D: Settings>(&mut self, path: &str, key: &Key<D>, node: &Node, draft: &mut D) {
        match node.value() {
            Value::Unset => {}
            Value::List(items) if key.is_list() => {
                for item in items {
                    if let Key::Idle(Shape::Records(fields)) = key {
                        self.check_record(path, fields, item);
                        continue;
                    }
                    let applied = single(item).and_then(|text| {
                        key.apply(
                            draft,
                            &self.closed_gates,
                            text.ok_or("the list has an empty entry")?,
                        )
                    });
                    self.note(item.line, path, applied);
                }
            }
            other if key.is_list() && !matches!(key, Key::ReadSeveral(_)) => {
                self.report(node.line, path, |_| {
                    mismatch("a list, such as [a, b]", other)
                });
            }
            _ => {
                let applied = single(node).and_then(|text| {
                    key.apply(draft, &self.closed_gates, text.unwrap_or_default())
                });
                self.note(node.line, path, applied);
            }
        }
    }

    fn check_record(&mut self, path: &str, fields: &[&str], record: &Node) {
        for (line, name, _) in self.entries(path, record) {
            if !fields.contains(&name) {
                self.report(line, &join(path, name), |_| {
                    let nearest = fields.iter().min_by_key(|field| distance(name, field));
                    unknown("key", &join(path, nearest.unwrap_or(&"")))
                });
            }
        }
    }

    fn explain_unknown(&self, section: &str, name: &str) -> String {
        let path = join(section, name);
        if name == "<<" {
            return "YAML's merge keys are not supported; write the keys out".to_owned();
        }
        if self.leaves.contains(&path) || self.sections.contains(&path) {
            return "a dotted name is not a key; indent each part under the one before".to_owned();
        }
        // A right name at the wrong indent beats a sibling, unless that is only a slip away.
        let nearest = self
            .leaves
            .iter()
            .chain(&self.sections)
            .min_by_key(|known| {
                let (parent, leaf) = known.rsplit_once('.').unwrap_or(("", known));
                match (parent == section, distance(name, leaf)) {
                    (true, edits @ 0..=2) => (0, edits),
                    (false, edits @ 0..=1) => (1, edits),
                    (true, edits) => (2, edits),
                    (false, edits) => (3, edits),
                }
            });
        let what = match section {
            gates::SECTION => "feature gate",
            _ => "key",
        };
        unknown(what, nearest.map_or("", String::as_str))
    }

    fn note<T>(&mut self, line: usize, path: &str, result: Parsed<T>) -> Option<T> {
        result
            .map_err(|cause| self.report(line, path, |_| cause))
            .ok()
    }

    fn report(&mut self, line: usize, path: &str, cause: impl FnOnce(&Self) -> String) {
        if self.problems.len() == MAX_PROBLEMS {
            self.unlisted += 1;
            return;
        }
        self.problems.push(Problem {
            line: Some(line),
            key: (!path.is_empty()).then(|| clip(path).escape_debug().to_string()),
            cause: cause(self),
        });
    }

    fn finish(mut self) -> Result<(), ConfigError> {
        if self.unlisted > 0 {
            self.problems.push(Problem {
                line: None,
                key: None,
                cause: format!("and {} more problems", self.unlisted),
            });
        }
        if self.problems.is_empty() {
            Ok(())
        } else {
            Err(ConfigError::new(self.problems))
        }
    }
}

/// The text of a scalar, or `None` where it is unset.
fn single(node: &Node) -> Parsed<Option<&str>> {
    match node.value() {
        Value::Unset => Ok(None),
        Value::Scalar(text) if text.contains(char::REPLACEMENT_CHARACTER) => Err(format!(
            "{} has bytes that are not UTF-8; save the file as UTF-8",
            quoted(text)
        )),
        Value::Scalar(text) => Ok(Some(text)),
        other => Err(mismatch("a single value", other)),
    }
}

fn mismatch(expected: &str, found: &Value) -> String {
    let found = match found {
        Value::Unset => "nothing",
        Value::Scalar(text) => &quoted(text),
        Value::List(_) => "a list",
        Value::Map(_) => "a map",
    };
    format!("expected {expected}, but found {found}")
}

fn unknown(what: &str, nearest: &str) -> String {
    format!("unknown {what}; the nearest known name is {nearest}")
}

fn distance(typed: &str, known: &str) -> usize {
    strsim::osa_distance(&clip(typed).to_lowercase(), &known.to_lowercase())
}

fn join(section: &str, name: &str) -> String {
    match section {
        "" => name.to_owned(),
        _ => format!("{section}.{name}"),
    }
}
