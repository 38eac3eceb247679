//! Reads an object in such a way that nothing in it can fail the list or the watch that carries it.
//!
//! kube's `DeserializeGuard` is not enough: it fails the whole list if it cannot read the metadata,
//! or if the JSON nests deeper than the parser allows. Whoever may create an object can cause
//! either, through `managedFields`.

use std::borrow::Cow;
use std::fmt;

use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::{DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

/// Far more than any type has, and well within the parser's 128.
const MAX_DEPTH: usize = 64;

/// It has no `managedFields`, so it is not for writing back.
#[derive(Clone, Debug)]
pub struct Guarded<K>(pub(crate) Result<K, Box<Unreadable>>);

impl<K> Guarded<K> {
    pub fn into_inner(self) -> Result<K, Box<Unreadable>> {
        self.0
    }
}

#[derive(Clone, Debug)]
pub struct Unreadable {
    /// Its names and versions, and no more.
    pub metadata: ObjectMeta,
    pub json: Value,
    pub error: String,
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Guarded<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Pruned::default().deserialize(deserializer)?;
        let read = K::deserialize(&json);
        Ok(Self(read.map_err(|error| {
            let text = |key| json["metadata"][key].as_str().map(str::to_owned);
            let metadata = ObjectMeta {
                name: text("name"),
                namespace: text("namespace"),
                uid: text("uid"),
                resource_version: text("resourceVersion"),
                generation: json["metadata"]["generation"].as_i64(),
                ..ObjectMeta::default()
            };
            Box::new(Unreadable {
                metadata,
                json,
                error: error.to_string(),
            })
        })))
    }
}

impl<K: Resource> Resource for Guarded<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic)
    }

    fn group(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::group(dynamic)
    }

    fn version(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::version(dynamic)
    }

    fn plural(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic)
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.as_ref().map_or_else(|it| &it.metadata, K::meta)
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        let object = self.0.as_mut();
        object.map_or_else(|it| &mut it.metadata, K::meta_mut)
    }
}

/// Reads JSON without `metadata.managedFields`, and with null for what is too deep. The parser
/// skips an ignored value without recursing.
#[derive(Clone, Copy, Default)]
struct Pruned {
    depth: usize,
    is_metadata: bool,
}

impl Pruned {
    fn child(self, key: Option<&str>) -> Self {
        Self {
            depth: self.depth + 1,
            is_metadata: self.depth == 0 && key == Some("metadata"),
        }
    }
}

impl<'de> DeserializeSeed<'de> for Pruned {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        match self.depth < MAX_DEPTH {
            true => deserializer.deserialize_any(self),
            false => IgnoredAny::deserialize(deserializer).map(|_| Value::Null),
        }
    }
}

macro_rules! scalars {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E>(self, scalar: $type) -> Result<Value, E> {
            Ok(scalar.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Pruned {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(self.child(None))? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = object.next_key::<String>()? {
            if self.is_metadata && key == "managedFields" {
                object.next_value::<IgnoredAny>()?;
            } else {
                let value = object.next_value_seed(self.child(Some(&key)))?;
                fields.insert(key, value);
            }
        }
        Ok(fields.into())
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Service;
    use kube::api::{ObjectList, WatchEvent};

    use super::*;

    /// A Service with these fields in its metadata and its spec, from a list and from a watch.
    fn read(metadata: &str, spec: &str) -> [Guarded<Service>; 2] {
        let names = r#""name": "a", "namespace": "b", "resourceVersion": "7""#;
        let object = format!(r#"{{"metadata": {{{names}, {metadata}}}, "spec": {{{spec}}}}}"#);
        let list = format!(r#"{{"apiVersion": "v1", "kind": "List", "items": [{object}]}}"#);
        let mut list: ObjectList<_> = serde_json::from_str(&list).unwrap();
        let event = format!(r#"{{"type": "ADDED", "object": {object}}}"#);
        let WatchEvent::Added(added) = serde_json::from_str(&event).unwrap() else {
            panic!("another event");
        };
        [list.items.remove(0), added]
    }

    fn deep() -> String {
        r#"{"f:a":"#.repeat(5000) + "{}" + &"}".repeat(5000)
    }

    #[test]
    fn an_object_is_read_whatever_its_managed_fields() {
        for entry in [
            format!(r#""fieldsV1": {}"#, deep()),
            r#""time": "9999-12-31T23:59:59Z""#.to_owned(),
        ] {
            let metadata = format!(r#""managedFields": [{{{entry}}}]"#);
            for service in read(&metadata, r#""selector": {"managedFields": "kept"}"#) {
                let selector = service.0.unwrap().spec.unwrap().selector.unwrap();
                assert_eq!(selector["managedFields"], "kept");
            }
        }
    }

    #[test]
    fn an_unreadable_object_keeps_its_names_and_fails_no_list() {
        for (metadata, spec) in [
            (r#""uid": "u""#, format!(r#""selector": {}"#, deep())),
            (r#""creationTimestamp": "9999-12-31T23:59:59Z""#, "".into()),
        ] {
            for service in read(metadata, &spec) {
                let metadata = service.0.unwrap_err().metadata;
                let found = [metadata.name, metadata.namespace, metadata.resource_version];
                assert_eq!(found.map(Option::unwrap), ["a", "b", "7"]);
            }
        }
    }
}
