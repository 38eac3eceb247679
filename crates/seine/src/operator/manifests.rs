//! Reads Kubernetes objects from files, as `kubectl -f` takes them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// A folder stands for the files in it that have one of `extensions`, and `-` for standard input.
pub fn files(paths: &[PathBuf], extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let entries = fs::read_dir(path).and_then(|it| it.map(|it| Ok(it?.path())).collect());
        let mut found: Vec<PathBuf> = entries.with_context(|| path.display().to_string())?;
        found.retain(|it| {
            it.extension()
                .is_some_and(|it| extensions.iter().any(|known| it == *known))
        });
        ensure!(
            !found.is_empty(),
            "{} has no file that ends in {}",
            path.display(),
            extensions.join(", ")
        );
        found.sort();
        files.extend(found);
    }
    Ok(files)
}

pub const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// Each YAML or JSON document that is not empty.
pub fn documents(mut from: impl Read) -> Result<Vec<Value>> {
    let mut options = serde_saphyr::Options::default();
    // A cluster's dump is as large as the cluster. The limits on nesting and on aliases stay.
    let budget = options.budget.get_or_insert_default();
    budget.max_reader_input_bytes = None;
    for limit in [
        &mut budget.max_documents,
        &mut budget.max_events,
        &mut budget.max_nodes,
        &mut budget.max_total_scalar_bytes,
        &mut budget.max_buffered_comment_events,
    ] {
        *limit = usize::MAX;
    }
    let mut documents = Vec::new();
    for document in serde_saphyr::read_with_options::<_, Value>(&mut from, options) {
        documents.extend(Some(document?).filter(|it| !it.is_null()));
    }
    Ok(documents)
}

/// With the items of a list in its place.
pub fn objects(path: &Path) -> Result<Vec<Value>> {
    let read = || {
        let documents = match path == Path::new("-") {
            true => documents(io::stdin())?,
            false => documents(File::open(path)?)?,
        };
        let mut objects = Vec::new();
        for mut document in documents {
            let is_list = document["kind"]
                .as_str()
                .is_some_and(|it| it.ends_with("List"));
            match document
                .get_mut("items")
                .filter(|_| is_list)
                .map(Value::take)
            {
                Some(Value::Array(items)) => objects.extend(items),
                Some(Value::Null) => {}
                _ => objects.push(document),
            }
        }
        for (number, object) in (1..).zip(&objects) {
            let is_object = object["apiVersion"].is_string() && object["kind"].is_string();
            ensure!(is_object, "object {number} has no apiVersion or no kind");
        }
        Ok(objects)
    };
    read().with_context(|| path.display().to_string())
}

/// Such as `NetworkPolicy shop/web`.
pub fn title(object: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (kind, name) = (text(&object["kind"]), text(&object["metadata"]["name"]));
    match object["metadata"]["namespace"].as_str() {
        Some(namespace) => format!("{kind} {namespace}/{name}"),
        None => format!("{kind} {name}"),
    }
}
