//! Names for the rules whose authors gave them none.

use std::collections::HashMap;

use seine_api::crd::{PolicySpec, Rule};
use seine_model::policy::Direction;
use sha2::{Digest, Sha256};

use super::policy::{action, rules_of};

/// The direction, position and name of each such rule: `ingress-allow-` and seven digits of a digest.
///
/// Equal rules get equal names, which makes them duplicates. Different rules never do, although among
/// 10,000 two digests begin alike in one policy of six.
pub fn missing_rule_names(spec: &PolicySpec) -> Vec<(Direction, usize, String)> {
    let all = spec.ingress.iter().chain(&spec.egress);
    let mut owners: HashMap<String, &Rule> = all.map(|rule| (rule.name.clone(), rule)).collect();
    let mut names = Vec::new();
    for direction in Direction::ALL {
        let rules = rules_of(spec, direction).iter().enumerate();
        for (index, rule) in rules.filter(|(_, rule)| rule.name.is_empty()) {
            let prefix = format!("{}-{}", direction.name(), action(rule).name()).to_lowercase();
            let mut digest = Sha256::digest(serde_json::to_vec(rule).unwrap_or_default());
            let name = loop {
                let digits = u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]]) >> 4;
                let name = format!("{prefix}-{digits:07x}");
                let unnamed = Rule {
                    name: String::new(),
                    ..(*owners.entry(name.clone()).or_insert(rule)).clone()
                };
                if unnamed == *rule {
                    break name;
                }
                digest = Sha256::digest(digest);
            };
            names.push((direction, index, name));
        }
    }
    names
}
