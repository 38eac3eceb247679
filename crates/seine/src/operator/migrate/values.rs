//! Antrea's two config files, as values for Seine's chart.

use anyhow::{Context, Result, ensure};
use seine_api::config;
use serde_json::{Map, Value, json};

use super::inventory::{AGENT_FILE, CONTROLLER_FILE, Inventory};
use crate::operator::manifests::documents;

/// The agent's keys that have an effect, and are values of the same name.
const AT_THE_TOP: [&str; 19] = [
    "antreaProxy",
    "auditLogging",
    "defaultMTU",
    "disableTXChecksumOffload",
    "egress",
    "hostGateway",
    "kubeAPIServerOverride",
    "noSNAT",
    "nodePortLocal",
    "packetInRate",
    "serviceCIDR",
    "serviceCIDRv6",
    "snatFullyRandomPorts",
    "trafficEncapMode",
    "transportInterface",
    "transportInterfaceCIDRs",
    "tunnelCsum",
    "tunnelPort",
    "tunnelType",
];

const SCHEMA: &str = include_str!("../../../../../chart/values.schema.json");

/// A config may have quotes and spaces around a scalar, where the chart's `schema` wants its type.
fn retype(value: &mut Value, schema: &Value, root: &Value) {
    let named = schema["$ref"]
        .as_str()
        .and_then(|it| root.pointer(it.strip_prefix('#')?));
    let schema = named.unwrap_or(schema);
    match value {
        Value::Object(fields) => {
            (fields.iter_mut()).for_each(|(key, it)| retype(it, &schema["properties"][key], root))
        }
        Value::String(text) => {
            let (text, kind) = (text.trim(), &schema["type"]);
            let typed = match kind.as_str().or(kind[0].as_str()) {
                Some("boolean") => config::boolean(text).map(Value::from),
                Some("integer") => config::number(text, 0..=u64::MAX).map(Value::from),
                _ => Ok(text.into()),
            };
            // The plan lists what the agent would refuse.
            *value = typed.unwrap_or_else(|_| text.into());
        }
        _ => {}
    }
}

/// Without the keys that are left empty, which Helm would take for their removal.
fn pruned(value: &Value) -> Option<Value> {
    match value {
        Value::Null => None,
        Value::String(text) if text.is_empty() => None,
        Value::Object(fields) => {
            let kept = Map::from_iter(
                fields
                    .iter()
                    .filter_map(|(key, it)| Some((key.clone(), pruned(it)?))),
            );
            (!kept.is_empty()).then(|| kept.into())
        }
        other => Some(other.clone()),
    }
}

fn read(file: &str, bytes: Option<&[u8]>) -> Result<Value> {
    let documents = documents(bytes.unwrap_or_default()).with_context(|| file.to_owned())?;
    Ok(documents.into_iter().next().unwrap_or_default())
}

pub fn of(inventory: &Inventory) -> Result<Value> {
    ensure!(
        inventory.agent_config.is_some(),
        "there is no {AGENT_FILE} to make values from"
    );
    let agent = read(AGENT_FILE, inventory.agent_config.as_deref())?;
    let controller = read(CONTROLLER_FILE, inventory.controller_config.as_deref())?;
    let pick = |config: &Value, keys: &[&str]| {
        Map::from_iter(
            keys.iter()
                .map(|key| ((*key).to_owned(), config[key].clone())),
        )
    };
    let mut values = pick(&agent, &AT_THE_TOP);
    // It is Antrea's default and not Seine's, and your firewalls let it through.
    if pruned(&values["tunnelType"]).is_none() {
        values["tunnelType"] = "geneve".into();
    }
    let gates = [&controller, &agent]
        .into_iter()
        .filter_map(|it| it["featureGates"].as_object());
    values.extend([
        (
            "agent".to_owned(),
            pick(
                &agent,
                &["apiPort", "clusterPort", "enablePrometheusMetrics"],
            )
            .into(),
        ),
        (
            "controller".to_owned(),
            pick(&controller, &["apiPort", "enablePrometheusMetrics"]).into(),
        ),
        (
            "featureGates".to_owned(),
            Map::from_iter(gates.flat_map(Map::clone)).into(),
        ),
    ]);
    if let Some(Ok(chain)) = &inventory.chain
        && !chain.iter().any(|it| it == "portmap")
    {
        values.insert("cni".to_owned(), json!({"plugins": {"portmap": false}}));
    }
    if inventory.is_whole && inventory.of_kind("Node").count() == 1 {
        values["controller"]["replicas"] = 1.into();
    }
    let (mut values, schema) = (values.into(), serde_json::from_str(SCHEMA)?);
    retype(&mut values, &schema, &schema);
    Ok(pruned(&values).unwrap_or_default())
}
