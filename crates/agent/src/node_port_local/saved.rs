//! `node-port-local.json`: which Pod has which port, kept over restarts and reboots.

use std::path::Path;

use seine_model::{Family, Frontend, HostPort, Protocol};
use serde::{Deserialize, Serialize};

use super::annotation::FamilyName;
use crate::file::Durability;
use crate::state_file::StateFile;

pub fn file(state_dir: &Path) -> StateFile {
    StateFile {
        path: state_dir.join("node-port-local.json"),
        format: 1,
        durability: Durability::Synced,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved {
    pub pods: Vec<SavedPod>,
    pub freed: Vec<Freed>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedPod {
    pub namespace: String,
    pub name: String,
    /// As the runtime knows it.
    pub uid: String,
    pub ports: Vec<HostPort>,
}

/// The ports of one family and protocol that have been used, in the order of their release.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Freed {
    #[serde(with = "FamilyName")]
    pub family: Family,
    pub protocol: Protocol,
    pub ports: Vec<u16>,
}

impl Saved {
    pub fn held(&self) -> impl Iterator<Item = Frontend> {
        let ports = self.pods.iter().flat_map(|pod| &pod.ports);
        ports.map(|port| port.frontend)
    }
}

impl Freed {
    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        let ports = self.ports.iter();
        ports.map(|port| Frontend::on_node(self.family, *port, self.protocol))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    const FORMAT_1: &[u8] = include_bytes!("fixtures/node-port-local-format-1.json");

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        let folder = TempDir::new().unwrap();
        let file = file(folder.path());
        fs::write(&file.path, FORMAT_1).unwrap();
        let saved: Saved = file.load().unwrap();
        let held = Vec::from_iter(saved.held().map(|port| port.to_string()));
        assert_eq!(held, ["0.0.0.0:61002/TCP", "[::]:61000/UDP"]);

        file.save(&saved).unwrap();
        let json = crate::seal::unsealed;
        assert_eq!(json(&fs::read(&file.path).unwrap()), json(FORMAT_1));
    }

    #[test]
    fn any_file_is_refused_or_can_be_saved_again() {
        let folder = TempDir::new().unwrap();
        let file = StateFile {
            durability: Durability::Unsynced,
            ..file(folder.path())
        };
        let json = seine_damage::json(serde_json::from_slice(FORMAT_1).unwrap(), 300);
        let files = json.map(|it| it.to_string().into_bytes());
        for bytes in files.chain(seine_damage::bytes(FORMAT_1, 300)) {
            fs::write(&file.path, bytes).unwrap();
            let saved: Saved = file.load().unwrap_or_default();
            file.save(&saved).unwrap();
            assert_eq!(file.load::<Saved>().unwrap(), saved);
        }
    }
}
