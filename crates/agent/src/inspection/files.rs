//! The Node's own state, for a support bundle. Each file is chosen by name, and none holds a key.

use std::fs;
use std::process::Command;

use seine_api::query::File;

use super::Inspector;

const KERNEL_FILES: [&str; 6] = [
    "version",
    "net/dev",
    "net/route",
    "net/ipv6_route",
    "net/if_inet6",
    "net/stat/nf_conntrack",
];

fn file(name: &str, text: Result<String, impl ToString>) -> File {
    File {
        name: name.to_owned(),
        text: text.unwrap_or_else(|error| format!("not collected: {}\n", error.to_string())),
    }
}

fn nftables() -> Result<String, String> {
    let listed = Command::new("nft")
        .args(["list", "table", "inet", "seine"])
        .output();
    let listed = listed.map_err(|error| error.to_string())?;
    match listed.status.success() {
        true => Ok(String::from_utf8_lossy(&listed.stdout).into_owned()),
        false => Err(String::from_utf8_lossy(&listed.stderr).into_owned()),
    }
}

impl Inspector<'_> {
    pub(super) async fn files(&self) -> Vec<File> {
        let pods = self.options.state_dir.join("pods.json");
        let read = tokio::task::spawn_blocking(move || {
            let kernels = KERNEL_FILES.map(|path| {
                let name = format!("proc-{}.txt", path.replace('/', "-"));
                file(&name, fs::read_to_string(format!("/proc/{path}")))
            });
            let own = [
                file("nftables.txt", nftables()),
                file("pods.json", fs::read_to_string(pods)),
            ];
            Vec::from_iter(kernels.into_iter().chain(own))
        });
        let mut files = read.await.unwrap_or_default();
        files.push(file("metrics.txt", self.scrape().await));
        files
    }
}
