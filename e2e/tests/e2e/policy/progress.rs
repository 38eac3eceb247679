//! A policy's status in a line, such as `Realizing 1/2 at 3`: its phase, its current and desired
//! Nodes, and its `observedGeneration`.

use anyhow::{Result, ensure};
use seine_e2e::{Cluster, Object, eventually};
use serde_json::Value;

pub fn line(policy: &Value) -> String {
    let status = &policy["status"];
    format!(
        "{} {}/{} at {}",
        status["phase"].as_str().unwrap_or("nothing"),
        status["currentNodesRealized"],
        status["desiredNodesRealized"],
        status["observedGeneration"],
    )
}

/// Waits until the status is `expected`, and returns the whole object.
pub fn reaches(cluster: &Cluster, policy: &Object, expected: &str) -> Result<Value> {
    eventually(&format!("{policy} to be {expected}"), || {
        let stored = cluster.get(&policy.to_string())?;
        ensure!(line(&stored) == expected, "it has {}", stored["status"]);
        Ok(stored)
    })
}
