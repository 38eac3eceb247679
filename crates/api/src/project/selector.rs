//! Label selectors.

use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;

use seine_policy::{Name, Namespaces, Operator, PodSelector, Requirement, Selector};

use super::field::{Field, quoted};
use super::shared;
use crate::crd::{self, MatchLabels};

pub fn equals(key: &str, value: &str) -> Requirement {
    Requirement {
        key: shared::name(key),
        operator: Operator::In([shared::name(value)].into_iter().collect()),
    }
}

fn requirement(
    key: &str,
    operator: Option<crd::Operator>,
    values: &[String],
    field: Field,
) -> Option<Requirement> {
    use crd::Operator::{DoesNotExist, Exists, In, NotIn};
    let set = || values.iter().map(|value| shared::name(value)).collect();
    let operator = match (operator, values.is_empty()) {
        (Some(In), false) => Operator::In(set()),
        (Some(NotIn), false) => Operator::NotIn(set()),
        (Some(Exists), true) => Operator::Exists,
        (Some(DoesNotExist), true) => Operator::DoesNotExist,
        (Some(In | NotIn), true) => return field.refuse("In and NotIn need values: add one"),
        (Some(Exists | DoesNotExist), false) => {
            return field.refuse("Exists and DoesNotExist take no values: remove them");
        }
        (None, _) => return field.refuse("set operator to In, NotIn, Exists or DoesNotExist"),
    };
    let key = shared::name(key);
    Some(Requirement { key, operator })
}

/// An absent selector asks for nothing. `None` if it is defective.
///
/// Labels are taken as they are: old API servers stored values that no label can have, and such a
/// policy must go on isolating its Pods.
pub fn kubernetes(selector: Option<&meta::LabelSelector>, field: Field) -> Option<Selector> {
    let Some(selector) = selector else {
        return Some(Selector::default());
    };
    let expressions = selector.match_expressions.as_deref().unwrap_or_default();
    let expressions = field.each("matchExpressions", expressions, |expression, field| {
        let operator = serde_json::from_value(expression.operator.as_str().into()).ok();
        let values = expression.values.as_deref().unwrap_or_default();
        requirement(&expression.key, operator, values, field)
    });
    let labels = selector.match_labels.iter().flatten();
    let labels = labels.map(|(key, value)| Some(equals(key, value)));
    labels.chain(expressions).collect()
}

/// An absent selector asks for nothing. `None` if it is defective.
pub fn custom(selector: Option<&crd::LabelSelector>, field: Field) -> Option<Selector> {
    let Some(selector) = selector else {
        return Some(Selector::default());
    };
    field.sound(|| {
        let mut all = field.each(
            "matchExpressions",
            &selector.match_expressions,
            |it, field| {
                check_key(&it.key, field.at("key"));
                field.each("values", &it.values, |value, at| check_value(value, at));
                requirement(&it.key, it.operator, &it.values, field)
            },
        );
        let field = field.at("matchLabels");
        match &selector.match_labels {
            Some(MatchLabels::Labels(labels)) => all.extend(labels.iter().map(|(key, value)| {
                let value = value.as_deref().unwrap_or_default();
                check_key(key, field);
                check_value(value, field);
                Some(equals(key, value))
            })),
            Some(MatchLabels::Malformed(_)) => {
                field.report("it must map keys to strings: put numbers and booleans in quotes");
            }
            None => {}
        }
        all.into_iter().collect()
    })
}

/// Without a selector of Namespaces: the Pods of `home`, or of all where there is none.
pub fn pods_in(home: Option<&Name>, namespaces: Option<Selector>, pods: Selector) -> PodSelector {
    let namespaces = match (namespaces, home) {
        (None, Some(home)) => Namespaces::Named(home.clone()),
        (selector, _) => Namespaces::Matching(selector.unwrap_or_default()),
    };
    PodSelector { namespaces, pods }
}

/// What `podSelector` and `namespaceSelector` of `field` select together. With neither, that is as in
/// Antrea: all of `home`, or nothing where there is none.
pub fn custom_pods(
    home: Option<&Name>,
    namespaces: Option<&crd::LabelSelector>,
    pods: Option<&crd::LabelSelector>,
    field: Field,
) -> Option<PodSelector> {
    if home.is_none() && namespaces.is_none() && pods.is_none() {
        return Some(no_pods());
    }
    let pods = custom(pods, field.at("podSelector"));
    let selector = custom(namespaces, field.at("namespaceSelector"))?;
    Some(pods_in(home, namespaces.map(|_| selector), pods?))
}

/// Holds a place in a list that would match everything if it were empty.
pub fn no_pods() -> PodSelector {
    PodSelector {
        namespaces: Namespaces::Named(shared::name("")),
        pods: Selector::default(),
    }
}

fn is_word(text: &str, letter: fn(&u8) -> bool, inside: &[u8]) -> bool {
    let bytes = text.as_bytes();
    bytes.first().is_some_and(letter)
        && bytes.last().is_some_and(letter)
        && bytes.iter().all(|it| letter(it) || inside.contains(it))
}

fn is_label_name(text: &str) -> bool {
    text.len() <= 63 && is_word(text, u8::is_ascii_alphanumeric, b"-_.")
}

fn is_domain(text: &str) -> bool {
    let letter = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    text.len() <= 253 && text.split('.').all(|part| is_word(part, letter, b"-"))
}

const SYNTAX: &str = "use up to 63 letters and digits, with '-', '_' or '.' between them";

pub fn check_key(key: &str, field: Field) {
    let valid = match key.split_once('/') {
        Some((prefix, name)) => is_domain(prefix) && is_label_name(name),
        None => is_label_name(key),
    };
    if !valid {
        field.report(format!(
            "{} is not a label key: {SYNTAX}, after an optional prefix such as example.com/",
            quoted(key)
        ));
    }
}

fn check_value(value: &str, field: Field) {
    if !value.is_empty() && !is_label_name(value) {
        field.report(format!("{} is not a label value: {SYNTAX}", quoted(value)));
    }
}
