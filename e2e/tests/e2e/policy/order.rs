//! Which rule decides: Tiers, priorities, rule order, Kubernetes policies, baseline and Pass.

use anyhow::Result;
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome::{self, Connected, Dropped, Rejected};
use seine_e2e::matrix::{Matrix, Path, Port};
use seine_e2e::{Grid, Suite};

use super::yaml::{antrea_policy, cluster_policy, kubernetes_policy, tier};

pub fn register(suite: &mut Suite) {
    suite.on_grid(&[Dual], tiers_come_in_the_order_of_their_priorities);
    suite.on_grid(
        &[Dual],
        within_a_tier_the_lower_priority_comes_first_whatever_the_kind,
    );
    suite.on_grid(&[Dual], within_a_policy_the_first_rule_that_matches_decides);
    suite.on_grid(
        &[Dual],
        kubernetes_policies_come_after_the_tiers_and_before_baseline,
    );
    suite.on_grid(&[Dual], pass_skips_to_kubernetes_policies_and_baseline);
    suite.on_grid(&[Dual], in_a_tie_the_stricter_action_wins_on_every_node);
}

const IN_X: &str = "appliedTo: [{namespaceSelector: {matchLabels: {grid: $grid, ns: x}}}]";

/// A ClusterNetworkPolicy for `$x`, which has a Pod on each Node, with these ingress rules.
fn guarding_x(name: &str, tier: &str, priority: f64, rules: &[String]) -> String {
    let rules = rules.join(", ");
    let spec = format!("  {{tier: {tier}, priority: {priority}, {IN_X}, ingress: [{rules}]}}");
    cluster_policy(name, &spec)
}

/// A rule for TCP ports from 80 to `last`.
fn up_to(last: u16, action: &str) -> String {
    format!("{{action: {action}, ports: [{{protocol: TCP, port: 80, endPort: {last}}}]}}")
}

fn three_ports(grid: &Grid) -> Matrix {
    grid.matrix_on(&[Port::Tcp(80), Port::Tcp(81), Port::Tcp(82)])
}

/// The outcomes of dialling `$x` on ports 80, 81 and 82.
fn into_x(outcomes: [Outcome; 3]) -> impl Fn(&Path) -> Outcome {
    move |path| match path.to("x/*") {
        true => outcomes[usize::from(path.port.number() - 80)],
        false => Connected,
    }
}

fn tiers_come_in_the_order_of_their_priorities(grid: &Grid) -> Result<()> {
    grid.apply(&tier("custom", 120))?;
    // Each Tier is given one more source and the next outcome, so any swap shows. The policies'
    // own priorities run the other way.
    let tiers = [
        ("emergency", "ns: z", "a", "Allow"),
        ("securityops", "ns: z", "a, b", "Reject"),
        ("$grid-custom", "", "a", "Drop"),
        ("networkops", "ns: 'y'", "a, b", "Allow"),
        ("platform", "", "a, b", "Reject"),
    ];
    let policy = |(place, (tier, namespaces, pods, action))| {
        let rule = format!(
            "{{action: {action}, ports: [{{port: 80}}], from: [{{\
             namespaceSelector: {{matchLabels: {{{namespaces}}}}}, \
             podSelector: {{matchExpressions: [{{key: pod, operator: In, values: [{pods}]}}]}}}}]}}"
        );
        guarding_x(&format!("{place}"), tier, f64::from(9 - place), &[rule])
    };
    let last = guarding_x("last", "application", 1.0, &[up_to(81, "Drop")]);
    grid.apply(&(String::from_iter((0..).zip(tiers).map(policy)) + &last))?;
    three_ports(grid).is(|path| {
        let first = match path.from.name.as_str() {
            "z/a" | "y/b" => Connected,
            "z/b" | "x/b" => Rejected,
            _ => Dropped,
        };
        into_x([first, Dropped, Connected])(path)
    })
}

fn within_a_tier_the_lower_priority_comes_first_whatever_the_kind(grid: &Grid) -> Result<()> {
    let namespaced = |priority: f64| {
        let rule = up_to(81, "Reject");
        let spec = format!(
            "  {{priority: {priority}, appliedTo: [{{podSelector: {{}}}}], ingress: [{rule}]}}"
        );
        antrea_policy("x/middle", &spec)
    };
    let first = guarding_x("first", "application", 2.25, &[up_to(80, "Allow")]);
    let last = guarding_x("last", "application", 10.0, &[up_to(82, "Drop")]);
    grid.apply(&(last + &namespaced(2.5) + &first))?;
    three_ports(grid).is(into_x([Connected, Rejected, Dropped]))?;
    grid.apply(&namespaced(2.125))?;
    three_ports(grid).is(into_x([Rejected, Rejected, Dropped]))?;
    grid.apply(&namespaced(10_000.0))?;
    three_ports(grid).is(into_x([Connected, Dropped, Dropped]))
}

fn within_a_policy_the_first_rule_that_matches_decides(grid: &Grid) -> Result<()> {
    let mut rules = [up_to(80, "Allow"), up_to(81, "Reject"), up_to(82, "Drop")];
    grid.apply(&guarding_x("rules", "application", 1.0, &rules))?;
    three_ports(grid).is(into_x([Connected, Rejected, Dropped]))?;
    rules.swap(0, 1);
    let policy = grid.apply(&guarding_x("rules", "application", 1.0, &rules))?;
    three_ports(grid).is(into_x([Rejected, Rejected, Dropped]))?;
    grid.objects.delete(&policy[0])?;
    three_ports(grid).becomes(|_| Connected)
}

/// Isolates `x/a`, but for port 81. `x/b` has no Kubernetes policy.
fn port_81_of_xa() -> String {
    let spec = "  {podSelector: {matchLabels: {pod: a}}, ingress: [{ports: [{port: 81}]}]}";
    kubernetes_policy("x/kubernetes", spec)
}

fn by_target(xa: [Outcome; 3], xb: [Outcome; 3]) -> impl Fn(&Path) -> Outcome {
    move |path| into_x(if path.to("x/a") { xa } else { xb })(path)
}

fn kubernetes_policies_come_after_the_tiers_and_before_baseline(grid: &Grid) -> Result<()> {
    let matrix = three_ports(grid);
    grid.apply(&port_81_of_xa())?;
    matrix.becomes(by_target([Dropped, Connected, Dropped], [Connected; 3]))?;

    // Baseline can neither close what a Kubernetes policy allows nor open what it isolates.
    let rules = [up_to(81, "Reject"), up_to(82, "Allow")];
    grid.apply(&guarding_x("baseline", "baseline", 1.0, &rules))?;
    matrix.is(by_target(
        [Dropped, Connected, Dropped],
        [Rejected, Rejected, Connected],
    ))?;

    let rules = [up_to(80, "Allow"), up_to(81, "Drop")];
    grid.apply(&guarding_x("tiered", "application", 10_000.0, &rules))?;
    matrix.is(by_target(
        [Connected, Dropped, Dropped],
        [Connected, Dropped, Connected],
    ))
}

fn pass_skips_to_kubernetes_policies_and_baseline(grid: &Grid) -> Result<()> {
    let matrix = three_ports(grid);
    grid.apply(&port_81_of_xa())?;
    matrix.becomes(by_target([Dropped, Connected, Dropped], [Connected; 3]))?;

    let from_y = "{action: Pass, from: [{namespaceSelector: {matchLabels: {ns: 'y'}}}]}";
    let policies = [
        guarding_x(
            "pass",
            "securityops",
            1.0,
            &[from_y.into(), up_to(80, "Allow")],
        ),
        guarding_x("skipped", "application", 1.0, &[up_to(82, "Drop")]),
        guarding_x("baseline", "baseline", 1.0, &[up_to(81, "Reject")]),
    ];
    grid.apply(&policies.concat())?;
    matrix.is(|path| match path.from("y/*") {
        true => by_target(
            [Dropped, Connected, Dropped],
            [Rejected, Rejected, Connected],
        )(path),
        false => into_x([Connected, Dropped, Dropped])(path),
    })
}

fn in_a_tie_the_stricter_action_wins_on_every_node(grid: &Grid) -> Result<()> {
    // Neither the names nor the order of arrival may matter.
    let rules = [up_to(82, "Allow"), up_to(81, "Reject"), up_to(80, "Drop")];
    for names in [["a", "b", "c"], ["c", "b", "a"]] {
        let tied = names.iter().zip(rules.chunks(1));
        let tied = tied.map(|(name, rule)| guarding_x(name, "application", 5.0, rule));
        grid.apply(&String::from_iter(tied))?;
        three_ports(grid).is(into_x([Dropped, Rejected, Connected]))?;
    }
    Ok(())
}
