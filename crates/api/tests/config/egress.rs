//! Egress: its keys, and what the chart does with it on and off.

use seine_api::config::{ControllerConfig, EgressConfig};
use seine_api::egress::KEY_SECRET;
use serde_json::{Value, json};

use crate::load;
use crate::release::{Release, render};

const OFF: [&str; 2] = ["featureGates: {Egress: false}", "trafficEncapMode: NoEncap"];

#[test]
fn it_is_on_by_default_and_zero_is_the_default_limit_and_port() {
    let expected = EgressConfig {
        except_cidrs: Vec::new(),
        max_ips_per_node: 255,
        mode: Default::default(),
        cluster_port: 10351,
    };
    for file in ["", "egress: {maxEgressIPsPerNode: 0}\nclusterPort: 0"] {
        assert_eq!(load(file).egress.as_ref(), Some(&expected));
    }
}

#[test]
fn random_ports_follow_the_top_level_key_unless_they_are_set() {
    for (top, own, expected) in [
        (true, "null", true),
        (false, "null", false),
        (true, "false", false),
        (false, "true", true),
    ] {
        let file = format!(
            "egress: {{snatFullyRandomPorts: {own}}}\nsnatFullyRandomPorts: {top}\nnoSNAT: true"
        );
        assert_eq!(load(file).egress.unwrap().mode.fully_random_ports, expected);
    }
    let release = render("snatFullyRandomPorts: true");
    let egress = load(release.agent_config()).egress.unwrap();
    assert!(egress.mode.fully_random_ports);
}

#[test]
fn with_it_off_the_gossip_keys_ask_for_nothing() {
    for off in OFF {
        let file = format!("memberlist: {{gossipVerifyIncoming: false}}\nclusterPort: 4789\n{off}");
        assert_eq!(load(file).egress, None);
    }
}

/// The role, resources and verbs of each rule that is there for Egress.
fn rights(release: &Release) -> Vec<Value> {
    let words = ["egresses", "externalippools", "servicecidrs", KEY_SECRET];
    let rules = release.all_rules();
    rules
        .filter(|(_, rule)| words.iter().any(|word| rule.to_string().contains(word)))
        .map(|(role, rule)| json!([role, rule["resources"], rule["verbs"]]))
        .collect()
}

#[test]
fn an_agent_writes_nothing_but_status() {
    let mut rights = rights(&render(""));
    rights.retain(|right| right[0] == "seine-agent");
    let right = |resources: Value, verbs: Value| json!(["seine-agent", resources, verbs]);
    let read = |resources| right(resources, json!(["list", "watch"]));
    let expected = [
        read(json!(["egresses", "externalippools"])),
        right(json!(["egresses/status"]), json!(["patch"])),
        read(json!(["servicecidrs"])),
        read(json!(["secrets"])),
    ];
    assert_eq!(rights, expected);
}

#[test]
fn the_controller_writes_allocations_status_and_the_keys() {
    let mut rights = rights(&render(""));
    rights.retain(|right| right[0] != "seine-agent");
    let right = |resources: Value, verbs: Value| json!(["seine-controller", resources, verbs]);
    let written = json!(["egresses", "egresses/status", "externalippools/status"]);
    let expected = [
        right(
            json!(["egresses", "externalippools"]),
            json!(["list", "watch"]),
        ),
        right(written, json!(["patch"])),
        right(
            json!(["secrets"]),
            json!(["get", "list", "watch", "update"]),
        ),
    ];
    assert_eq!(rights, expected);
}

fn is_validated(release: &Release) -> bool {
    let webhooks = &release.object("ValidatingWebhookConfiguration", "seine")["webhooks"];
    let mut webhooks = webhooks.as_array().unwrap().iter();
    webhooks.any(|hook| hook["rules"][0]["resources"] == json!(["egresses", "externalippools"]))
}

fn controller_has_it(release: &Release) -> bool {
    let config = ControllerConfig::parse(release.controller_config().as_bytes());
    config.unwrap().egress
}

#[test]
fn with_it_off_nobody_has_its_rights_and_the_controller_is_left_to_refuse() {
    for off in OFF {
        let release = render(off);
        assert_eq!(load(release.agent_config()).egress, None);
        assert!(!controller_has_it(&release) && is_validated(&release));
        assert_eq!(rights(&release), [] as [Value; 0]);
    }
    let asked_for = render("trafficEncapMode: noEncap\nfeatureGates: {Egress: true}");
    assert!(!controller_has_it(&asked_for));
}

#[test]
fn it_does_not_depend_on_the_policy_gate() {
    let release = render("featureGates: {AntreaPolicy: false}");
    assert!(controller_has_it(&release) && is_validated(&release));
    assert_eq!(rights(&release), rights(&render("")));
}
