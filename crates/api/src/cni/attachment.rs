//! What names one interface of one sandbox, and the Pod that it belongs to.

use std::fmt;

use seine_model::InterfaceName;
use serde::{Deserialize, Serialize};

/// The unit of state. A Pod whose sandbox is replaced has a new attachment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub container: ContainerId,
    pub interface: InterfaceName,
}

impl fmt::Display for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of container {}", self.interface, self.container.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ContainerId(String);

impl ContainerId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for ContainerId {
    type Error = String;

    fn try_from(id: String) -> Result<Self, String> {
        check_identifier(&id).map(|()| Self(id))
    }
}

/// The specification's rule for container ids and network names, with a bound on the length.
pub(super) fn check_identifier(text: &str) -> Result<(), String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-');
    if text.len() <= 255
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(plain)
    {
        return Ok(());
    }
    Err(format!(
        "{text:?} is not 1 to 255 letters, digits, '_', '.' or '-' that start with a letter or digit"
    ))
}

/// The Pod as the runtime named it in `CNI_ARGS`. The text is not validated.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodIdentity {
    pub namespace: String,
    pub name: String,
    pub uid: Option<String>,
}

impl fmt::Display for PodIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            namespace, name, ..
        } = self;
        write!(f, "{}/{}", namespace.escape_debug(), name.escape_debug())
    }
}
