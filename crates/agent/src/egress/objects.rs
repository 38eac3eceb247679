//! What the agent keeps of Egresses, and of the Secret with the keys.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use seine_api::crd::{self, EgressStatus};
use seine_api::egress::{IP_ALLOCATED, IP_ASSIGNED, KEY_FIELD, Wish};
use seine_membership::Key;

/// The part of an Egress that decides rows. Most changes of its status leave this as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    /// In seconds since 1970.
    pub created: i64,
    /// `None` if it is unsupported, or the controller refuses it its address.
    pub wish: Option<Wish>,
    /// Whether its address is static, and its status says that no Node holds it.
    pub unheld: bool,
}

/// The part of an Egress that a write of its status starts from.
#[derive(Clone, Debug, PartialEq)]
pub struct Reported {
    pub version: Box<str>,
    pub status: EgressStatus,
}

pub fn egress(object: crd::Egress) -> (Claim, Reported) {
    let created = object.creation_timestamp();
    let status = object.status.unwrap_or_default();
    let denies = |type_| {
        status
            .condition(type_)
            .is_some_and(|it| it.status == "False")
    };
    let wish = Wish::try_from(&object.spec).ok();
    let wish = wish.filter(|_| !denies(IP_ALLOCATED));
    let is_static = matches!(wish, Some(Wish::Static(_)));
    let claim = Claim {
        created: created.map_or(0, |time| time.0.as_second()),
        unheld: is_static && denies(IP_ASSIGNED) && status.egress_node.is_empty(),
        wish,
    };
    let version = object.metadata.resource_version.unwrap_or_default().into();
    (claim, Reported { version, status })
}

/// The error completes "the Secret ...".
pub fn keys(secret: &Secret) -> Result<Vec<Key>, String> {
    let field = secret.data.as_ref().and_then(|data| data.get(KEY_FIELD));
    let field = field.ok_or_else(|| format!("has no field {KEY_FIELD:?}"))?;
    Key::parse_list(&field.0).map_err(|error| format!("has a bad field {KEY_FIELD:?}: {error}"))
}
