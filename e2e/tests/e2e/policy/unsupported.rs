//! Antrea's fields that Seine lacks: refused by name, and closed where they are stored already.

use anyhow::{Result, bail, ensure};
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome::{self, Rejected};
use seine_e2e::matrix::Path;
use seine_e2e::matrix::Port::Tcp;
use seine_e2e::{Admission, Api, Cluster, Grid, Objects, Suite};
use serde_json::Value;

use super::progress::reaches;
use super::webhook::{CLUSTER_POLICY, IDLE, POLICY, object, refused, without_validation};
use super::yaml::{antrea_policy, closing};

pub fn register(suite: &mut Suite) {
    suite.shared(&[Dual], each_is_refused_by_name);
    suite.alone(&[Dual], a_stored_one_stays_whole_and_is_failed_by_name);
    suite.alone(&[Dual], a_stored_one_fails_closed_and_disturbs_no_other);
}

/// Each policy, and the start of what is said of it. Admission has nothing to add to these.
fn uses() -> Vec<(String, String)> {
    let rule = |direction, fields| {
        format!("{IDLE}, {direction}: [{{name: only, action: Drop, {fields}}}]")
    };
    let subject = |field| format!("priority: 1, appliedTo: [{{{field}}}]");
    let table = [
        (
            CLUSTER_POLICY,
            rule("egress", "to: [{fqdn: '*.example.com'}]"),
            "egress[0].to[0].fqdn",
        ),
        (
            POLICY,
            rule("egress", "l7Protocols: [{http: {method: GET, path: /a}}]"),
            "egress[0].l7Protocols",
        ),
        (
            CLUSTER_POLICY,
            rule("egress", "protocols: [{igmp: {groupAddress: 224.0.0.1}}]"),
            "egress[0].protocols[0].igmp",
        ),
        (
            POLICY,
            rule("ingress", "from: [{externalEntitySelector: {}}]"),
            "ingress[0].from[0].externalEntitySelector",
        ),
        (
            CLUSTER_POLICY,
            rule("ingress", "from: [{podSelector: {}, scope: ClusterSet}]"),
            "ingress[0].from[0].scope",
        ),
        (
            POLICY,
            rule("egress", "toServices: [{name: b, scope: ClusterSet}]"),
            "egress[0].toServices[0].scope",
        ),
        (
            CLUSTER_POLICY,
            subject("nodeSelector: {matchLabels: {role: edge}}"),
            "appliedTo[0].nodeSelector",
        ),
        (
            CLUSTER_POLICY,
            subject("service: {namespace: a, name: b}"),
            "appliedTo[0].service",
        ),
        (
            POLICY,
            subject("externalEntitySelector: {}"),
            "appliedTo[0].externalEntitySelector",
        ),
    ];
    let policy = |(index, (kind, spec, field))| {
        let spec = format!("tier: application, {spec}");
        let document = object(kind, &format!("unsupported-{index}"), &spec);
        (document, format!("spec.{field}: Seine does not support"))
    };
    table.into_iter().enumerate().map(policy).collect()
}

fn each_is_refused_by_name(cluster: &Cluster) -> Result<()> {
    let api = Api::connect(cluster)?;
    for (document, cause) in uses() {
        match api.dry_run(&document)? {
            Admission::RefusedByWebhook(message) if message.contains(&cause) => {}
            other => bail!("{document}{other:?}"),
        }
    }
    for kind in ["ClusterGroup", "Group"] {
        match api.dry_run(&object(kind, "entities", "externalEntitySelector: {}"))? {
            Admission::RefusedByCrd(message)
                if message.contains("Seine does not support externalEntitySelector") => {}
            other => bail!("{kind}: {other:?}"),
        }
    }
    Ok(())
}

fn a_stored_one_stays_whole_and_is_failed_by_name(cluster: &Cluster) -> Result<()> {
    Objects::during(cluster, |objects| {
        let (documents, causes): (Vec<_>, Vec<_>) = uses().into_iter().unzip();
        let policies = without_validation(cluster, || objects.submit(&documents.concat()))?;
        assert_eq!(policies.len(), documents.len());
        for ((policy, document), cause) in policies.iter().zip(&documents).zip(&causes) {
            let stored = reaches(cluster, policy, "Failed 0/0 at 1")?;
            let written: Value = serde_saphyr::from_str(document)?;
            assert_eq!(stored["spec"], written["spec"]);
            let condition = &stored["status"]["conditions"][0];
            assert_eq!(condition["type"], "Realizable");
            assert_eq!(condition["status"], "False");
            assert_eq!(condition["reason"], "NetworkPolicyInvalid");
            let message = condition["message"].to_string();
            ensure!(message.contains(cause), "{policy}: {message}");
        }

        // The rest of it can be edited, but a new value of the field is a new use.
        let (policy, document) = (&policies[0], &documents[0]);
        cluster.kubectl(&format!("label {policy} owner=me"))?;
        objects.submit(&document.replace("priority: 1", "priority: 2"))?;
        reaches(cluster, policy, "Failed 0/0 at 2")?;
        let other_name = objects.submit(&document.replace(".com", ".org"));
        refused(other_name, &causes[0])
    })
}

/// For the Pod `name`. Its Tier comes before that of the sound policies.
fn stored_for(name: &str, rules: &str) -> String {
    let (_, pod) = name.split_once('/').expect("a name with a Namespace");
    let subject = format!("appliedTo: [{{podSelector: {{matchLabels: {{pod: {pod}}}}}}}]");
    let spec = format!("  {{tier: platform, priority: 1, {subject}, {rules}}}");
    antrea_policy(name, &spec)
}

fn a_stored_one_fails_closed_and_disturbs_no_other(cluster: &Cluster) -> Result<()> {
    const TO_X: &str = "to: [{namespaceSelector: {matchLabels: {grid: $grid, ns: x}}}]";
    let allow = format!(
        "egress: [{{action: Allow, l7Protocols: [{{http: {{}}}}]}}, \
        {{action: Allow, to: [{{fqdn: a.example}}]}}, {{action: Drop, {TO_X}}}]"
    );
    let drop = "egress: [{action: Drop, to: [{fqdn: a.example}], ports: [{port: 80}]}]";
    let reject = format!("egress: [{{action: Reject, protocols: [{{igmp: {{}}}}], {TO_X}}}]");
    let pass = "ingress: [{action: Pass, from: [{podSelector: {}, scope: ClusterSet}]}]";
    let documents = [
        stored_for("x/a", &allow),
        stored_for("x/b", drop),
        stored_for("y/a", &reject),
        stored_for("y/b", pass),
    ];
    let expected = |path: &Path, sound_port, passing| {
        if path.from("y/a") && path.to("x/*") {
            return Rejected;
        }
        Outcome::dropped_if(
            (path.from("x/a") && path.to("x/*"))
                || (path.from("x/b") && path.port == Tcp(80))
                || (path.to("y/b") && passing)
                || (path.to("z/*") && path.port == Tcp(sound_port)),
        )
    };

    Grid::lend(cluster, |grid| {
        let matrix = grid.matrix_on(&[Tcp(80), Tcp(81)]);
        let neighbour = grid.apply(&closing("z/sound", "", 81))?.remove(0);
        let before = cluster.get(&neighbour.to_string())?;
        let documents = grid.expand(&documents.concat());
        let policies = without_validation(cluster, || grid.objects.submit(&documents))?;
        for policy in &policies {
            reaches(cluster, policy, "Failed 1/1 at 1")?;
        }
        matrix.is(|path| expected(path, 81, true))?;
        assert_eq!(cluster.get(&neighbour.to_string())?, before);

        // Others can still be edited, and taking the field out is the cure.
        let cured = stored_for("y/b", "ingress: [{action: Pass}]");
        grid.apply(&(closing("z/sound", "", 80) + &cured))?;
        matrix.is(|path| expected(path, 80, false))
    })
}
