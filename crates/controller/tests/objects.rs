//! Whatever is stored as a policy, a group or an Egress, the others are still enforced.

#![cfg(test)]

use std::fs;
use std::path::Path;

use seine_controller::offline::{Kind, Objects};
use seine_policy::Index;
use serde_json::Value;

fn examples() -> Vec<(Kind, Value)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples");
    let files = ["policy", "egress"].map(|it| fs::read_dir(folder.join(it)).unwrap());
    let mut files = Vec::from_iter(files.into_iter().flatten().map(|it| it.unwrap().path()));
    files.sort();
    let documents = files.iter().flat_map(|file| {
        serde_saphyr::from_multiple::<Value>(&fs::read_to_string(file).unwrap()).unwrap()
    });
    let with_kind = documents.enumerate().filter_map(|(number, mut object)| {
        object["metadata"]["uid"] = number.to_string().into();
        Some((Kind::of(&object)?, object))
    });
    with_kind.collect()
}

#[test]
fn no_damage_to_one_object_takes_another_policys_standing() {
    let examples = examples();
    assert!(examples.len() > 15);
    let (mut whole, mut index) = (Objects::default(), Index::default());
    (examples.iter()).for_each(|(kind, object)| whole.add(*kind, object).unwrap());
    whole.inputs().into_iter().for_each(|it| index.update(it));
    for (kind, object) in &examples {
        for spec in seine_damage::json(object["spec"].clone(), 100) {
            let (mut damaged, mut objects) = (object.clone(), Objects::default());
            damaged["spec"] = spec;
            // Those that cannot be read stand as they do in a controller.
            let _ = objects.add(*kind, &damaged);
            drop((objects.egress_obstacles(), kind.unknown_field(&damaged)));
            objects.inputs().into_iter().for_each(|it| index.update(it));
            index.settle();
            let mut policies = whole.policies.keys();
            assert!(policies.all(|it| index.standing(it).is_some()), "{damaged}");
        }
    }
}
