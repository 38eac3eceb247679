//! Puts the plugin and its network config where the container runtime looks for them.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tracing::{info, warn};

use super::Error;
use crate::file::{self, Durability};

pub const PLUGIN: &str = "seine-cni";
pub const CONFIG_NAME: &str = "10-seine.conflist";

/// Not 1.1.0, though the plugin speaks it. A runtime would then call STATUS, and kubelet would mark
/// the Node NotReady while the agent is down or the range is full, which evicts Pods that work.
const CNI_VERSION: &str = "1.0.0";

/// A runtime sends a Pod's hostPorts only to a plugin that declares the capability.
fn config(host_ports: bool) -> String {
    let capabilities = match host_ports {
        true => r#", "capabilities": { "portMappings": true }"#,
        false => "",
    };
    format!(
        r#"{{
  "cniVersion": "{CNI_VERSION}",
  "name": "seine",
  "plugins": [{{ "type": "{PLUGIN}"{capabilities} }}]
}}
"#
    )
}

/// Installs the `seine-cni` that is beside the running executable.
pub fn install_binary(bin_dir: &Path) -> Result<(), Error> {
    let agent = std::env::current_exe().map_err(Error::io("read", Path::new("/proc/self/exe")))?;
    let source = agent.with_file_name(PLUGIN);
    let plugin = fs::read(&source).map_err(Error::io("read", &source))?;
    install(bin_dir, PLUGIN, &plugin, 0o755)
}

/// The runtime reports the Node's network as ready once this file exists.
pub fn install_config(conf_dir: &Path, host_ports: bool) -> Result<(), Error> {
    install(conf_dir, CONFIG_NAME, config(host_ports).as_bytes(), 0o644)?;
    if let Some(other) = config_ahead_of_ours(conf_dir) {
        warn!(
            ?other,
            "another network config sorts before {CONFIG_NAME}; the runtime gives new Pods to that \
             plugin until the file is removed"
        );
    }
    Ok(())
}

/// Leaves a file that is already right alone: runtimes watch these folders, and reload.
fn install(folder: &Path, name: &str, bytes: &[u8], mode: u32) -> Result<(), Error> {
    let path = folder.join(name);
    let has_mode = fs::metadata(&path).is_ok_and(|file| file.permissions().mode() & 0o777 == mode);
    if has_mode && fs::read(&path).is_ok_and(|installed| installed == bytes) {
        return Ok(());
    }
    fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
    file::replace(&path, bytes, mode, Durability::Synced).map_err(Error::io("install", &path))?;
    info!(?path, "installed");
    Ok(())
}

fn config_ahead_of_ours(conf_dir: &Path) -> Option<OsString> {
    let is_config = |name: &OsString| {
        let extension = Path::new(name).extension().and_then(|text| text.to_str());
        matches!(extension, Some("conf" | "conflist" | "json"))
    };
    let entries = fs::read_dir(conf_dir).ok()?.flatten();
    let first = entries
        .map(|entry| entry.file_name())
        .filter(is_config)
        .min();
    first.filter(|first| first != CONFIG_NAME)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use tempfile::TempDir;

    use super::*;

    #[test]
    fn a_file_is_replaced_only_when_its_bytes_or_mode_differ() {
        let folder = TempDir::new().unwrap();
        let bin_dir = folder.path().join("opt/cni/bin");
        let path = bin_dir.join(PLUGIN);
        let installed = |bytes: &[u8]| {
            install(&bin_dir, PLUGIN, bytes, 0o755).unwrap();
            assert_eq!(fs::read(&path).unwrap(), bytes);
            let file = fs::metadata(&path).unwrap();
            assert_eq!(file.mode() & 0o777, 0o755);
            file.ino()
        };
        let first = installed(b"one");
        assert_eq!(installed(b"one"), first);
        assert_ne!(installed(b"two"), first);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        installed(b"two");
    }

    #[test]
    fn the_capability_is_declared_only_where_host_ports_are_on() {
        let declared = |host_ports| {
            let config: serde_json::Value = serde_json::from_str(&config(host_ports)).unwrap();
            config["plugins"][0]["capabilities"]["portMappings"].as_bool()
        };
        assert_eq!([true, false].map(declared), [Some(true), None]);
    }

    #[test]
    fn only_a_config_that_sorts_first_is_in_the_way() {
        let folder = TempDir::new().unwrap();
        install_config(folder.path(), true).unwrap();
        let written = fs::read(folder.path().join(CONFIG_NAME)).unwrap();
        let config: serde_json::Value = serde_json::from_slice(&written).unwrap();
        assert_eq!(config["plugins"][0]["type"], PLUGIN);

        for name in ["99-loopback.conf", "00-old.conflist.bak"] {
            fs::write(folder.path().join(name), "{}").unwrap();
        }
        assert_eq!(config_ahead_of_ours(folder.path()), None);
        fs::write(folder.path().join("10-antrea.conflist"), "{}").unwrap();
        let other = config_ahead_of_ours(folder.path());
        assert_eq!(other.unwrap(), "10-antrea.conflist");
    }
}
