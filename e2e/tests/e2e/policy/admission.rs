//! What the API server admits with the chart's CRDs and webhooks, and what it says of the rest.

use anyhow::{Context, Result, bail, ensure};
use seine_e2e::Setup::Dual;
use seine_e2e::{Admission, Api, Cluster, Objects, Suite, eventually};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::webhook::{
    CLUSTER_POLICY, IDLE, MUTATING, POLICY, VALIDATING, answers, object, refused,
    without_validation,
};

pub fn register(suite: &mut Suite) {
    suite.shared(&[Dual], a_refusal_names_its_cause);
    suite.shared(&[Dual], what_antrea_accepts_is_admitted);
    suite.shared(&[Dual], the_tier_and_rule_names_have_defaults);
    suite.with_policy(&[Dual], a_tier_can_be_used_at_once_and_stays_while_it_is);
    suite.with_policy(&[Dual], groups_nest_one_level_whichever_comes_first);
    suite.alone(&[Dual], a_cluster_has_at_most_twenty_tiers);
    suite.alone(&[Dual], a_default_tier_is_guarded_and_comes_back);
    suite
        .alone(&[Dual], one_replica_admits_and_deleting_needs_none)
        .extended();
}

/// A part of `refusals.yaml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Refusals {
    kinds: Vec<String>,
    by: Refuser,
    cases: Vec<Case>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum Refuser {
    Crd,
    Webhook,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    name: Option<String>,
    spec: Map<String, Value>,
    says: Vec<String>,
}

impl Case {
    fn document(&self, kind: &str) -> Result<String> {
        let mut spec = match kind {
            CLUSTER_POLICY | POLICY => serde_saphyr::from_str(&format!("{{{IDLE}}}"))?,
            _ => Map::new(),
        };
        spec.extend(self.spec.clone());
        spec.retain(|_, value| !value.is_null());
        let fields = spec.iter().map(|(key, value)| format!("{key}: {value}"));
        let name = self.name.as_deref().unwrap_or("refused");
        Ok(object(kind, name, &Vec::from_iter(fields).join(", ")))
    }
}

fn a_refusal_names_its_cause(cluster: &Cluster) -> Result<()> {
    let api = Api::connect(cluster)?;
    let table: Vec<Refusals> = serde_saphyr::from_str(include_str!("refusals.yaml"))?;
    let mut mistakes = Vec::new();
    for Refusals { kinds, by, cases } in &table {
        for (kind, case) in kinds
            .iter()
            .flat_map(|it| cases.iter().map(move |case| (it, case)))
        {
            let (document, says) = (case.document(kind)?, &case.says);
            match (by, api.dry_run(&document).context(document.clone())?) {
                (Refuser::Crd, Admission::RefusedByCrd(message))
                | (Refuser::Webhook, Admission::RefusedByWebhook(message))
                    if says.iter().all(|part| message.contains(part)) => {}
                (_, got) => mistakes.push(format!("{document}{by:?} should say {says:?}: {got:?}")),
            }
        }
    }
    ensure!(mistakes.is_empty(), "{}", mistakes.join("\n"));
    Ok(())
}

/// The spec as it would be stored.
fn admitted(api: &Api, kind: &str, spec: &str) -> Result<Value> {
    match api.dry_run(&object(kind, "admitted", spec))? {
        Admission::Admitted(mut stored) => Ok(stored["spec"].take()),
        refusal => bail!("{kind} with {spec}: {refusal:?}"),
    }
}

fn what_antrea_accepts_is_admitted(cluster: &Cluster) -> Result<()> {
    let api = Api::connect(cluster)?;
    for kind in [CLUSTER_POLICY, POLICY] {
        for fields in [
            "tier: SecurityOps",
            "tier: baseline, ingress: [{action: Drop}]",
            "egress: [{action: Drop, appliedTo: [], to: [{podSelector: {}, fqdn: ''}]}]",
            "egress: [{action: Drop, toServices: []}]",
            "egress: [{action: Drop, to: [{group: absent}]}]",
            "egress: [{action: Drop, to: [{ipBlock: {cidr: 224.0.0.0/4}}]}]",
            "egress: [{action: Drop, ports: [{port: 9, endPort: 9}, {port: 65535}]}]",
        ] {
            admitted(&api, kind, &format!("{IDLE}, {fields}"))?;
        }
    }
    for kind in ["ClusterGroup", "Group"] {
        admitted(&api, kind, "childGroups: [absent]")?;
        admitted(&api, kind, "podSelector: {}, namespaceSelector: {}")?;
    }
    Ok(())
}

fn the_tier_and_rule_names_have_defaults(cluster: &Cluster) -> Result<()> {
    let api = Api::connect(cluster)?;
    let rules = "ingress: [{action: Allow}, {action: Drop, name: mine}], egress: [{action: Pass}]";
    for kind in [CLUSTER_POLICY, POLICY] {
        let spec = admitted(&api, kind, &format!("{IDLE}, {rules}"))?;
        assert_eq!(spec["tier"], "application");
        assert_eq!(spec["ingress"][1]["name"], "mine");
        for (direction, stem) in [("ingress", "ingress-allow-"), ("egress", "egress-pass-")] {
            let name = spec[direction][0]["name"].as_str().context("no name")?;
            let hash = name.strip_prefix(stem).unwrap_or_default();
            let hexadecimal = u32::from_str_radix(hash, 16).is_ok();
            ensure!(hash.len() == 7 && hexadecimal, "a rule is named {name}");
        }
        // Else every apply of one file would be a new generation.
        let again = admitted(&api, kind, &format!("{IDLE}, {rules}, tier: platform"))?;
        assert_eq!(again["ingress"], spec["ingress"]);
        assert_eq!(again["tier"], "platform");
    }
    Ok(())
}

fn a_tier_can_be_used_at_once_and_stays_while_it_is(cluster: &Cluster) -> Result<()> {
    Objects::during(cluster, |objects| {
        let spec = format!("{IDLE}, tier: occupied");
        let documents = [
            object("Tier", "occupied", "priority: 41"),
            object(CLUSTER_POLICY, "occupant", &spec),
            object(POLICY, "occupant", &spec),
        ];
        let applied = objects.apply(&documents.concat())?;
        let tier = &applied[0];

        let rival = objects.submit(&object("Tier", "rival", "priority: 41"));
        refused(rival, "another Tier has priority 41")?;
        let moved = objects.submit(&object("Tier", "occupied", "priority: 42"));
        refused(moved, "a Tier's priority cannot change")?;
        objects.submit(&object(
            "Tier",
            "occupied",
            "priority: 41, description: new",
        ))?;

        // Each kind of policy holds it alone.
        for (leaving, document) in applied[1..].iter().zip(&documents[1..]) {
            objects.delete(leaving)?;
            refused(objects.delete(tier), "policies are in this Tier")?;
            objects.submit(document)?;
        }
        applied.iter().rev().try_for_each(|it| objects.delete(it))?;
        refused(
            objects.submit(&documents[1]),
            "there is no Tier \"occupied\"",
        )
    })
}

fn groups_nest_one_level_whichever_comes_first(cluster: &Cluster) -> Result<()> {
    for kind in ["ClusterGroup", "Group"] {
        Objects::during(cluster, |objects| {
            let parent = |name, child| object(kind, name, &format!("childGroups: [{child}]"));
            for (first, second) in [("hen", "egg"), ("egg", "hen")] {
                objects.clear()?;
                // Both in one apply. kubectl goes on after a refusal, so the first is stored.
                let cycle = objects.submit(&(parent(first, second) + &parent(second, first)));
                refused(cycle, &format!("\"{first}\" has children"))?;
                objects.submit(&parent(first, second))?;
            }
            let below = objects.submit(&parent("hen", "chick"));
            refused(below, "this group is a child of another")?;

            // An edit cannot close the cycle either.
            objects.submit(&object(kind, "hen", "podSelector: {}"))?;
            refused(
                objects.submit(&parent("hen", "egg")),
                "\"egg\" has children",
            )?;
            refused(objects.submit(&parent("egg", "egg")), "its own child")
        })?;
    }
    Ok(())
}

fn a_cluster_has_at_most_twenty_tiers(cluster: &Cluster) -> Result<()> {
    let tier = |priority| {
        let spec = format!("priority: {priority}");
        object("Tier", &format!("many-{priority}"), &spec)
    };
    Objects::during(cluster, |objects| {
        objects.submit(&String::from_iter((1..=14).map(tier)))?;
        refused(objects.submit(&tier(15)), "at most 20 Tiers")
    })
}

fn a_default_tier_is_guarded_and_comes_back(cluster: &Cluster) -> Result<()> {
    const TIER: &str = "tier/platform";
    let old = cluster.get(TIER)?;
    let moved = cluster.patch(TIER, &json!({"spec": {"priority": 7}}));
    refused(moved, "a Tier's priority cannot change")?;
    let delete = || cluster.kubectl(&format!("delete --wait=false {TIER}"));
    refused(delete(), "a default Tier cannot be deleted")?;
    cluster.patch(TIER, &json!({"spec": {"description": "mine"}}))?;

    without_validation(cluster, delete)?;
    let new = eventually("the Tier to come back", || cluster.get(TIER))?;
    assert_ne!(new["metadata"]["uid"], old["metadata"]["uid"]);
    assert_eq!(new["spec"], old["spec"]);
    Ok(())
}

fn one_replica_admits_and_deleting_needs_none(cluster: &Cluster) -> Result<()> {
    let (api, controllers) = (Api::connect(cluster)?, cluster.controllers());
    // The API server picks a replica at random for each call.
    let always_answers = || (0..20).try_for_each(|_| answers(&api));
    let webhooks = || anyhow::Ok([cluster.get(MUTATING)?, cluster.get(VALIDATING)?]);
    let configured = webhooks()?;

    Objects::during(cluster, |objects| {
        let leader = controllers.leader()?;
        // Of the two, the leader is to go.
        let cheapest = "controller.kubernetes.io/pod-deletion-cost=-1";
        let pod = format!("--namespace=kube-system pod/{}", leader.pod);
        cluster.kubectl(&format!("annotate {pod} {cheapest}"))?;
        controllers.scale(1)?;
        cluster.kubectl(&format!("wait --for=delete --timeout=60s {pod}"))?;
        always_answers()?;

        let namespace = "---\n{apiVersion: v1, kind: Namespace, metadata: {name: doomed}}\n";
        let inside = object(POLICY, "inside", IDLE) + &object("Group", "inside", "podSelector: {}");
        objects.apply(&(namespace.to_owned() + &inside.replace("default", "doomed")))?;
        let outside = [
            object(CLUSTER_POLICY, "doomed", IDLE),
            object(POLICY, "doomed", IDLE),
            object("ClusterGroup", "doomed", "podSelector: {}"),
        ];
        let doomed = objects.apply(&outside.concat())?;

        controllers.stop()?;
        cluster.kubectl("delete --wait=false namespace/doomed")?;
        for object in &doomed {
            cluster.kubectl(&format!("delete --timeout=60s {object}"))?;
        }
        for document in &outside {
            refused(api.dry_run(document), "failed calling webhook")?;
        }
        cluster.kubectl("wait --for=delete --timeout=60s namespace/doomed")
    })?;

    // With no controller to put a caBundle back, what Helm does to it would show.
    cluster.lab.helm_upgrade(&[])?;
    controllers.start()?;
    assert_eq!(webhooks()?, configured);
    always_answers()
}
