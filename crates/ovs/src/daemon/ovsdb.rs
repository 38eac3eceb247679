//! Transactions on the configuration database (RFC 7047). They do what `ovs-vsctl` would, without
//! a process that reads the whole database each time, and notice when `ovs-vswitchd` has gone.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::tool::PATIENCE;
use super::{Control, Error, RunDir};
use crate::DatapathType;

/// The database's name, and that of the table with one row from which all others hang.
pub const ROOT: &str = "Open_vSwitch";
/// A key of the root's `other_config`.
pub const RESTORE_WAIT: &str = "flow-restore-wait";
/// How often a wait for `ovs-vswitchd` looks whether it still runs.
const GLANCE_MS: u32 = 100;

pub struct Database {
    run_dir: RunDir,
    server: Control,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uuid(String, String);

/// A column of any number of values, or of at most one.
#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub enum Set<T> {
    Many(IgnoredAny, Vec<T>),
    One(T),
}

impl<T> Set<T> {
    pub fn items(&self) -> &[T] {
        match self {
            Self::Many(_, items) => items,
            Self::One(item) => std::slice::from_ref(item),
        }
    }
}

/// A column of strings by key.
#[derive(Debug, Deserialize)]
#[serde(from = "(String, Vec<(String, String)>)")]
pub struct Map(pub BTreeMap<String, String>);

impl From<(String, Vec<(String, String)>)> for Map {
    fn from((_, pairs): (String, Vec<(String, String)>)) -> Self {
        Self(pairs.into_iter().collect())
    }
}

impl Map {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }
}

#[derive(Deserialize)]
struct Progress {
    next_cfg: i64,
    cur_cfg: i64,
}

impl Database {
    pub(super) fn new(run_dir: RunDir, server: Control) -> Self {
        Self { run_dir, server }
    }

    /// Every row of a table.
    pub fn select<T: DeserializeOwned>(
        &mut self,
        table: &str,
        columns: &[&str],
    ) -> Result<Vec<T>, Error> {
        rows(self.transact(vec![select(table, columns)])?.pop())
    }

    /// All or nothing. Returns once `ovs-vswitchd` has acted on it.
    pub fn apply(&mut self, mut operations: Vec<Value>) -> Result<(), Error> {
        let mut switch = self.run_dir.connect()?;
        operations.push(mutate(ROOT, None, json!([["next_cfg", "+=", 1]])));
        self.transact(operations)?;
        let (start, mut progress) = (Instant::now(), self.progress()?);
        let wanted = progress.next_cfg;
        while progress.cur_cfg < wanted {
            if !switch.is_alive() {
                // For the error that says so.
                switch.call("version", &[])?;
            }
            if start.elapsed() > PATIENCE {
                let command = "ovs-vswitchd's change of configuration".to_owned();
                let limit = PATIENCE;
                return Err(Error::Stalled { command, limit });
            }
            let wait = json!({
                "op": "wait", "table": ROOT, "where": [], "timeout": GLANCE_MS,
                "columns": ["cur_cfg"], "until": "!=", "rows": [{"cur_cfg": progress.cur_cfg}],
            });
            self.server.request("transact", json!([ROOT, wait]))?;
            progress = self.progress()?;
        }
        Ok(())
    }

    /// All or nothing. Returns a result for each operation.
    pub fn transact(&mut self, mut operations: Vec<Value>) -> Result<Vec<Value>, Error> {
        operations.insert(0, ROOT.into());
        let results = match self.server.request("transact", operations.into())? {
            Value::Array(results) => results,
            other => return Err(Error::unreadable("ovsdb-server", &other.to_string())),
        };
        match results.iter().find(|result| result.get("error").is_some()) {
            Some(failure) => Err(Error::refused("a transaction", &failure.to_string())),
            None => Ok(results),
        }
    }

    fn progress(&mut self) -> Result<Progress, Error> {
        let root = self.select(ROOT, &["next_cfg", "cur_cfg"])?.pop();
        root.ok_or_else(|| Error::unreadable("ovsdb-server", "the database is empty"))
    }
}

fn rows<T: DeserializeOwned>(result: Option<Value>) -> Result<Vec<T>, Error> {
    let result = result.unwrap_or_default();
    Vec::deserialize(&result["rows"])
        .map_err(|_| Error::unreadable("ovsdb-server", &result.to_string()))
}

fn select(table: &str, columns: &[&str]) -> Value {
    json!({"op": "select", "table": table, "where": [], "columns": columns})
}

/// Other operations of the transaction refer to the row as [`inserted`] with this label.
pub fn insert(table: &str, label: &str, row: Value) -> Value {
    json!({"op": "insert", "table": table, "uuid-name": label, "row": row})
}

pub fn inserted(label: &str) -> Value {
    json!(["named-uuid", label])
}

/// Of the row with this name, or of all.
pub fn mutate(table: &str, name: Option<&str>, mutations: Value) -> Value {
    json!({"op": "mutate", "table": table, "where": named(name), "mutations": mutations})
}

pub fn update(table: &str, name: Option<&str>, columns: Value) -> Value {
    json!({"op": "update", "table": table, "where": named(name), "row": columns})
}

fn named(name: Option<&str>) -> Value {
    Value::from_iter(name.map(|name| json!(["name", "==", name])))
}

pub fn set(items: impl IntoIterator<Item: Serialize>) -> Value {
    json!(["set", Vec::from_iter(items)])
}

pub fn map<K: Serialize, V: Serialize>(pairs: impl IntoIterator<Item = (K, V)>) -> Value {
    json!(["map", Vec::from_iter(pairs)])
}

pub fn datapath_name(datapath: DatapathType) -> &'static str {
    match datapath {
        DatapathType::System => "system",
        DatapathType::Netdev => "netdev",
    }
}
