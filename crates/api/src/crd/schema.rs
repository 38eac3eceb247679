//! A type's schema in the dialect that a CRD takes, and the edits that fit it to one kind.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

pub fn of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let settings = settings.with_transform(RecursiveTransform(plain));
    settings.into_generator().root_schema_for::<T>().to_value()
}

/// Takes out what only reflects Rust. With a default or a null allowed, the API server would store
/// something other than it does under Antrea's schema.
fn plain(schema: &mut Schema) {
    schema.remove("title");
    schema.remove("default");
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::Array(types)) = schema.get("type")
        && let Some(only) = types.iter().find(|name| *name != "null").cloned()
    {
        schema.insert("type".into(), only);
    }
    if schema.get("type").is_some_and(|name| name == "integer") {
        schema.remove("format");
    }
}

/// The schema at a path such as `spec.ingress[].from[]`. The empty path is the schema itself.
pub fn at<'a>(schema: &'a mut Value, path: &str) -> &'a mut Value {
    path.split_terminator('.')
        .fold(schema, |schema, step| match step.strip_suffix("[]") {
            Some(list) => &mut schema["properties"][list]["items"],
            None => &mut schema["properties"][step],
        })
}

pub fn omit(schema: &mut Value, path: &str, fields: &[&str]) {
    if let Some(properties) = at(schema, path)["properties"].as_object_mut() {
        properties.retain(|name, _| !fields.contains(&name.as_str()));
    }
}

/// Adds a CEL rule, and returns it.
pub fn check<'a>(schema: &'a mut Value, path: &str, rule: &str, message: &str) -> &'a mut Value {
    let checks = &mut at(schema, path)["x-kubernetes-validations"];
    let mut list = checks.as_array().cloned().unwrap_or_default();
    let index = list.len();
    let rule = Vec::from_iter(rule.split_whitespace()).join(" ");
    list.push(json!({"rule": rule, "message": message}));
    *checks = list.into();
    &mut checks[index]
}
