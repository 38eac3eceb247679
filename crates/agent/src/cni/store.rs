//! Keeps the ledger in `pods.json`.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tracing::warn;

use super::Error;
use super::ledger::Ledger;
use crate::file::{self, Durability};

pub const FORMAT: u64 = 1;

pub struct Store {
    path: PathBuf,
}

impl Store {
    pub fn open(state_dir: &Path) -> Result<Self, Error> {
        fs::create_dir_all(state_dir).map_err(Error::io("create", state_dir))?;
        let path = state_dir.join("pods.json");
        Ok(Self { path })
    }

    /// A missing or damaged file gives an empty ledger, for the caller to fill from the kernel.
    pub fn load(&self) -> Result<Ledger, Error> {
        #[derive(Deserialize)]
        struct Header {
            format: u64,
        }
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Ledger::default()),
            bytes => bytes.map_err(Error::io("read", &self.path))?,
        };
        let ledger = match serde_json::from_slice(&bytes) {
            Ok(Header { format: found }) if found > FORMAT => {
                let path = self.path.clone();
                return Err(Error::NewerFormat { path, found });
            }
            header => header.and_then(|_| serde_json::from_slice(&bytes)),
        };
        Ok(ledger.unwrap_or_else(|error| {
            let (path, aside) = (&self.path, self.path.with_extension("json.damaged"));
            warn!(?path, ?aside, %error, "the record of Pods is damaged; rebuilding it from the kernel");
            if let Err(error) = fs::rename(path, &aside) {
                warn!(?path, %error, "cannot move the damaged file aside");
            }
            Ledger::default()
        }))
    }

    pub fn save(&self, ledger: &Ledger) -> Result<(), Error> {
        #[derive(Serialize)]
        struct Saved<'a> {
            format: u64,
            #[serde(flatten)]
            ledger: &'a Ledger,
        }
        let format = FORMAT;
        serde_json::to_vec(&Saved { format, ledger })
            .map_err(io::Error::from)
            // What a loss of power takes from the file describes sandboxes that it took too.
            .and_then(|bytes| file::replace(&self.path, &bytes, 0o600, Durability::Unsynced))
            .map_err(Error::io("write", &self.path))
    }
}

#[cfg(test)]
mod tests {
    use seine_api::cni::Attachment;
    use seine_model::PodCidr;
    use serde_json::Value;
    use tempfile::TempDir;

    use super::*;

    const FORMAT_1: &[u8] = include_bytes!("fixtures/pods-format-1.json");

    fn store_with(bytes: &[u8]) -> (TempDir, Store) {
        let folder = TempDir::new().unwrap();
        let store = Store::open(folder.path()).unwrap();
        fs::write(&store.path, bytes).unwrap();
        (folder, store)
    }

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        let (_folder, store) = store_with(FORMAT_1);
        let ledger = store.load().unwrap();
        let attachment = Attachment {
            container: "c1".to_owned().try_into().unwrap(),
            interface: "eth0".parse().unwrap(),
        };
        let record = ledger.find(&attachment).unwrap();
        assert_eq!(record.addresses.to_string(), "10.244.1.2,fd5e:1::2");
        let cidr: PodCidr = "10.244.1.0/24".parse().unwrap();
        let next = ledger
            .next([cidr].into_iter().collect(), &Default::default())
            .unwrap();
        assert_eq!(next.to_string(), "10.244.1.10");

        store.save(&ledger).unwrap();
        let json = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
        assert_eq!(json(&fs::read(&store.path).unwrap()), json(FORMAT_1));
    }

    #[test]
    fn a_damaged_file_is_kept_aside() {
        for bytes in [&FORMAT_1[..100], b"", b"\0\0\0", br#"{"format": 1}"#] {
            let (folder, store) = store_with(bytes);
            assert_eq!(store.load().unwrap(), Ledger::default());
            let aside = folder.path().join("pods.json.damaged");
            assert_eq!(fs::read(aside).unwrap(), bytes);
            assert_eq!(store.load().unwrap(), Ledger::default());
        }
    }

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let newer = br#"{"format": 2, "records": []}"#;
        let (_folder, store) = store_with(newer);
        let message = store.load().unwrap_err().to_string();
        assert!(message.contains("pods.json has format 2"), "{message}");
        assert_eq!(fs::read(&store.path).unwrap(), newer);
    }
}
