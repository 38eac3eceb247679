//! The chart, rendered by Helm.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub struct Release(Vec<Value>);

/// The objects that the values give, or Helm's complaint.
pub fn try_render(values: &str) -> Result<Release, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(values.as_bytes()).unwrap();
    template("--values", file.path().as_os_str())
}

pub fn render_set(assignment: &str) -> Release {
    template("--set", assignment.as_ref()).unwrap_or_else(|error| panic!("{error}"))
}

fn template(flag: &str, argument: &OsStr) -> Result<Release, String> {
    let output = Command::new("helm")
        .args(["template", "seine", "--namespace", "kube-system"])
        .arg(checkout().join("chart"))
        .arg(flag)
        .arg(argument)
        .output()
        .expect("the chart's tests need `helm` on PATH; `make test` puts it there");
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    let manifests = String::from_utf8(output.stdout).unwrap();
    Ok(Release(serde_saphyr::from_multiple(&manifests).unwrap()))
}

pub fn render(values: &str) -> Release {
    try_render(values).unwrap_or_else(|error| panic!("{error}"))
}

impl Release {
    fn find(&self, kind: &str, name: &str) -> Option<&Value> {
        let is_it = |object: &&Value| object["kind"] == kind && object["metadata"]["name"] == name;
        self.0.iter().find(is_it)
    }

    pub fn has(&self, kind: &str, name: &str) -> bool {
        self.find(kind, name).is_some()
    }

    pub fn object(&self, kind: &str, name: &str) -> &Value {
        self.find(kind, name).unwrap()
    }

    /// The rules of every Role and ClusterRole, each with its role's name.
    pub fn all_rules(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().flat_map(|object| {
            let name = object["metadata"]["name"].as_str().unwrap();
            let rules = object["rules"].as_array().into_iter().flatten();
            rules.map(move |rule| (name, rule))
        })
    }

    fn file(&self, name: &str) -> &str {
        self.object("ConfigMap", "seine-config")["data"][name]
            .as_str()
            .unwrap()
    }

    pub fn agent_config(&self) -> &str {
        self.file("antrea-agent.conf")
    }

    pub fn controller_config(&self) -> &str {
        self.file("antrea-controller.conf")
    }

    pub fn agent_pod(&self) -> &Value {
        &self.object("DaemonSet", "seine-agent")["spec"]["template"]
    }

    pub fn controller_pod(&self) -> &Value {
        &self.object("Deployment", "seine-controller")["spec"]["template"]
    }

    pub fn rules(&self, kind: &str, name: &str) -> &[Value] {
        self.object(kind, name)["rules"].as_array().unwrap()
    }

    /// Each rule's resources and verbs, in the agent's ClusterRole.
    pub fn agent_rights(&self) -> Value {
        let right = |rule: &Value| json!([rule["resources"], rule["verbs"]]);
        self.rules("ClusterRole", "seine-agent")
            .iter()
            .map(right)
            .collect()
    }
}
