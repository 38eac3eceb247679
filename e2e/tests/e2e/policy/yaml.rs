//! The heads of objects, so that a test shows only their specs. Documents can be joined with `+`.

const ANTREA: &str = "crd.antrea.io/v1beta1";

/// `spec` is YAML whose lines are all indented.
fn document(version: &str, kind: &str, metadata: &str, spec: &str) -> String {
    format!("---\napiVersion: {version}\nkind: {kind}\nmetadata: {{{metadata}}}\nspec:\n{spec}\n")
}

/// `name` is such as `x/web`.
fn namespaced(name: &str) -> String {
    let (namespace, name) = name.split_once('/').expect("a name with a Namespace");
    format!("namespace: ${namespace}, name: {name}")
}

/// The object's name is `$grid-NAME`.
fn cluster_wide(kind: &str, name: &str, spec: &str) -> String {
    document(ANTREA, kind, &format!("name: $grid-{name}"), spec)
}

pub fn kubernetes_policy(name: &str, spec: &str) -> String {
    document(
        "networking.k8s.io/v1",
        "NetworkPolicy",
        &namespaced(name),
        spec,
    )
}

pub fn antrea_policy(name: &str, spec: &str) -> String {
    document(ANTREA, "NetworkPolicy", &namespaced(name), spec)
}

/// An Antrea policy in the Namespace `default`, for tests that have no grid.
pub fn default_policy(name: &str, spec: &str) -> String {
    let metadata = format!("namespace: default, name: {name}");
    document(ANTREA, "NetworkPolicy", &metadata, spec)
}

pub fn group(name: &str, spec: &str) -> String {
    document(ANTREA, "Group", &namespaced(name), spec)
}

pub fn cluster_policy(name: &str, spec: &str) -> String {
    cluster_wide("ClusterNetworkPolicy", name, spec)
}

pub fn cluster_group(name: &str, spec: &str) -> String {
    cluster_wide("ClusterGroup", name, spec)
}

/// No two Tiers may have one priority, so each test needs its own.
pub fn tier(name: &str, priority: u8) -> String {
    cluster_wide("Tier", name, &format!("  priority: {priority}"))
}

/// An Antrea NetworkPolicy that drops what comes to `port` of the Pods that have `labels`.
pub fn closing(name: &str, labels: &str, port: u16) -> String {
    let spec = format!(
        "
        priority: 1
        appliedTo: [{{podSelector: {{matchLabels: {{{labels}}}}}}}]
        ingress: [{{action: Drop, ports: [{{port: {port}}}]}}]"
    );
    antrea_policy(name, &spec)
}
