//! How the chart fits the agent, the controller and the API server together.

use seine_api::egress::KEY_SECRET;
use seine_api::protocol::{AGENT_ACCOUNT, CA_CONFIG_MAP, SERVICE, TOKEN_AUDIENCE};
use serde_json::{Value, json};

use crate::release::render;

#[test]
fn a_change_rolls_only_the_programs_that_it_concerns() {
    let before = render("");
    for (values, agents, controllers) in [
        ("tunnelType: vxlan", false, false),
        ("controller: {replicas: 1}", false, false),
        ("tunnelType: geneve", true, false),
        ("featureGates: {AntreaProxy: false}", true, false),
        ("controller: {certificateLifetime: 1h}", false, true),
        ("featureGates: {AntreaPolicy: false}", false, true),
        ("egress: {fallbackToNodeIP: true}", true, false),
        ("featureGates: {Egress: false}", true, true),
        ("kubeAPIServerOverride: api.example", true, true),
    ] {
        let after = render(values);
        let rolled = (
            after.agent_pod() != before.agent_pod(),
            after.controller_pod() != before.controller_pod(),
        );
        assert_eq!(rolled, (agents, controllers), "{values}");
    }
}

#[test]
fn the_controller_runs_the_agents_image_unless_it_has_its_own() {
    let image = |more: &str| {
        let release = render(&format!(
            "agentImage: {{repository: a/b, tag: c, pullPolicy: Never}}\n{more}"
        ));
        let container = &release.controller_pod()["spec"]["containers"][0];
        json!([container["image"], container["imagePullPolicy"]])
    };
    assert_eq!(image(""), json!(["a/b:c", "Never"]));
    assert_eq!(
        image("controllerImage: {repository: d, pullPolicy: Always}"),
        json!(["d:c", "Always"])
    );
}

#[test]
fn a_controller_starts_on_a_node_that_is_not_ready_whatever_the_values() {
    let release = render("controller: {tolerations: []}");
    let tolerations = release.controller_pod()["spec"]["tolerations"]
        .as_array()
        .unwrap();
    assert!(
        tolerations
            .iter()
            .any(|one| one["key"] == "node.kubernetes.io/not-ready")
    );
}

#[test]
fn a_controller_does_not_stay_on_a_dead_node() {
    let release = render("");
    for toleration in release.controller_pod()["spec"]["tolerations"]
        .as_array()
        .unwrap()
    {
        if toleration["key"] == "node.kubernetes.io/unreachable"
            || toleration["effect"] == "NoExecute"
        {
            assert!(toleration["tolerationSeconds"].is_u64(), "{toleration}");
        }
    }
}

#[test]
fn the_chart_uses_the_protocols_names() {
    let release = render("");
    let service = &release.object("Service", SERVICE)["spec"];
    let controller = release.controller_pod();
    for (label, value) in service["selector"].as_object().unwrap() {
        assert_eq!(&controller["metadata"]["labels"][label], value);
    }
    assert_eq!(
        service["ports"][0]["targetPort"],
        controller["spec"]["containers"][0]["ports"][0]["name"]
    );

    let agent = &release.agent_pod()["spec"];
    assert_eq!(agent["serviceAccountName"], AGENT_ACCOUNT);
    let mut volumes = agent["volumes"].as_array().unwrap().iter();
    assert!(volumes.any(
        |volume| volume["projected"]["sources"][0]["serviceAccountToken"]["audience"]
            == TOKEN_AUDIENCE
    ));
}

#[test]
fn only_the_ca_and_the_gossip_keys_are_open_among_secrets_and_config_maps() {
    let release = render("");
    let names = |rule: &Value, resource: &str| {
        rule["resources"]
            .as_array()
            .unwrap()
            .contains(&resource.into())
    };
    for account in [AGENT_ACCOUNT, "seine-controller"] {
        let rules = [
            release.rules("ClusterRole", account),
            release.rules("Role", account),
        ]
        .concat();
        for rule in &rules {
            if rule["resourceNames"] == json!([KEY_SECRET]) {
                assert!(account != AGENT_ACCOUNT || rule["verbs"] == json!(["list", "watch"]));
                continue;
            }
            assert!(account != AGENT_ACCOUNT || !names(rule, "secrets"));
            if (names(rule, "secrets") || names(rule, "configmaps"))
                && rule["verbs"] != json!(["create"])
            {
                assert_eq!(rule["resourceNames"], json!([CA_CONFIG_MAP]));
            }
        }
    }
}

#[test]
fn the_webhooks_fail_closed_and_hold_up_no_status_and_no_deletion_but_a_tiers() {
    let release = render("");
    let mut deletions = Vec::new();
    for kind in [
        "MutatingWebhookConfiguration",
        "ValidatingWebhookConfiguration",
    ] {
        for webhook in release.object(kind, "seine")["webhooks"]
            .as_array()
            .unwrap()
        {
            assert_eq!(webhook["failurePolicy"], "Fail");
            assert_eq!(webhook["clientConfig"].get("caBundle"), None);
            for rule in webhook["rules"].as_array().unwrap() {
                assert_eq!(rule["apiGroups"], json!(["crd.antrea.io"]));
                assert!(!rule["resources"].to_string().contains(['/', '*']));
                let operations = rule["operations"].as_array().unwrap();
                if operations.iter().any(|it| it != "CREATE" && it != "UPDATE") {
                    deletions.push(&rule["resources"]);
                }
            }
        }
    }
    assert_eq!(deletions, [&json!(["tiers"])]);
}
