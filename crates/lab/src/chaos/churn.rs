//! The run's objects, and a steady stream of changes to them.
//!
//! A change that fails, as most do while the API server is away, is simply left out.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};

use super::census::items;
use super::policy::{self, PORTS, PROTOCOLS, ROLES, Rules};
use super::record::Count;
use super::{Run, barrier, connections};
use crate::api::Session;
use crate::image::TOOLBOX;
use crate::wait::PATIENCE;
use crate::{Node, Result, echo, egress, wait_for};

const PAUSE: Duration = Duration::from_millis(200);
const MOST_PASSING_PODS: usize = 6;
/// Of each other kind that comes and goes.
const SLOTS: u8 = 4;
const TEAMS: u8 = 3;
const NODE_PORT_LOCAL: &str = "nodeportlocal.antrea.io/enabled";
const ANTREA: &str = "/apis/crd.antrea.io/v1beta1";

pub struct Churn<'a> {
    api: Session,
    namespace: &'a str,
    nodes: Vec<Node>,
    random: Rng,
    pods_made: u32,
    /// A generation of the judged policy that may not have been stored.
    unwritten: Option<(usize, Rules)>,
}

fn object(version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn of_antrea(kind: &str, name: &str, spec: Value) -> Value {
    object("crd.antrea.io/v1beta1", kind, name, spec)
}

fn service(name: &str, selector: &Value) -> Value {
    let probed = |protocol: &str| {
        let name = protocol.to_lowercase();
        PORTS.map(
            |port| json!({"name": format!("{name}{port}"), "protocol": protocol, "port": port}),
        )
    };
    let mut ports = PROTOCOLS.map(probed).concat();
    ports.push(json!({"name": "echo", "port": echo::PORT}));
    // A kubelet that cannot report must not cost a healthy Pod its Service.
    let spec = json!({"selector": selector, "ports": ports, "ipFamilyPolicy": "PreferDualStack", "publishNotReadyAddresses": true});
    object("v1", "Service", name, spec)
}

impl<'a> Churn<'a> {
    /// The policy comes first, so that no Pod is ever without it.
    pub fn set_up(run: &Run<'a>, mut random: Rng) -> Result<Self> {
        let rules = Rules(random.u32(..));
        let mut this = Self {
            api: Session::open(run.lab)?,
            namespace: run.namespace,
            nodes: run.lab.nodes(),
            random,
            pods_made: 0,
            unwritten: None,
        };
        run.history.begin(rules, Instant::now());
        let (path, judge) = (policy::collection(run.namespace), rules.spec());
        this.api
            .create(&path, &of_antrea("NetworkPolicy", policy::NAME, judge))?;
        wait_for("a status", PATIENCE, || {
            let stored = this
                .api
                .get(&format!("{path}/{}", policy::NAME))
                .unwrap_or_default();
            (stored["status"]["phase"] == "Realized")
                .then_some(())
                .ok_or("it is not Realized")
        })?;
        for node in this.nodes.clone() {
            let server = connections::server(node);
            this.add_pod(&connections::client(node), node, "standing")?;
            this.add_pod(&server, node, "standing")?;
            let selector = json!({"name": server});
            let mut inner = service(&server, &selector);
            inner["metadata"]["annotations"] = json!({NODE_PORT_LOCAL: "true"});
            let mut outer = service(&connections::node_port(node), &selector);
            outer["spec"]["type"] = "NodePort".into();
            this.api.create(&this.own("services"), &inner)?;
            this.api.create(&this.own("services"), &outer)?;
        }
        let barrier = service(barrier::NAME, &json!({barrier::NAME: "here"}));
        this.api.create(&this.own("services"), &barrier)?;
        if let Some(like) = run.egress_ips.first() {
            let spare = Vec::from_iter(egress::addresses(*like).skip(1).take(SLOTS.into()));
            let range = json!({"start": spare.first(), "end": spare.last()});
            let pool = json!({"ipRanges": [range], "nodeSelector": {}});
            let pool = egress::object("ExternalIPPool", "lab-churn", pool);
            this.api
                .create(&format!("{ANTREA}/externalippools"), &pool)?;
        }
        Ok(this)
    }

    fn own(&self, resource: &str) -> String {
        format!("/api/v1/namespaces/{}/{resource}", self.namespace)
    }

    /// A Pod keeps its role, by which probes are judged, and changes its team, which all else selects.
    fn team(&mut self) -> String {
        self.random.u8(..TEAMS).to_string()
    }

    fn some_team(&mut self) -> Value {
        json!({"matchLabels": {"team": self.team()}})
    }

    fn add_pod(&mut self, name: &str, node: Node, stay: &str) -> Result<()> {
        let spec = json!({
            "nodeName": node.to_string(),
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "tolerations": [{"operator": "Exists"}],
            "containers": [{"name": "toolbox", "image": TOOLBOX}],
        });
        let mut pod = object("v1", "Pod", name, spec);
        let (role, team) = (self.random.u8(..ROLES).to_string(), self.team());
        pod["metadata"]["labels"] = json!({"name": name, "role": role, "team": team, "stay": stay});
        self.api.create(&self.own("pods"), &pod)
    }

    pub fn run(&mut self, run: &Run<'_>) {
        while run.is_churning.load(Ordering::Relaxed)
            || self.unwritten.is_some() && run.record.is_clean()
        {
            let (count, changed) = match self.random.u8(..11) {
                _ if self.unwritten.is_some() => (Count::PolicyWrites, self.edit_judge(run)),
                0..2 => (Count::PodsCreated, self.change_pods(run)),
                2..5 => (Count::ServiceWrites, self.change_service()),
                5..7 => (Count::PolicyWrites, self.edit_judge(run)),
                7..9 => (Count::PolicyWrites, self.change_other_policy()),
                9 => (Count::PodsRelabelled, self.relabel(run)),
                _ if run.egress_ips.is_empty() => continue,
                _ => (Count::EgressWrites, self.change_egress()),
            };
            if let Ok(Some(change)) = changed {
                run.record.count(count, 1);
                run.record.trace(change);
            }
            thread::sleep(PAUSE);
        }
    }

    fn change_pods(&mut self, run: &Run<'_>) -> Result<Option<String>> {
        let pods = self.api.get(&self.own("pods?labelSelector=stay=passing"))?;
        let pods = Vec::from_iter(items(&pods["items"]).map(|it| &it["metadata"]));
        if pods.len() > self.random.usize(MOST_PASSING_PODS / 2..MOST_PASSING_PODS) {
            let name = pods[self.random.usize(..pods.len())]["name"].as_str();
            let name = name.unwrap_or_default();
            self.api.delete(&self.own(&format!("pods/{name}")))?;
            run.record.trace(format_args!("deleted {name}"));
            return Ok(None);
        }
        self.pods_made += 1;
        let name = format!("pod-{}", self.pods_made);
        let node = self.nodes[self.random.usize(..self.nodes.len())];
        self.add_pod(&name, node, "passing")?;
        Ok(Some(format!("created {name} on {node}")))
    }

    fn relabel(&mut self, run: &Run<'_>) -> Result<Option<String>> {
        let names = Vec::from_iter(run.census.known().pods.keys().cloned());
        let (Some(name), team) = (self.random.choice(names), self.team()) else {
            return Ok(None);
        };
        let patch = json!({"metadata": {"labels": {"team": team}}});
        self.api.merge(&self.own(&format!("pods/{name}")), &patch)?;
        Ok(Some(format!("moved {name} to team {team}")))
    }

    /// Creates the object if it is absent, and otherwise deletes it or patches it to this.
    fn toggle(&mut self, collection: &str, object: &Value) -> Result<Option<String>> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let path = format!("{collection}/{name}");
        let verb = match self.random.bool() {
            _ if self.api.get(&path).is_err() => {
                self.api.create(collection, object).map(|()| "created")
            }
            true => self.api.delete(&path).map(|()| "deleted"),
            false => self.api.merge(&path, object).map(|()| "edited"),
        };
        Ok(Some(format!(
            "{} {} {name}",
            verb?,
            object["kind"].as_str().unwrap_or_default()
        )))
    }

    fn slot(&mut self, stem: &str) -> String {
        format!("{stem}-{}", self.random.u8(..SLOTS))
    }

    fn change_service(&mut self) -> Result<Option<String>> {
        let (name, team) = (self.slot("service"), self.some_team());
        let mut service = service(&name, &team["matchLabels"]);
        let mut choose = |one, other| json!(if self.random.bool() { one } else { other });
        service["spec"]["type"] = choose("ClusterIP", "NodePort");
        service["spec"]["sessionAffinity"] = choose("None", "ClientIP");
        service["spec"]["internalTrafficPolicy"] = choose("Cluster", "Local");
        let annotation = (NODE_PORT_LOCAL, choose("true", "false"));
        service["metadata"]["annotations"] = json!(BTreeMap::from([annotation]));
        self.toggle(&self.own("services"), &service)
    }

    fn edit_judge(&mut self, run: &Run<'_>) -> Result<Option<String>> {
        let rules = Rules(self.random.u32(..));
        let begin = || Some((run.history.begin(rules, Instant::now())?, rules));
        self.unwritten = self.unwritten.or_else(begin);
        let Some((number, rules)) = self.unwritten else {
            return Ok(None);
        };
        let path = format!("{}/{}", policy::collection(self.namespace), policy::NAME);
        let mut spec = rules.spec();
        // So that it is a new generation even if no rule differs.
        spec["priority"] = (1 + number % 1000).into();
        self.api.merge(&path, &json!({"spec": spec}))?;
        self.unwritten = None;
        Ok(Some(format!("wrote generation {number}")))
    }

    /// None of these has a say on the ports that are probed.
    fn change_other_policy(&mut self) -> Result<Option<String>> {
        let (name, own, peer) = (self.slot("other"), self.some_team(), self.some_team());
        let peers = json!([{"podSelector": peer}]);
        let first = self.random.u16(9000..9100);
        let ports = json!([{"port": first, "endPort": first + self.random.u16(1..100)}]);
        if self.random.bool() {
            let rules = json!([{"from": peers, "ports": ports}, {"ports": [{"port": echo::PORT}]}]);
            let spec = json!({"podSelector": own, "ingress": rules});
            let path = format!(
                "/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies",
                self.namespace
            );
            return self.toggle(
                &path,
                &object("networking.k8s.io/v1", "NetworkPolicy", &name, spec),
            );
        }
        let rule = json!({"action": "Drop", "to": peers, "ports": ports});
        let spec = json!({"priority": self.random.u8(1..), "appliedTo": [{"podSelector": own}], "egress": [rule]});
        self.toggle(
            &policy::collection(self.namespace),
            &of_antrea("NetworkPolicy", &name, spec),
        )
    }

    /// The run's own Egress is the oldest, so none of these may ever show.
    fn change_egress(&mut self) -> Result<Option<String>> {
        if self.random.u8(..3) == 0 {
            let mut nodes = Vec::from_iter(self.nodes.iter().map(Node::to_string));
            self.random.shuffle(&mut nodes);
            nodes.truncate(self.random.usize(1..=nodes.len()));
            let term = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": nodes});
            let patch = json!({"spec": {"nodeSelector": {"matchExpressions": [term]}}});
            (self.api).merge(
                &format!("{ANTREA}/externalippools/{}", egress::POOL),
                &patch,
            )?;
            return Ok(Some(format!("gave the pool to {nodes:?}")));
        }
        let namespace = json!({"matchLabels": {"kubernetes.io/metadata.name": self.namespace}});
        let pods = json!({"namespaceSelector": namespace, "podSelector": self.some_team()});
        let spec = json!({"appliedTo": pods, "externalIPPool": "lab-churn"});
        let egress = egress::object("Egress", &self.slot("lab-later"), spec);
        self.toggle(&format!("{ANTREA}/egresses"), &egress)
    }
}
