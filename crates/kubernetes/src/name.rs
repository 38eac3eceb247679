//! The name of a Kubernetes object, cheap to keep in several indexes.

use std::fmt;
use std::sync::Arc;

use kube::api::ObjectMeta;

/// `NAMESPACE/NAME`, or `NAME` for an object of the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectName(Arc<str>);

impl ObjectName {
    pub fn new(namespace: Option<&str>, name: &str) -> Self {
        Self(namespace.map_or_else(
            || name.into(),
            |namespace| format!("{namespace}/{name}").into(),
        ))
    }

    pub fn of(metadata: &ObjectMeta) -> Self {
        Self::new(
            metadata.namespace.as_deref(),
            metadata.name.as_deref().unwrap_or_default(),
        )
    }

    pub fn namespace(&self) -> Option<&str> {
        self.0.split_once('/').map(|(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
