//! The database's file, and the settings in it that belong to no bridge.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tracing::{info, warn};

use super::ovsdb::{self, RESTORE_WAIT, ROOT};
use super::{Error, RunDir, tool};
use crate::DatapathType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    Kept,
    Empty,
}

pub fn file(run_dir: &RunDir) -> PathBuf {
    run_dir.path().join("conf.db")
}

/// Leaves a file that the installed `ovsdb-server` can serve. It lists the ports, which a new
/// `ovs-vswitchd` would otherwise take out of the kernel's datapath, so it is kept if it can be.
pub fn prepare(run_dir: &RunDir) -> Result<Contents, Error> {
    let file = file(run_dir);
    if file.exists() {
        match convert(run_dir) {
            Ok(()) => return Ok(Contents::Kept),
            Err(error @ Error::Refused { .. }) => warn!(%error, "the database is damaged"),
            Err(error) => return Err(error),
        }
    }
    // Made first, so that a fault of the tool's or of the disk's costs no database.
    let fresh = file.with_extension("db.new");
    drop(fs::remove_file(&fresh));
    ovsdb_tool(run_dir, "create", fresh.clone())?;
    drop(fs::rename(&file, file.with_extension("db.damaged")));
    fs::rename(fresh, file).map_err(Error::failed_to("put the new database in place"))?;
    Ok(Contents::Empty)
}

/// Reads the schema alone. The server itself drops a record that was cut short.
fn convert(run_dir: &RunDir) -> Result<(), Error> {
    if ovsdb_tool(run_dir, "needs-conversion", file(run_dir))?.trim() == "yes" {
        info!("converting the database to this version's schema");
        ovsdb_tool(run_dir, "convert", file(run_dir))?;
    }
    Ok(())
}

fn ovsdb_tool(run_dir: &RunDir, verb: &str, file: PathBuf) -> Result<String, Error> {
    let mut command = run_dir.command("ovsdb-tool");
    tool::run(command.arg(verb).arg(file), "", tool::PATIENCE)
}

/// Before each start of `ovs-vswitchd`, which has no flows then. It leaves the kernel's cached
/// flows alone, and makes no new ones, until the agent ends the wait.
pub fn ready_for_switch(run_dir: &RunDir, datapath: DatapathType) -> Result<(), Error> {
    const THREADS: [&str; 2] = ["n-handler-threads", "n-revalidator-threads"];
    let mut database = run_dir.database()?;
    let mut operations = Vec::new();
    if database.select::<Value>(ROOT, &[])?.is_empty() {
        operations.push(ovsdb::insert(ROOT, "root", json!({})));
    }
    let mut settings = vec![(RESTORE_WAIT, "true")];
    // There the main thread does all the forwarding, and handles its own misses.
    if datapath == DatapathType::Netdev {
        settings.extend(THREADS.map(|key| (key, "1")));
    }
    let keys = ovsdb::set(THREADS.into_iter().chain([RESTORE_WAIT]));
    let mutations = json!([
        ["other_config", "delete", keys],
        ["other_config", "insert", ovsdb::map(settings)],
    ]);
    operations.push(ovsdb::mutate(ROOT, None, mutations));
    database.transact(operations).map(drop)
}
