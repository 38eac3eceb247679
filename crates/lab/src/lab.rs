//! A running lab, and what can be done to it.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;

use ipnet::IpNet;
use nix::unistd::Pid;

use crate::component::{Component, Components};
use crate::machine::Machine;
use crate::plan::MAX_NODES;
use crate::site::{self, Lock, Site};
use crate::{Controller, Error, Host, Kubectl, Namespace, Network, Node, Options, Result, Target};
use crate::{chart, controller, files, image, node, process, reference, start, underlay};

/// A handle to the running lab. Dropping it leaves the lab running.
#[derive(Clone, Debug)]
pub struct Lab {
    pub(crate) site: Site,
    pub(crate) options: Options,
}

impl Lab {
    /// Starts a lab, and returns when it is [ready](Self::wait_ready).
    ///
    /// A failure's message holds the logs that explain it.
    pub fn start(options: &Options) -> Result<Self> {
        Self::start_with_progress(options, |_| ())
    }

    /// Like [`start`](Self::start), and tells `progress` of each stage.
    pub fn start_with_progress(options: &Options, progress: impl Fn(&str) + Sync) -> Result<Self> {
        let _lock = Lock::take()?;
        start::start(Site::Main, options, &progress)
    }

    /// The lab that is running.
    pub fn open() -> Result<Self> {
        site::require_root()?;
        Self::open_at(Site::Main)
    }

    pub(crate) fn open_at(site: Site) -> Result<Self> {
        Machine::new(site, Host::ControlPlane)
            .pid()
            .map_err(|_| Error::NotRunning)?;
        Ok(Self {
            site,
            options: files::read_json(&site.path("options.json"))?,
        })
    }

    /// Removes the lab, or what is left of one, and says whether there was anything.
    pub fn stop() -> Result<bool> {
        let _lock = Lock::wait()?;
        let sites = Site::peers().into_iter().chain([Site::Main]);
        // All are tried, whichever fails.
        let found = Vec::from_iter(sites.map(Site::destroy));
        found.into_iter().try_fold(false, |any, one| Ok(any | one?))
    }

    /// The options that the lab was started with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The Nodes that it has now.
    pub fn nodes(&self) -> Vec<Node> {
        let all = (1..=MAX_NODES).map(Node);
        all.filter(|&node| self.machine(node).disk("").exists())
            .collect()
    }

    /// The addresses of a host's `eth0`: one for each of the lab's IP families, IPv4 first.
    pub fn addresses(&self, host: impl Into<Host>) -> Result<Vec<IpAddr>> {
        let host = host.into();
        self.machine(host).pid()?;
        Ok(underlay::networks(self, host)
            .iter()
            .map(IpNet::addr)
            .collect())
    }

    /// An administrator's kubeconfig that works from the machine.
    pub fn kubeconfig(&self) -> PathBuf {
        self.site.path("admin/admin.conf")
    }

    pub fn kubectl(&self) -> Kubectl {
        Kubectl {
            kubeconfig: self.kubeconfig(),
            cache: self.site.path("cache"),
        }
    }

    /// Upgrades Seine's release to the values that the lab started with plus `set`, each
    /// `KEY=VALUE`. An earlier call's values are dropped. [`wait_ready`](Self::wait_ready) waits
    /// for the new agents and controllers.
    pub fn helm_upgrade(&self, set: &[&str]) -> Result<()> {
        self.require_seine()?;
        chart::install(self, set)
    }

    /// For a lab that was started from another build. Loads this build's image on the Nodes under
    /// `tag`, applies its CRDs, and has later upgrades use its chart.
    pub fn prepare_upgrade(&self, tag: &str) -> Result<()> {
        self.require_seine()?;
        let archive = image::seine(self.options.datapath, None, Some(&format!("seine:{tag}")))?;
        files::write(self.site.path("images/upgrade.tar"), archive)?;
        (self.nodes().into_iter()).try_for_each(|node| node::import_images(self, node))?;
        chart::unpack(self, None)?;
        let crds = format!("--filename={}", self.site.path("chart/crds").display());
        let apply = ["apply", "--server-side", "--force-conflicts", &crds];
        self.kubectl().run(apply).map(drop)
    }

    /// The first revision is 1.
    pub fn helm_rollback(&self, revision: u32) -> Result<()> {
        self.require_seine()?;
        chart::roll_back(self, revision)
    }

    /// Waits until every Node is Ready and has a ready agent of the current release, the
    /// controllers that the Deployment asks for serve, and a policy can be applied. With no
    /// replicas, it waits until the controllers are gone.
    pub fn wait_ready(&self) -> Result<()> {
        start::wait_ready(self, false)
            .map_err(|error| Error::Failed(format!("{error}{}", start::diagnose(self, &error))))
    }

    /// The network namespace of a host, or of a Pod whose sandbox runs.
    pub fn namespace(&self, target: impl Into<Target>) -> Result<Namespace> {
        let (namespace, name) = match target.into() {
            Target::Host(host) => return self.machine(host).namespace(),
            Target::Pod { namespace, name } => (namespace, name),
        };
        let in_namespace = format!("--namespace={namespace}");
        let mut get = self.kubectl().command()?;
        get.args(["get", "pod", "--output=json", &in_namespace, "--", &name]);
        let pod = serde_json::from_str(&process::run(&mut get, "")?).unwrap_or_default();
        self.pod_namespace(&pod)?
            .ok_or_else(|| Error::Failed(format!("Pod {namespace}/{name} is not running")))
    }

    /// The same for a Pod object. `None` unless it runs.
    pub fn pod_namespace(&self, pod: &serde_json::Value) -> Result<Option<Namespace>> {
        let metadata = &pod["metadata"];
        // kubelet knows a static Pod by its hash.
        let mirror = metadata["annotations"]["kubernetes.io/config.mirror"].as_str();
        let uid = mirror.or(metadata["uid"].as_str());
        let (Some(uid), Some(node)) = (uid, pod["spec"]["nodeName"].as_str()) else {
            return Ok(None);
        };
        let host = self.machine(node.parse::<Node>()?);
        let group = format!("/pod{uid}/");
        // runc is in the Pod's cgroup a moment before it is in the Pod's namespaces.
        let is_container = |pid| {
            files::read_text(format!("/proc/{pid}/comm"))
                .is_ok_and(|name| !name.starts_with("runc"))
        };
        let pid = host.find_process("cgroup", |groups| groups.contains(&group))?;
        pid.filter(|&pid| is_container(pid))
            .map(|pid| host.namespace_of(pid))
            .transpose()
    }

    /// A command that runs inside a Node: in its root and all of its namespaces, with a clean
    /// environment. The Node has the machine's `/usr`.
    pub fn node_command(&self, node: Node, program: impl AsRef<OsStr>) -> Result<Command> {
        self.machine(node).command(program)
    }

    /// A Node's root as the caller sees it, with its mounts, until its next reboot.
    pub fn node_root(&self, node: Node) -> Result<PathBuf> {
        self.machine(node).root()
    }

    /// The process of a Node's agent, as the caller sees it. Fails while there is none.
    pub fn agent_pid(&self, node: Node) -> Result<Pid> {
        Component::Agent.pid(self, node)
    }

    /// The same for the process that runs a Node's Open vSwitch daemons.
    pub fn switch_pid(&self, node: Node) -> Result<Pid> {
        Component::Switch.pid(self, node)
    }

    /// The process of the program with this name on a Node, such as `ovs-vswitchd`. Fails while
    /// there is none.
    pub fn pid_of(&self, node: Node, program: &str) -> Result<Pid> {
        self.machine(node).pid_of(program)
    }

    /// The controllers that have a process, ready or not.
    pub fn controllers(&self) -> Result<Vec<Controller>> {
        Ok(controller::running(self, &Components::fetch(self)?))
    }

    /// The controller that the Lease names, which a frozen or cut one stays until another takes
    /// over. Fails while it names none that has a process.
    pub fn leader(&self) -> Result<Controller> {
        controller::leader(self, &Components::fetch(self)?)
    }

    /// The API server's process, as the caller sees it. SIGSTOP and SIGCONT make an outage.
    pub fn api_server_pid(&self) -> Result<Pid> {
        self.machine(Host::ControlPlane).pid_of("kube-apiserver")
    }

    /// The same for etcd. SIGSTOP makes every API server unready.
    pub fn etcd_pid(&self) -> Result<Pid> {
        self.machine(Host::ControlPlane).pid_of("etcd")
    }

    /// Stops a Node's kube-proxy and has it delete its rules. It is back after a reboot.
    pub fn remove_kube_proxy(&self, node: Node) -> Result<()> {
        let host = self.machine(node);
        host.stop("kube-proxy")?;
        process::run(host.command("kube-proxy")?.arg("--cleanup"), "").map(drop)
    }

    /// Silently drops all of a host's traffic. Its link stays up.
    pub fn cut(&self, host: impl Into<Host>) -> Result<()> {
        underlay::connect(self, host.into(), false)
    }

    /// Undoes [`cut`](Self::cut).
    pub fn heal(&self, host: impl Into<Host>) -> Result<()> {
        underlay::connect(self, host.into(), true)
    }

    /// Restarts a Node. It loses its processes, `/run` and kernel state, keeps its disk, and is no
    /// longer cut. Returns when its kubelet has reported in, which is before its Pods run:
    /// [`wait_ready`](Self::wait_ready) waits for its agent and controller.
    pub fn reboot(&self, node: Node) -> Result<()> {
        let _lock = Lock::wait()?;
        self.power_off(node)?;
        node::boot(self, node)?;
        start::join_nodes(self, &[node])
    }

    /// Changes a running Node's addresses, from those ending in 11 to 111 and so on, or back.
    /// Only its kubelet is restarted. Returns when the Node object has the new addresses.
    pub fn change_address(&self, node: Node) -> Result<()> {
        let _lock = Lock::wait()?;
        underlay::renumber(self, node)?;
        node::join(self, node)?;
        match self.options.network {
            Network::Seine => Ok(()),
            Network::Reference => reference::connect(self, &[]),
        }
    }

    /// Adds a Node under the lowest free number, and returns when the whole lab is ready.
    pub fn add_node(&self) -> Result<Node> {
        let _lock = Lock::wait()?;
        let taken = self.nodes();
        let node = (1..=MAX_NODES).map(Node).find(|node| !taken.contains(node));
        let node =
            node.ok_or_else(|| Error::Invalid(format!("a lab has at most {MAX_NODES} Nodes")))?;
        start::create_node(self, node)?;
        start::join_nodes(self, &[node])?;
        self.wait_ready()?;
        Ok(node)
    }

    /// Powers a Node off, discards its disk, and deletes it and its Pods from the cluster.
    pub fn remove_node(&self, node: Node) -> Result<()> {
        let _lock = Lock::wait()?;
        self.power_off(node)?;
        self.machine(node).remove()?;
        let kubectl = self.kubectl();
        kubectl.run(["delete", "node", "--ignore-not-found", &node.to_string()])?;
        // Kubernetes takes a minute to collect them, and a new Node of this name would run them.
        let on_node = format!("--field-selector=spec.nodeName={node}");
        kubectl.run([
            "delete",
            "pods",
            "--all-namespaces",
            "--force",
            "--wait=false",
            &on_node,
        ])?;
        Ok(())
    }

    pub(crate) fn power_off(&self, node: Node) -> Result<()> {
        if !self.nodes().contains(&node) {
            return Err(Error::Invalid(format!("the lab has no {node}")));
        }
        // The link goes first: a dying process would close its connections, and a crash does not.
        underlay::unplug(self, node.into())?;
        self.machine(node).halt()
    }

    pub(crate) fn require_seine(&self) -> Result<()> {
        match self.options.network {
            Network::Seine => Ok(()),
            Network::Reference => Err(Error::Invalid(
                "this lab runs the reference network, not Seine".into(),
            )),
        }
    }

    pub(crate) fn machine(&self, host: impl Into<Host>) -> Machine {
        Machine::new(self.site, host.into())
    }
}
