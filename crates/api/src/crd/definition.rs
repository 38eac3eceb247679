//! The CustomResourceDefinitions. The types hold every field that any kind has in any place; here
//! each kind is cut down to those that it has in Antrea.

use kube::api::ApiResource;
use serde_json::{Value, json};

use super::schema::{self, at, omit};
use super::{
    AgentInfo, ClusterGroup, ClusterNetworkPolicy, ControllerInfo, Egress, ExternalIpPool, Group,
    NetworkPolicy, Tier, checks,
};

/// As JSON. The chart's `crds` folder holds a copy.
pub fn definitions() -> [Value; 7] {
    [
        definition::<ClusterNetworkPolicy>(
            "Cluster",
            &["acnp"],
            cluster_policy(),
            policy_columns(),
        ),
        definition::<NetworkPolicy>(
            "Namespaced",
            &["annp", "anp"],
            namespaced_policy(),
            policy_columns(),
        ),
        definition::<Tier>("Cluster", &["tr"], tier(), tier_columns()),
        definition::<ClusterGroup>("Cluster", &["cg"], cluster_group(), Vec::new()),
        definition::<Group>("Namespaced", &["grp"], group(), Vec::new()),
        definition::<Egress>("Cluster", &["eg"], egress(), egress_columns()),
        definition::<ExternalIpPool>("Cluster", &["eip"], pool(), pool_columns()),
    ]
}

/// The same, of the kinds that only Seine writes.
pub fn info_definitions() -> [Value; 2] {
    let columns = |conditions: &str, healthy: &str, wide: [(&str, &str, &str); 2]| {
        let path = format!(".{conditions}[?(@.type=='{healthy}')]");
        let mut columns = vec![
            json!({"name": "Healthy", "type": "string", "jsonPath": format!("{path}.status")}),
            json!({"name": "Last Heartbeat", "type": "date",
                "jsonPath": format!("{path}.lastHeartbeatTime")}),
        ];
        let both = [
            ("Version", "string", ".version"),
            ("Node", "string", ".nodeRef.name"),
        ];
        columns.extend(both.into_iter().chain(wide).map(|(name, type_, path)| {
            json!({"name": name, "type": type_, "jsonPath": path, "priority": 1})
        }));
        columns
    };
    let agent = [
        ("Num Pods", "integer", ".localPodNum"),
        ("Subnets", "string", ".nodeSubnets"),
    ];
    let controller = [
        ("Connected Agents", "integer", ".connectedAgentNum"),
        (
            "Num Network Policies",
            "integer",
            ".networkPolicyControllerInfo.networkPolicyNum",
        ),
    ];
    [
        describe(
            &AgentInfo::resource(),
            "Cluster",
            &["aai"],
            schema::of::<AgentInfo>(),
            columns("agentConditions", "AgentHealthy", agent),
        ),
        describe(
            &ControllerInfo::resource(),
            "Cluster",
            &["aci"],
            schema::of::<ControllerInfo>(),
            columns("controllerConditions", "ControllerHealthy", controller),
        ),
    ]
}

fn definition<K: kube::Resource<DynamicType = ()>>(
    scope: &str,
    short_names: &[&str],
    schema: Value,
    columns: Vec<Value>,
) -> Value {
    describe(
        &ApiResource::erase::<K>(&()),
        scope,
        short_names,
        schema,
        columns,
    )
}

fn describe(
    resource: &ApiResource,
    scope: &str,
    short_names: &[&str],
    schema: Value,
    columns: Vec<Value>,
) -> Value {
    let mut version = json!({"name": resource.version, "served": true, "storage": true});
    if schema["properties"].get("status").is_some() {
        version["subresources"] = json!({"status": {}});
    }
    if !columns.is_empty() {
        version["additionalPrinterColumns"] = columns.into();
    }
    version["schema"]["openAPIV3Schema"] = schema;
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{}", resource.plural, resource.group)},
        "spec": {
            "group": resource.group,
            "scope": scope,
            "names": {
                "kind": resource.kind,
                "plural": resource.plural,
                "singular": resource.kind.to_lowercase(),
                "shortNames": short_names,
            },
            "versions": [version],
        },
    })
}

fn policy_columns() -> Vec<Value> {
    vec![
        json!({"name": "Tier", "type": "string", "jsonPath": ".spec.tier",
            "description": "The policy's Tier."}),
        json!({"name": "Priority", "type": "number", "format": "float",
            "jsonPath": ".spec.priority", "description": "Its place in the Tier."}),
        json!({"name": "Desired Nodes", "type": "number", "format": "int32",
            "jsonPath": ".status.desiredNodesRealized", "description": "Nodes that need it."}),
        json!({"name": "Current Nodes", "type": "number", "format": "int32",
            "jsonPath": ".status.currentNodesRealized", "description": "Nodes that enforce it."}),
        age_column(),
    ]
}

fn tier_columns() -> Vec<Value> {
    vec![
        json!({"name": "Priority", "type": "integer", "jsonPath": ".spec.priority",
            "description": "The lowest comes first."}),
        age_column(),
    ]
}

fn egress_columns() -> Vec<Value> {
    vec![
        json!({"name": "EgressIP", "type": "string", "jsonPath": ".status.egressIP",
            "description": "The address in effect."}),
        age_column(),
        json!({"name": "Node", "type": "string", "jsonPath": ".status.egressNode",
            "description": "The Node that holds it."}),
    ]
}

fn pool_columns() -> Vec<Value> {
    vec![
        json!({"name": "Total", "type": "integer", "jsonPath": ".status.usage.total",
            "description": "Addresses in the pool."}),
        json!({"name": "Used", "type": "integer", "jsonPath": ".status.usage.used",
            "description": "Those that are allocated."}),
        age_column(),
    ]
}

fn age_column() -> Value {
    json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"})
}

/// What sets ingress rules apart from egress rules, in both kinds of policy.
fn directions(schema: &mut Value) {
    omit(schema, "spec.ingress[]", &["to", "toServices"]);
    omit(schema, "spec.ingress[].from[]", &["fqdn"]);
    omit(schema, "spec.egress[]", &["from"]);
    omit(schema, "spec.egress[].to[]", &["scope"]);
    // A Pod receives queries and sends reports.
    at(schema, "spec.ingress[].protocols[].igmp.igmpType")["enum"] = json!([0x11]);
    at(schema, "spec.egress[].protocols[].igmp.igmpType")["enum"] = json!([0x12, 0x16, 0x22]);
}

fn cluster_policy() -> Value {
    let mut root = schema::of::<ClusterNetworkPolicy>();
    let schema = &mut root;
    directions(schema);
    for place in checks::APPLIED_TO.iter().chain(&checks::PEERS) {
        omit(schema, place, &["externalEntitySelector"]);
    }
    omit(schema, "spec.ingress[].appliedTo[]", &["nodeSelector"]);
    omit(
        schema,
        "spec.egress[].appliedTo[]",
        &["nodeSelector", "service"],
    );
    let service = at(schema, "spec.egress[].toServices[]");
    service["required"] = json!(["name", "namespace"]);
    at(service, "scope")["enum"] = json!(["Cluster", "ClusterSet"]);
    checks::policy(schema);
    root
}

fn namespaced_policy() -> Value {
    let mut root = schema::of::<NetworkPolicy>();
    let schema = &mut root;
    directions(schema);
    for place in checks::APPLIED_TO {
        let beyond = [
            "namespaceSelector",
            "serviceAccount",
            "service",
            "nodeSelector",
        ];
        omit(schema, place, &beyond);
    }
    for place in ["spec.ingress[].appliedTo[]", "spec.egress[].appliedTo[]"] {
        omit(schema, place, &["externalEntitySelector"]);
    }
    for place in checks::PEERS {
        omit(schema, place, &["namespaces", "serviceAccount"]);
    }
    at(schema, "spec.egress[].toServices[]")["required"] = json!(["name"]);
    checks::policy(schema);
    root
}

fn tier() -> Value {
    let mut schema = schema::of::<Tier>();
    checks::tier(&mut schema);
    schema
}

fn cluster_group() -> Value {
    let mut schema = schema::of::<ClusterGroup>();
    checks::group(&mut schema);
    schema
}

fn group() -> Value {
    let mut schema = schema::of::<Group>();
    omit(&mut schema, "spec", &["nodeSelector"]);
    // Antrea checks no label in this schema. With a stricter one, stored Groups would be pruned.
    for name in ["podSelector", "namespaceSelector", "externalEntitySelector"] {
        let selector = at(at(&mut schema, "spec"), name);
        *at(selector, "matchLabels") = json!({"x-kubernetes-preserve-unknown-fields": true});
        *at(selector, "matchExpressions[].values[]") = json!({"type": "string"});
    }
    checks::group(&mut schema);
    schema
}

fn egress() -> Value {
    let mut schema = schema::of::<Egress>();
    schema["required"] = json!(["spec"]);
    let beyond = [
        "group",
        "serviceAccount",
        "service",
        "nodeSelector",
        "externalEntitySelector",
    ];
    omit(&mut schema, "spec.appliedTo", &beyond);
    checks::egress(&mut schema);
    schema
}

fn pool() -> Value {
    let mut schema = schema::of::<ExternalIpPool>();
    schema["required"] = json!(["spec"]);
    checks::pool(&mut schema);
    schema
}
