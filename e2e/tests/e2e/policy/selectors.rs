//! Kubernetes NetworkPolicy: choosing peers by label.

use anyhow::Result;
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome;
use seine_e2e::{Grid, Suite};

use super::yaml::kubernetes_policy;

pub fn register(suite: &mut Suite) {
    suite.on_grid(&[Dual], pod_selectors_have_every_operator);
    suite.on_grid(&[Dual], namespace_selectors_have_every_operator);
    suite.on_grid(
        &[Dual],
        one_peers_selectors_must_all_match_and_any_peer_will_do,
    );
    suite.on_grid(&[Dual], a_change_of_labels_moves_pods_in_and_out);
}

/// Lets each Pod be dialled by one `from` list alone, which must select just the given Pods.
fn admit_only(grid: &Grid, cases: &[(&str, String, &str)]) -> Result<()> {
    let policies = cases.iter().map(|(target, peers, _)| {
        let (_, pod) = target.split_once('/').unwrap_or_default();
        let spec = format!(
            "
            podSelector: {{matchLabels: {{pod: {pod}}}}}
            ingress: [{{from: [{peers}]}}]"
        );
        kubernetes_policy(target, &spec)
    });
    grid.apply(&String::from_iter(policies))?;
    grid.matrix().becomes(|path| {
        let mut cases = cases.iter();
        Outcome::dropped_if(cases.any(|(target, _, pods)| path.to(target) && !path.from(pods)))
    })
}

fn pod_selectors_have_every_operator(grid: &Grid) -> Result<()> {
    let anywhere = |terms| {
        format!("{{namespaceSelector: {{}}, podSelector: {{matchExpressions: [{terms}]}}}}")
    };
    let both = "{key: role, operator: Exists}, {key: pod, operator: In, values: [b]}";
    admit_only(
        grid,
        &[
            (
                "x/a",
                anywhere("{key: pod, operator: In, values: [b, c]}"),
                "*/b",
            ),
            // A Pod without the key is not in the list either.
            (
                "x/b",
                anywhere("{key: role, operator: NotIn, values: [edge]}"),
                "y/a z/*",
            ),
            ("y/a", anywhere("{key: role, operator: Exists}"), "x/a y/b"),
            (
                "y/b",
                anywhere("{key: role, operator: DoesNotExist}"),
                "x/b y/a z/*",
            ),
            ("z/a", anywhere(both), "y/b"),
            (
                "z/b",
                "{podSelector: {matchLabels: {pod: a}}}".into(),
                "z/a",
            ),
        ],
    )
}

fn namespace_selectors_have_every_operator(grid: &Grid) -> Result<()> {
    let all_in = |terms| format!("{{namespaceSelector: {{matchExpressions: [{terms}]}}}}");
    let by_name = "{key: kubernetes.io/metadata.name, operator: In, values: [$y]}";
    let both = "{namespaceSelector: {matchLabels: {team: red, ns: x}}}";
    admit_only(
        grid,
        &[
            (
                "x/a",
                all_in("{key: ns, operator: In, values: [x, z]}"),
                "x/* z/*",
            ),
            (
                "x/b",
                all_in("{key: team, operator: NotIn, values: [red]}"),
                "z/*",
            ),
            ("y/a", all_in("{key: team, operator: Exists}"), "x/* y/*"),
            ("y/b", all_in("{key: team, operator: DoesNotExist}"), "z/*"),
            ("z/a", all_in(by_name), "y/*"),
            ("z/b", both.into(), "x/*"),
        ],
    )
}

fn one_peers_selectors_must_all_match_and_any_peer_will_do(grid: &Grid) -> Result<()> {
    let (in_z, named_b) = (
        "namespaceSelector: {matchLabels: {ns: z}}",
        "podSelector: {matchLabels: {pod: b}}",
    );
    admit_only(
        grid,
        &[
            ("x/a", format!("{{{in_z}, {named_b}}}"), "z/b"),
            ("y/a", format!("{{{in_z}}}, {{{named_b}}}"), "z/* y/b"),
        ],
    )
}

fn a_change_of_labels_moves_pods_in_and_out(grid: &Grid) -> Result<()> {
    grid.apply(&kubernetes_policy(
        "x/guarded",
        "
        podSelector: {matchExpressions: [{key: exempt, operator: DoesNotExist}]}
        ingress:
        - from:
          - namespaceSelector: {matchLabels: {trusted: all}}
          - {namespaceSelector: {}, podSelector: {matchLabels: {trusted: one}}}",
    ))?;
    let guards = |guarded: &str, trusted: &str| {
        let matrix = grid.matrix();
        matrix.becomes(|path| Outcome::dropped_if(path.to(guarded) && !path.from(trusted)))
    };
    guards("x/*", "")?;
    for (change, guarded, trusted) in [
        ("--namespace=$y pod/a trusted=one", "x/*", "y/a"),
        ("namespace/$z trusted=all", "x/*", "y/a z/*"),
        ("--namespace=$x pod/b exempt=now", "x/a", "y/a z/*"),
        ("--namespace=$y pod/a trusted-", "x/a", "z/*"),
        ("--overwrite namespace/$z trusted=none", "x/a", ""),
        ("--namespace=$x pod/b exempt-", "x/*", ""),
    ] {
        grid.kubectl(&format!("label {change}"))?;
        guards(guarded, trusted)?;
    }
    Ok(())
}
