//! Kubernetes NetworkPolicy: which Pods it isolates, in which direction, and how policies add up.

use anyhow::Result;
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome::{self, Connected};
use seine_e2e::{Grid, Suite};

use super::yaml::kubernetes_policy;

pub fn register(suite: &mut Suite) {
    suite.on_grid(&[Dual], default_deny_isolates_each_way_until_it_is_deleted);
    suite.on_grid(
        &[Dual],
        policy_types_default_to_ingress_and_to_egress_if_it_has_rules,
    );
    suite.on_grid(&[Dual], policies_add_up);
    suite.on_grid(&[Dual], both_ends_must_allow_a_connection);
}

fn default_deny_isolates_each_way_until_it_is_deleted(grid: &Grid) -> Result<()> {
    let deny = |types| {
        let spec = format!("  {{podSelector: {{}}, policyTypes: [{types}]}}");
        grid.apply(&kubernetes_policy("x/deny", &spec))
    };
    let matrix = grid.matrix();
    deny("Ingress")?;
    matrix.becomes(|path| Outcome::dropped_if(path.to("x/*")))?;
    deny("Egress")?;
    matrix.becomes(|path| Outcome::dropped_if(path.from("x/*")))?;
    let policy = deny("Ingress, Egress")?;
    matrix.becomes(|path| Outcome::dropped_if(path.from("x/*") || path.to("x/*")))?;
    grid.objects.delete(&policy[0])?;
    matrix.becomes(|_| Connected)
}

fn policy_types_default_to_ingress_and_to_egress_if_it_has_rules(grid: &Grid) -> Result<()> {
    let no_rules = kubernetes_policy("x/bare", "  podSelector: {matchLabels: {pod: a}}");
    let egress_rules = kubernetes_policy(
        "y/egress",
        "
        podSelector: {matchLabels: {pod: a}}
        egress: [{to: [{podSelector: {}}]}]",
    );
    let unlisted_rules = kubernetes_policy(
        "z/unlisted",
        "
        podSelector: {matchLabels: {pod: a}}
        policyTypes: [Ingress]
        ingress: [{from: [{podSelector: {}}]}]
        egress: [{to: [{podSelector: {}}]}]",
    );
    grid.apply(&(no_rules + &egress_rules + &unlisted_rules))?;
    grid.matrix().becomes(|path| {
        Outcome::dropped_if(
            path.to("x/a y/a")
                || (path.from("y/a") && !path.to("y/*"))
                || (path.to("z/a") && !path.from("z/*")),
        )
    })
}

fn policies_add_up(grid: &Grid) -> Result<()> {
    let from_y = kubernetes_policy(
        "x/from-y",
        "
        podSelector: {}
        ingress: [{from: [{namespaceSelector: {matchLabels: {ns: 'y'}}}]}]",
    );
    let from_z = kubernetes_policy(
        "x/from-z",
        "
        podSelector: {matchLabels: {pod: a}}
        ingress: [{from: [{namespaceSelector: {matchLabels: {ns: z}}}]}]",
    );
    let nothing = kubernetes_policy("x/nothing", "  podSelector: {}");
    let policies = grid.apply(&(nothing + &from_y + &from_z))?;
    let matrix = grid.matrix();
    matrix.becomes(|path| {
        let allowed = path.from("y/*") || (path.from("z/*") && path.to("x/a"));
        Outcome::dropped_if(path.to("x/*") && !allowed)
    })?;

    grid.objects.delete(&policies[1])?;
    grid.apply(&kubernetes_policy(
        "x/anyone",
        "  {podSelector: {matchLabels: {pod: b}}, ingress: [{}]}",
    ))?;
    matrix.becomes(|path| Outcome::dropped_if(path.to("x/a") && !path.from("z/*")))
}

fn both_ends_must_allow_a_connection(grid: &Grid) -> Result<()> {
    let out = kubernetes_policy(
        "x/out",
        "
        podSelector: {}
        policyTypes: [Egress]
        egress: [{to: [{namespaceSelector: {}, podSelector: {matchLabels: {pod: a}}}]}]",
    );
    let into = kubernetes_policy(
        "y/in",
        "
        podSelector: {}
        ingress: [{from: [{namespaceSelector: {}, podSelector: {matchLabels: {pod: b}}}]}]",
    );
    grid.apply(&(out + &into))?;
    grid.matrix().becomes(|path| {
        Outcome::dropped_if(
            (path.from("x/*") && !path.to("*/a")) || (path.to("y/*") && !path.from("*/b")),
        )
    })
}
