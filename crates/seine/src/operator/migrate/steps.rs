//! The commands that move a cluster from Antrea. None deletes a CRD or one of its objects.

use seine_controller::offline::Kind;
use serde::Serialize;
use serde_json::{Value, json};

use super::inventory::{Inventory, is_antreas, name, text};
use crate::operator::Globals;

/// On the Nodes that have moved.
pub const LABEL: &str = "seine.internal/migrated";
const VALUES: &str = "seine-values.yaml";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    pub title: String,
    /// Whether it is repeated, with `$NODE` set to each Node's name in turn.
    pub for_each_node: bool,
    /// For a POSIX shell.
    pub commands: Vec<String>,
}

/// Names come from the cluster or from files, and go into a shell.
fn word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._/=".contains(c);
    match text.chars().all(is_plain) && !text.is_empty() {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

fn step(title: &str, commands: impl IntoIterator<Item = String>) -> Step {
    Step {
        title: title.to_owned(),
        for_each_node: false,
        commands: commands.into_iter().collect(),
    }
}

/// Those that call Antrea's controller, or its usual ones where files name none.
fn registrations(inventory: &Inventory) -> Vec<String> {
    let is_controller = |service: &Value| {
        service["name"] == "antrea"
            && service["namespace"]
                .as_str()
                .is_none_or(|it| it == inventory.namespace())
    };
    let mut found = Vec::new();
    for kind in [
        "MutatingWebhookConfiguration",
        "ValidatingWebhookConfiguration",
        "APIService",
    ] {
        let antreas = inventory.of_kind(kind).filter(|it| {
            let webhooks = Vec::from_iter(it["webhooks"].as_array().into_iter().flatten());
            let calls_it = |webhook: &&Value| is_controller(&webhook["clientConfig"]["service"]);
            !webhooks.is_empty() && webhooks.iter().all(calls_it)
                || is_antreas(text(&it["spec"]["group"])) && it["spec"]["service"].is_object()
        });
        found.extend(antreas.map(|it| format!("{}/{}", kind.to_lowercase(), name(it))));
    }
    if found.is_empty() && !inventory.is_whole {
        let usual = [
            "mutatingwebhookconfiguration/crdmutator.antrea.io",
            "validatingwebhookconfiguration/crdvalidator.antrea.io",
            "apiservice/v1beta2.controlplane.antrea.io",
            "apiservice/v1beta1.system.antrea.io",
            "apiservice/v1alpha1.stats.antrea.io",
        ];
        found.extend(usual.map(str::to_owned));
    }
    found
}

/// With the flags that lead it to the cluster that was read, and not to the current one.
fn program(name: &str, context_flag: &str, globals: &Globals) -> String {
    let file = (globals.kubeconfig.iter()).map(|it| {
        let path = std::path::absolute(it).unwrap_or_else(|_| it.clone());
        format!(" --kubeconfig={}", word(&path.to_string_lossy()))
    });
    let context = (globals.context.iter()).map(|it| format!(" {context_flag}={}", word(it)));
    name.to_owned() + &String::from_iter(file.chain(context))
}

pub fn of(inventory: &Inventory, globals: &Globals) -> Vec<Step> {
    let namespace = word(inventory.namespace());
    let [kubectl, seine] = ["kubectl", "seine"].map(|it| program(it, "--context", globals));
    let helm = program("helm", "--kube-context", globals);
    let kinds = Kind::ALL
        .map(Kind::resource)
        .map(|it| format!("{}.{}", it.plural, it.group));
    let unmoved = json!({"key": LABEL, "operator": "DoesNotExist"});
    let required = json!({"nodeSelectorTerms": [{"matchExpressions": [unmoved]}]});
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
    let patch = json!({"spec": {
        "updateStrategy": {"type": "OnDelete", "rollingUpdate": null},
        "template": {"spec": {"affinity": affinity}},
    }});
    let helm = |verb| format!("{helm} {verb} seine ./chart -n {namespace} -f {VALUES}");
    let selector = word(&format!(
        "agent.nodeSelector.{}=true",
        LABEL.replace('.', r"\.")
    ));
    let on_node = r#"--field-selector "spec.nodeName=$NODE""#;
    let boot =
        format!(r#"$({kubectl} get node "$NODE" -o jsonpath='{{.status.nodeInfo.bootID}}')"#);
    let delete = |it: String| format!("{kubectl} delete --ignore-not-found {}", word(&it));
    vec![
        step(
            "Save your objects, and turn Antrea's config into Helm values. Add your agentImage to that file.",
            [
                format!("{kubectl} get -A -o yaml {} > antrea-objects.yaml", kinds.join(",")),
                format!("{seine} migrate -n {namespace} --values {VALUES} > migration.txt || [ $? = 1 ]"),
            ],
        ),
        step(
            "Keep Antrea's agents off the Nodes that you will label. This restarts none.",
            [format!("{kubectl} -n {namespace} patch daemonset antrea-agent --type merge -p {}", word(&patch.to_string()))],
        ),
        step(
            "Cordon Antrea's Nodes, where no new Pod will get its policies. Then remove its webhooks, APIServices and controller.",
            [format!("{kubectl} cordon -l '!{LABEL}'")].into_iter()
                .chain(registrations(inventory).into_iter().map(delete))
                .chain([format!("{kubectl} -n {namespace} delete --ignore-not-found --cascade=foreground deployment/antrea-controller")]),
        ),
        step(
            "Update the CRDs in place, and install Seine with no agent yet.",
            [
                format!("{kubectl} apply --server-side --force-conflicts -f chart/crds"),
                format!(r#"{} --set-string {selector} --set-json 'controller.tolerations=[{{"operator":"Exists"}}]'"#, helm("install")),
                format!("{kubectl} -n {namespace} rollout status deployment/seine-controller"),
            ],
        ),
        Step {
            for_each_node: true,
            ..step(
                "Move each Node in turn, with NODE set to its name. The reboot clears Antrea's links, flows and rules.",
                [
                    format!(r#"{kubectl} drain "$NODE" --ignore-daemonsets --delete-emptydir-data"#),
                    format!(r#"{kubectl} label --overwrite node "$NODE" {LABEL}=true"#),
                    format!("{kubectl} -n {namespace} delete pod -l component=antrea-agent {on_node} --ignore-not-found"),
                    format!("BOOT={boot}"),
                    r#"ssh "$NODE" 'sudo rm -f /etc/cni/net.d/10-antrea.conflist && sudo reboot'"#.to_owned(),
                    format!(r#"while [ "{boot}" = "$BOOT" ]; do sleep 5; done"#),
                    format!(r#"until {seine} check installation --node "$NODE" --run intranode; do sleep 5; done"#),
                    format!(r#"{kubectl} uncordon "$NODE""#),
                ],
            )
        },
        step(
            "Remove what is left of Antrea's workloads. Never `kubectl delete -f antrea.yml`: that deletes the CRDs, and every object with them.",
            [
                format!("{kubectl} -n {namespace} delete --ignore-not-found daemonset/antrea-agent service/antrea"),
                helm("upgrade"),
                format!("{kubectl} -n {namespace} rollout status daemonset/seine-agent"),
                format!("{kubectl} -n {namespace} rollout status deployment/seine-controller"),
                format!("{kubectl} label nodes --all {LABEL}-"),
                format!("{seine} check installation"),
            ],
        ),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_is_one_word_to_a_shell() {
        for name in ["plain-name.io", "", "a b", "it's", "$(true); `x` \\"] {
            let script = format!("printf %s {}", word(name));
            let output = std::process::Command::new("sh")
                .args(["-c", &script])
                .output();
            assert_eq!(output.unwrap().stdout, name.as_bytes());
        }
    }
}
