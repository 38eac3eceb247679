//! How fields are read and written: as the API server's own types are, where absent, null and empty
//! are one. A field for which empty differs from absent is an `Option`.

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

/// Declares a struct whose fields may each be left out.
macro_rules! object {
    ($(#[$outer:meta])* pub struct $name:ident {
        $($(#[$inner:meta])* pub $field:ident: $type:ty,)*
    }) => {
        #[derive(Clone, Debug, Default, PartialEq)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "camelCase")]
        $(#[$outer])*
        pub struct $name {$(
            $(#[$inner])*
            #[serde(default, deserialize_with = "super::json::or_default")]
            #[serde(skip_serializing_if = "super::json::is_default")]
            pub $field: $type,
        )*}
    };
}
pub(super) use object;

pub(super) fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What the API server takes for an integer, which includes a float within a billionth of one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[schemars(description = "")]
pub struct Integer(pub i64);

impl<'de> Deserialize<'de> for Integer {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = serde_json::Number::deserialize(deserializer)?;
        let rounded = || number.as_f64().map(|float| float.round() as i64);
        let integer = number.as_i64().or_else(rounded).map(Self);
        integer.ok_or_else(|| D::Error::custom("not an integer"))
    }
}

pub(super) fn optional_integer<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<i64>, D::Error> {
    Ok(Option::deserialize(deserializer)?.map(|Integer(integer)| integer))
}

pub(super) fn byte<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u8, D::Error> {
    let Integer(integer) = or_default(deserializer)?;
    integer.try_into().map_err(D::Error::custom)
}
