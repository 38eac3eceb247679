//! What kubelet keeps of containers' logs. Nothing here needs the API server.

use std::fs;
use std::path::{Path, PathBuf};

use seine_lab::{Lab, Node};

/// The lines of every container of that name that has run on the Node, oldest first.
pub fn container_log(lab: &Lab, node: Node, container: &str) -> String {
    let Ok(root) = lab.node_root(node) else {
        return String::new();
    };
    let pods = children(&root.join("var/log/pods"));
    let files = pods.flat_map(|pod| children(&pod.join(container)));
    let text: String = files
        .filter_map(|file| fs::read_to_string(file).ok())
        .collect();
    // Each line is `TIME STREAM TAG TEXT`.
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_by_key(|line| line.split(' ').next());
    let texts = lines.iter().filter_map(|line| line.splitn(4, ' ').nth(3));
    texts.flat_map(|text| [text, "\n"]).collect()
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}
