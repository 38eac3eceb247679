//! Keeps the ledger in `pods.json`.

use std::fs;
use std::path::Path;

use super::Error;
use super::ledger::Ledger;
use crate::file::Durability;
use crate::state_file::StateFile;

pub struct Store(StateFile);

impl Store {
    pub fn open(state_dir: &Path) -> Result<Self, Error> {
        fs::create_dir_all(state_dir).map_err(Error::io("create", state_dir))?;
        Ok(Self(StateFile {
            path: state_dir.join("pods.json"),
            format: 1,
            // What a loss of power takes from the file describes sandboxes that it took too.
            durability: Durability::Unsynced,
        }))
    }

    /// A missing or damaged file gives an empty ledger, for the caller to fill from the kernel.
    pub fn load(&self) -> Result<Ledger, Error> {
        Ok(self.0.load()?)
    }

    pub fn save(&self, ledger: &Ledger) -> Result<(), Error> {
        Ok(self.0.save(ledger)?)
    }
}

#[cfg(test)]
mod tests {
    use seine_api::cni::Attachment;
    use seine_model::{PodCidr, PodLink};
    use tempfile::TempDir;

    use super::*;

    const FORMAT_1: &[u8] = include_bytes!("fixtures/pods-format-1.json");

    fn store_with(bytes: &[u8]) -> (TempDir, Store) {
        let folder = TempDir::new().unwrap();
        let store = Store::open(folder.path()).unwrap();
        fs::write(&store.0.path, bytes).unwrap();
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
        let json = crate::seal::unsealed;
        assert_eq!(json(&fs::read(&store.0.path).unwrap()), json(FORMAT_1));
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
        assert_eq!(fs::read(&store.0.path).unwrap(), newer);
    }

    #[test]
    fn a_huge_file_is_kept_aside_unread() {
        let (folder, store) = store_with(b"");
        let file = fs::File::create(&store.0.path).unwrap();
        file.set_len(1 << 36).unwrap();
        assert_eq!(store.load().unwrap(), Ledger::default());
        assert!(folder.path().join("pods.json.damaged").exists());
    }

    #[test]
    fn whatever_the_file_says_no_running_pods_address_is_given_out() {
        let address = "10.244.1.2".parse().unwrap();
        let links = [(PodLink::new([1; 5]), [address].into_iter().collect())].into();
        let cidr: PodCidr = "10.244.1.0/29".parse().unwrap();
        let json = seine_damage::json(serde_json::from_slice(FORMAT_1).unwrap(), 500);
        let files = json.map(|it| it.to_string().into_bytes());
        let (_folder, store) = store_with(b"");
        for bytes in files.chain(seine_damage::bytes(FORMAT_1, 500)) {
            fs::write(&store.0.path, bytes).unwrap();
            let mut ledger = store.load().unwrap_or_default();
            ledger.adopt(&links);
            let next = ledger.next([cidr].into_iter().collect(), &Default::default());
            let mut next = next.unwrap().iter();
            assert!(next.all(|it| it != address && cidr.pod_index(it).is_some()));
        }
    }
}
