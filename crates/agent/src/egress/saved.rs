//! Keeps in `egress.json` what an agent needs to gossip before the API server answers.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use seine_membership::SavedKeys;
use seine_model::{DualStack, InterfaceName};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::{info, warn};

use super::plan::Layout;
use crate::file::{self, Durability};
use crate::seal;

const FORMAT: u64 = 1;
const RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved {
    pub link: Option<Link>,
    pub plan: Option<Layout>,
    pub keys: SavedKeys,
}

/// Where this Node gossips and holds addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub interface: InterfaceName,
    pub addresses: DualStack<IpAddr>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    format: u64,
    node: String,
    state: Saved,
}

/// Each completes "the file ...".
#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error("cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    /// The parser's own words could quote a key.
    #[error("is damaged at line {}, column {}", .0.line(), .0.column())]
    Damaged(#[from] serde_json::Error),
    #[error("has format {0}, and this release reads format {FORMAT}")]
    Format(u64),
    #[error("is that of Node {0:?}")]
    Foreign(String),
}

#[derive(Clone)]
pub struct Store {
    node: String,
    path: PathBuf,
}

impl Store {
    pub fn new(node: &str, state_dir: &Path) -> Self {
        Self {
            node: node.to_owned(),
            path: state_dir.join("egress.json"),
        }
    }

    /// A file that is of no use counts as none: the API server has all that was in it.
    pub fn load(&self) -> Saved {
        self.read().unwrap_or_else(|unusable| {
            warn!(
                "{} {unusable}; renewing the Egress IPs that this Node holds, and taking no others until the API server answers",
                self.path.display()
            );
            Saved::default()
        })
    }

    /// For when Egress is off. The file has keys in it, and would be stale by the time it is on.
    pub fn discard(&self) {
        if let Err(error) = file::remove(&self.path)
            && error.kind() != ErrorKind::NotFound
        {
            warn!(path = ?self.path, %error, "cannot remove the saved state of Egress");
        }
    }

    /// Saves every change, on a thread that may wait for the disk.
    pub async fn keep(&self, mut state: watch::Receiver<Saved>) -> Infallible {
        let mut failing = false;
        while state.changed().await.is_ok() {
            let (store, saved) = (self.clone(), state.borrow_and_update().clone());
            let result = tokio::task::spawn_blocking(move || store.write(saved)).await;
            match result.unwrap_or_else(|error| Err(error.into())) {
                Ok(()) if std::mem::take(&mut failing) => info!(path = ?self.path, "saved again"),
                Ok(()) => {}
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        warn!(path = ?self.path, %error, "cannot save the state of Egress; will retry");
                    }
                    tokio::time::sleep(RETRY).await;
                    state.mark_changed();
                }
            }
        }
        std::future::pending().await
    }

    fn read(&self) -> Result<Saved, Unusable> {
        #[derive(Deserialize)]
        struct Header {
            format: u64,
        }
        let bytes = match file::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Saved::default()),
            bytes => bytes?,
        };
        seal::check(&bytes)?;
        let Header { format } = serde_json::from_slice(&bytes)?;
        if format != FORMAT {
            return Err(Unusable::Format(format));
        }
        let Contents { node, state, .. } = serde_json::from_slice(&bytes)?;
        match node == self.node {
            true => Ok(state),
            false => Err(Unusable::Foreign(node)),
        }
    }

    fn write(&self, state: Saved) -> io::Result<()> {
        let (format, node) = (FORMAT, self.node.clone());
        let bytes = seal::seal(&Contents {
            format,
            node,
            state,
        })?;
        // A loss of power takes the kernel's table too, and without that the plan is not used.
        file::replace(&self.path, &bytes, 0o600, Durability::Unsynced)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use tempfile::TempDir;

    use super::*;

    const FORMAT_1: &[u8] = include_bytes!("fixtures/egress-format-1.json");

    fn store_with(node: &str, bytes: &[u8]) -> (TempDir, Store) {
        let folder = TempDir::new().unwrap();
        let store = Store::new(node, folder.path());
        fs::write(&store.path, bytes).unwrap();
        (folder, store)
    }

    #[test]
    fn format_1_is_read_and_written_unchanged_for_root_alone() {
        let (_folder, store) = store_with("node1", FORMAT_1);
        let saved = store.read().unwrap();
        let plan = saved.plan.as_ref().unwrap();
        assert!(plan.allows("node2", "198.18.9.1".parse().unwrap()));
        assert_ne!(saved.keys, SavedKeys::default());

        store.write(saved).unwrap();
        let json = seal::unsealed;
        assert_eq!(json(&fs::read(&store.path).unwrap()), json(FORMAT_1));
        let mode = fs::metadata(&store.path).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600);
    }

    #[test]
    fn a_file_of_no_use_is_named_for_what_it_is_and_counts_as_none() {
        for (node, bytes, problem) in [
            ("node1", &FORMAT_1[..100], "is damaged at line"),
            ("node1", b"", "is damaged"),
            ("node1", br#"{"format": 1}"#, "is damaged"),
            ("node1", br#"{"format": 2}"#, "has format 2"),
            ("node2", FORMAT_1, r#"is that of Node "node1""#),
        ] {
            let (_folder, store) = store_with(node, bytes);
            let message = store.read().unwrap_err().to_string();
            assert!(message.starts_with(problem), "{message}");
            assert_eq!(store.load(), Saved::default());
        }
    }

    #[test]
    fn any_file_is_refused_or_gives_a_plan() {
        let json = seine_damage::json(serde_json::from_slice(FORMAT_1).unwrap(), 400);
        let files = json.map(|it| it.to_string().into_bytes());
        let (_folder, store) = store_with("node1", b"");
        let mut planned = 0;
        for bytes in files.chain(seine_damage::bytes(FORMAT_1, 400)) {
            fs::write(&store.path, bytes).unwrap();
            planned += store.load().plan.map(|it| it.plan()).iter().count();
        }
        assert!(planned > 20, "{planned}");
    }
}
