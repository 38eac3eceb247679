//! All that Seine would refuse, or treat otherwise than Antrea does. No I/O.

use k8s_openapi::api::core::v1::Node;
use seine_api::config::{AgentConfig, ConfigError, ControllerConfig};
use seine_api::{crd, egress};
use seine_controller::offline::{Kind, Objects};
use seine_controller::status::Subject;
use seine_policy::{Defect, GroupStanding, Index, Problem};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::inventory::{AGENT_FILE, CNI_FILE, CONTROLLER_FILE, Inventory, group, name, text};
use crate::operator::check::{Outcome, cluster};
use crate::operator::manifests::title;
use crate::operator::output::some;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Seine would not start, or something that works now would stop.
    Blocks,
    Differs,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub subject: String,
    pub detail: String,
}

pub struct Annotation {
    pub key: &'static str,
    /// The values that ask for nothing.
    harmless: &'static [&'static str],
    severity: Severity,
    feature: &'static str,
}

#[rustfmt::skip]
pub const ANNOTATIONS: [Annotation; 6] = [
    Annotation { key: "service.antrea.io/external-ip-pool", harmless: &[], severity: Severity::Blocks, feature: "allocate or announce a load balancer's address" },
    Annotation { key: "service.antrea.io/load-balancer-mode", harmless: &["nat"], severity: Severity::Differs, feature: "have direct server return, and uses NAT" },
    Annotation { key: "ipam.antrea.io/ippools", harmless: &[], severity: Severity::Blocks, feature: "have IPPools, and takes addresses from the Node's Pod CIDR" },
    Annotation { key: "ipam.antrea.io/pod-ips", harmless: &[], severity: Severity::Blocks, feature: "give a Pod a fixed address" },
    Annotation { key: "kubernetes.io/ingress-bandwidth", harmless: &[], severity: Severity::Differs, feature: "limit a Pod's bandwidth" },
    Annotation { key: "kubernetes.io/egress-bandwidth", harmless: &[], severity: Severity::Differs, feature: "limit a Pod's bandwidth" },
];

/// The kinds that only look at a cluster, and what takes their place.
const DIAGNOSTICS: [(&str, &str); 4] = [
    ("Traceflow", "use `seine explain` and `seine watch`"),
    (
        "PacketCapture",
        "use tcpdump on the link that `seine get podinterface` names",
    ),
    ("SupportBundleCollection", "use `seine supportbundle`"),
    ("NodeLatencyMonitor", "nothing takes its place"),
];

/// With those of a workload's Pods.
pub fn annotations_of(object: &Value) -> impl Iterator<Item = (&str, &str)> {
    let spec = &object["spec"];
    let places = [
        object,
        &spec["template"],
        &spec["jobTemplate"]["spec"]["template"],
    ];
    let maps = places
        .into_iter()
        .filter_map(|it| it["metadata"]["annotations"].as_object());
    maps.flatten()
        .map(|(key, value)| (key.as_str(), text(value)))
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, severity: Severity, subject: impl ToString, detail: impl Into<String>) {
        let (subject, detail) = (subject.to_string(), detail.into());
        self.0.push(Finding {
            severity,
            subject,
            detail,
        });
    }

    fn blocks(&mut self, subject: impl ToString, detail: impl Into<String>) {
        self.add(Severity::Blocks, subject, detail);
    }

    fn differs(&mut self, subject: impl ToString, detail: impl Into<String>) {
        self.add(Severity::Differs, subject, detail);
    }

    fn config<C>(
        &mut self,
        file: &str,
        bytes: Option<&[u8]>,
        parse: fn(&[u8]) -> Result<C, ConfigError>,
    ) -> Option<C> {
        let Some(bytes) = bytes else {
            self.differs(file, "it was not found, so none of its keys was checked");
            return None;
        };
        let refuse = |error: &ConfigError| {
            error
                .to_string()
                .lines()
                .for_each(|line| self.blocks(file, line))
        };
        parse(bytes).inspect_err(refuse).ok()
    }

    fn configs(&mut self, inventory: &Inventory) {
        let agent = self.config(
            AGENT_FILE,
            inventory.agent_config.as_deref(),
            AgentConfig::parse,
        );
        let controller = self.config(
            CONTROLLER_FILE,
            inventory.controller_config.as_deref(),
            ControllerConfig::parse,
        );
        if agent.as_ref().is_some_and(|it| it.kubeconfig.is_some())
            || controller.is_some_and(|it| it.kubeconfig.is_some())
        {
            self.differs(
                "clientConnection.kubeconfig",
                "the chart has no value for it: Seine's Pods use their ServiceAccounts, with kubeAPIServerOverride if you set that",
            );
        }
        for notice in agent.iter().flat_map(|it| &it.notices) {
            self.differs(AGENT_FILE, notice.to_string());
        }
        match &inventory.chain {
            Some(Ok(chain)) => {
                let is_known =
                    |it: &&String| ["antrea", "portmap", "bandwidth"].contains(&it.as_str());
                for plugin in chain.iter().filter(|it| !is_known(it)) {
                    self.blocks(CNI_FILE, format!("it chains {plugin:?}, and Seine's config does not: write one of your own, as docs/cni.md says"));
                }
            }
            Some(Err(error)) => self.differs(
                CNI_FILE,
                format!("it cannot be read, so its plugins were not checked: {error}"),
            ),
            None => {}
        }
        self.differs("During the move", "Antrea's agents get no policy or Egress for a new Pod, so the steps cordon their Nodes. Start nothing there that passes a cordon, such as a new DaemonSet");
        if agent.as_ref().is_none_or(|it| it.tunnel.is_some()) {
            self.differs("During the move", "a Pod on a Node that has moved cannot reach one on a Node that has not, as the two tunnels differ");
        }
    }

    fn definitions(&mut self, inventory: &Inventory) {
        let ours = crd::definitions()
            .into_iter()
            .chain(crd::info_definitions());
        let ours = Vec::from_iter(ours.map(|it| name(&it).to_owned()));
        for definition in inventory
            .of_kind("CustomResourceDefinition")
            .filter(|it| ours.iter().any(|own| own == name(it)))
        {
            let stored = definition["status"]["storedVersions"]
                .as_array()
                .into_iter()
                .flatten();
            for version in stored.map(text).filter(|it| *it != "v1beta1") {
                let detail = format!(
                    "objects may be stored as {version}, which Seine does not serve: run `antctl upgrade api-storage` first"
                );
                self.blocks(title(definition), detail);
            }
        }
        for (definition, error) in &inventory.unlisted {
            self.blocks(
                definition,
                format!("its objects could not be read, so they were not checked: {error}"),
            );
        }
    }

    /// Returns those that Seine serves.
    fn kinds(&mut self, inventory: &Inventory) -> Objects {
        let mut objects = Objects::default();
        for object in inventory.user_objects() {
            let kind = text(&object["kind"]);
            if let Some(kind) = Kind::of(object) {
                // Ids are digests of it, and one in a file has none.
                let mut object = object.clone();
                if object["metadata"].is_object() {
                    object["metadata"]["uid"] = format!("{kind:?} {}", title(&object)).into();
                }
                if let Err(error) = objects.add(kind, &object) {
                    self.blocks(title(&object), format!("Seine cannot read it: {error}"));
                } else if let Some(field) = kind.unknown_field(&object) {
                    self.blocks(
                        title(&object),
                        format!("{field} is not in Seine's schema, and would be dropped"),
                    );
                }
            } else if let Some((_, instead)) = DIAGNOSTICS.iter().find(|(known, _)| *known == kind)
            {
                self.differs(
                    title(object),
                    format!("it is kept, and nothing acts on it: {instead}"),
                );
            } else if Kind::ALL
                .iter()
                .map(|it| it.resource())
                .any(|it| it.kind == kind && it.group == group(object))
            {
                self.blocks(
                    title(object),
                    format!(
                        "Seine does not serve {}: write it as v1beta1",
                        text(&object["apiVersion"])
                    ),
                );
            } else if group(object).contains("antrea") || kind != "NetworkPolicy" {
                self.blocks(
                    title(object),
                    format!(
                        "Seine does not implement {kind}: the object is kept, and has no effect"
                    ),
                );
            }
        }
        objects
    }

    fn policies(&mut self, objects: &Objects, is_whole: bool) {
        let mut index = Index::default();
        objects
            .inputs()
            .into_iter()
            .for_each(|input| index.update(input));
        index.settle();
        let describe = |it: &Defect| format!("{}: {}", it.field, it.reason);
        for name in objects.policies.keys() {
            match index.standing(name).and_then(|it| it.problem) {
                Some(Problem::Defects(defects)) => {
                    for defect in &defects {
                        match defect.field == "spec.tier" && !is_whole {
                            true => self.differs(name, "its Tier is not in these files, and must exist"),
                            false => self.blocks(name, format!("{}. It would be Failed, and fail closed", describe(defect))),
                        }
                    }
                }
                Some(Problem::AppliedToUnsupportedGroup(group)) => self.blocks(
                    name,
                    format!("the Group {} in appliedTo can select Pods of other Namespaces. It would be Pending, and not apply to that Group", group.name),
                ),
                None => {}
            }
        }
        for name in objects.groups.keys() {
            let subject = Subject::Group(name.clone());
            match index.group_standing(name) {
                Some(GroupStanding::Defective(defect)) => self.blocks(subject, describe(&defect)),
                Some(GroupStanding::NestedTooDeep(child)) => {
                    self.blocks(subject, format!("its child {child} has children itself"))
                }
                _ => {}
            }
        }
        if !objects.policies.is_empty() {
            self.differs(
                "Policies",
                "a flow of UDP or ICMP is judged again when policy changes, so a new deny ends it",
            );
            self.differs("New Pods", "they wait for their policies, and so for a controller, unless you set networkPolicy.failOpen");
        }
    }

    fn egresses(&mut self, inventory: &Inventory, objects: &Objects) {
        for (kind, name, obstacle) in objects.egress_obstacles() {
            let is_elsewhere = !inventory.is_whole && obstacle.contains("does not exist");
            let severity = if is_elsewhere {
                Severity::Differs
            } else {
                Severity::Blocks
            };
            self.add(
                severity,
                format!("{} {name}", kind.resource().kind),
                obstacle,
            );
        }
        let egresses = Vec::from_iter(
            inventory
                .objects
                .iter()
                .filter(|it| Kind::of(it) == Some(Kind::Egress)),
        );
        for object in &egresses {
            if let Ok(Err(defects)) =
                crd::Egress::deserialize(*object).map(|it| egress::applied_to(&it.spec))
            {
                self.blocks(title(object), defects.to_string());
            }
        }
        if !egresses.is_empty() {
            self.differs("Egresses", "while no Node holds an Egress IP its Pods' traffic is dropped. Antrea lets it leave from the Node, as egress.fallbackToNodeIP does");
            self.differs("During the move", "Antrea and Seine do not gossip together, so a pool's address serves only the Pods of the plugin that holds it: move a pool's Nodes together");
        }
    }

    fn others(&mut self, inventory: &Inventory) {
        for object in &inventory.objects {
            for (key, value) in annotations_of(object) {
                let asks = |it: &&Annotation| {
                    it.key == key && !it.harmless.iter().any(|it| it.eq_ignore_ascii_case(value))
                };
                if let Some(Annotation {
                    severity, feature, ..
                }) = ANNOTATIONS.iter().find(asks)
                {
                    self.add(
                        *severity,
                        title(object),
                        format!("{key} has no effect: Seine does not {feature}"),
                    );
                }
            }
        }
        let nodes = Vec::from_iter(
            inventory
                .of_kind("Node")
                .filter_map(|it| Node::deserialize(it).ok()),
        );
        for check in cluster::of_nodes(&nodes)
            .into_iter()
            .filter(|it| it.result == Outcome::Failed)
        {
            self.blocks(format!("Node {}", some(&check.nodes)), check.detail);
        }
        let placed = inventory
            .agents()
            .map(|it| &it["spec"]["template"]["spec"]["affinity"]["nodeAffinity"]);
        if placed.is_some_and(|it| {
            it["requiredDuringSchedulingIgnoredDuringExecution"].is_object()
                && !it.to_string().contains(super::steps::LABEL)
        }) {
            self.differs("DaemonSet antrea-agent", "the steps replace its required node affinity: add their expression to each of your terms instead");
        }
        self.differs(
            "Datapath",
            "it is eBPF unless you set datapath: ovs, and there is no hardware offload",
        );
        self.differs(
            "antctl and the APIs under *.antrea.io",
            "controlplane, stats and system go: `seine get networkpolicy` has each rule's counters",
        );
        self.differs("Metrics", "an agent serves them over plain HTTP without a token, and Pods are labelled app=seine: see docs/metrics.md");
    }
}

pub fn of(inventory: &Inventory) -> Vec<Finding> {
    let mut findings = Findings::default();
    findings.configs(inventory);
    findings.definitions(inventory);
    let objects = findings.kinds(inventory);
    findings.policies(&objects, inventory.is_whole);
    findings.egresses(inventory, &objects);
    findings.others(inventory);
    findings.0.sort_by_key(|it| it.severity);
    findings.0
}
