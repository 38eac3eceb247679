//! Tells the defects that a request adds from those that the stored object has.

use std::collections::HashMap;

use seine_policy::Defect;
use serde::Serialize;
use serde_json::{Value, json};

use super::Refusal;

/// A defect is the same wherever its rule moves to, as long as its field keeps its value. One more
/// copy of it is new.
pub fn refuse_new<S: Serialize>(
    new: &S,
    old: Option<&S>,
    defects: impl Fn(&S) -> Vec<Defect>,
) -> Result<(), Refusal> {
    let mut found = defects(new);
    if let Some(old) = old.filter(|_| !found.is_empty()) {
        let (new_object, old_object) = (json!({"spec": new}), json!({"spec": old}));
        let mut stored = HashMap::<_, usize>::new();
        for defect in defects(old) {
            *stored.entry(identity(&defect, &old_object)).or_default() += 1;
        }
        found.retain(
            |defect| match stored.get_mut(&identity(defect, &new_object)) {
                None | Some(0) => true,
                Some(copies) => {
                    *copies -= 1;
                    false
                }
            },
        );
    }
    match found.is_empty() {
        true => Ok(()),
        false => Err(Refusal::Defects(found)),
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Identity<'a> {
    /// The field's path without its positions.
    place: String,
    reason: String,
    value: &'a Value,
}

fn identity<'a>(defect: &Defect, object: &'a Value) -> Identity<'a> {
    let (mut place, mut value) = (String::new(), object);
    for step in defect.field.split(['.', '[']) {
        match step
            .strip_suffix(']')
            .and_then(|it| it.parse::<usize>().ok())
        {
            Some(index) => value = &value[index],
            None => {
                place.extend([".", step]);
                value = &value[step];
            }
        }
    }
    Identity {
        place,
        reason: defect.reason.clone(),
        value,
    }
}
