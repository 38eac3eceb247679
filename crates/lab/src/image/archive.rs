//! The archive: an OCI image layout, with the `manifest.json` that Docker's tools look for.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::path::Path;

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::layer::{Layer, append_file};
use super::name::Name;
use crate::error::Context;
use crate::{Result, process, tools};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

fn sha256(content: &[u8]) -> String {
    digest(&SHA256, content)
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

#[derive(Default)]
struct Contents(BTreeMap<String, Vec<u8>>);

struct Blob {
    path: String,
    descriptor: Value,
}

impl Contents {
    fn blob(&mut self, media_type: &str, content: Vec<u8>) -> Blob {
        let hash = sha256(&content);
        let descriptor = json!({"mediaType": media_type, "digest": format!("sha256:{hash}"), "size": content.len()});
        let path = format!("blobs/sha256/{hash}");
        self.0.insert(path.clone(), content);
        Blob { path, descriptor }
    }

    fn json(&mut self, path: &str, value: &Value) {
        self.0.insert(path.into(), value.to_string().into());
    }
}

pub fn write(name: &Name, config: &Value, layers: &[Layer]) -> Result<Vec<u8>> {
    let mut contents = Contents::default();
    let (mut blobs, mut diff_ids) = (Vec::new(), Vec::new());
    for layer in layers {
        let tar = layer.to_tar().could_not("write a layer")?;
        diff_ids.push(format!("sha256:{}", sha256(&tar)));
        // The program is fast in a debug build too, which a Rust library is not.
        let mut gzip = tools::command("gzip")?;
        let compressed =
            process::pipe(gzip.args(["--no-name", "--fast"]).env_remove("GZIP"), &tar)?;
        blobs.push(contents.blob("application/vnd.oci.image.layer.v1.tar+gzip", compressed));
    }

    let architecture = match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let config = json!({
        "architecture": architecture,
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
    });
    let config = contents.blob(
        "application/vnd.oci.image.config.v1+json",
        config.to_string().into(),
    );
    let descriptors: Vec<_> = blobs.iter().map(|blob| &blob.descriptor).collect();
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": config.descriptor,
        "layers": descriptors,
    });
    let mut manifest = contents
        .blob(MANIFEST, manifest.to_string().into())
        .descriptor;
    manifest["platform"] = json!({"architecture": architecture, "os": "linux"});
    manifest["annotations"] = json!({
        "io.containerd.image.name": name.full(),
        "org.opencontainers.image.ref.name": name.tag,
    });

    contents.json("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}));
    contents.json(
        "index.json",
        &json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.index.v1+json",
            "manifests": [manifest],
        }),
    );
    let paths: Vec<_> = blobs.iter().map(|blob| &blob.path).collect();
    contents.json(
        "manifest.json",
        &json!([{"Config": config.path, "RepoTags": [name.full()], "Layers": paths}]),
    );

    let mut tar = tar::Builder::new(Vec::new());
    for (path, content) in &contents.0 {
        append_file(&mut tar, Path::new(path), 0o644, content).could_not("write the archive")?;
    }
    tar.into_inner().could_not("write the archive")
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn sample(files: [&str; 2]) -> Vec<u8> {
        let mut layer = Layer::default();
        files.iter().for_each(|path| layer.text(path, path));
        write(&Name::parse("a", "1").unwrap(), &json!({}), &[layer]).unwrap()
    }

    #[test]
    fn the_same_files_give_the_same_bytes() {
        assert!(sample(["/a/b", "/c"]) == sample(["/c", "/a/b"]));
        assert!(sample(["/a/b", "/c"]) != sample(["/a/b", "/d"]));
    }

    #[test]
    fn both_manifests_lead_to_the_same_blobs() {
        let mut entries = BTreeMap::new();
        for entry in tar::Archive::new(&sample(["/a", "/b"])[..])
            .entries()
            .unwrap()
        {
            let (mut entry, mut content) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut content).unwrap();
            entries.insert(entry.path().unwrap().display().to_string(), content);
        }
        let parse = |path: &str| serde_json::from_slice::<Value>(&entries[path]).unwrap();
        let follow = |descriptor: &Value| {
            let hash = descriptor["digest"]
                .as_str()
                .unwrap()
                .strip_prefix("sha256:")
                .unwrap();
            let path = format!("blobs/sha256/{hash}");
            assert_eq!(sha256(&entries[&path]), hash);
            assert_eq!(descriptor["size"], entries[&path].len());
            path
        };
        let manifest = parse(&follow(&parse("index.json")["manifests"][0]));
        let docker = &parse("manifest.json")[0];
        assert_eq!(docker["Config"], follow(&manifest["config"]));
        assert_eq!(docker["Layers"][0], follow(&manifest["layers"][0]));
    }
}
