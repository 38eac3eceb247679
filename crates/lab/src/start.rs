//! The order in which a cluster comes up, and what to say when it does not.

use std::collections::BTreeMap;
use std::thread;

use crate::component::Components;
use crate::namespace::finish;
use crate::pki::Authority;
use crate::site::Site;
use crate::wait::PATIENCE;
use crate::{Error, Host, Lab, Network, Node, Options, Result};
use crate::{
    api, chart, control_plane, controller, files, image, node, reference, tools, underlay, wait_for,
};

pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

/// Written last: without it, a cluster is the remains of a start that did not finish.
const STARTED: &str = "started";

/// Starts a cluster at `site`. The caller holds the lock.
pub fn start(site: Site, options: &Options, progress: Progress) -> Result<Lab> {
    let options = &options.validated()?;
    if site.path(STARTED).exists() && Lab::open_at(site).is_ok() {
        return Err(Error::AlreadyRunning);
    }
    tools::check(options.datapath)?;
    let own_binary = |name| tools::own_binary(options.binaries.as_deref(), name);
    let init = own_binary("seine-lab")?;
    match options.network {
        Network::Seine => own_binary("seine").and(own_binary("seine-cni")).map(drop)?,
        Network::Reference => reference::check_kernel(options.kube_proxy)?,
    }
    if site.destroy()? {
        progress("Removed the remains of an earlier lab");
    }

    let lab = Lab {
        site,
        options: options.clone(),
    };
    let result = site.create().and_then(|()| {
        // A copy, so that Nodes can boot after the original has been rebuilt.
        files::copy(&init, &site.path("seine-lab"))?;
        files::write_json(&site.path("options.json"), options)?;
        bring_up(&lab, progress)?;
        files::write(site.path(STARTED), "")
    });
    let Err(error) = result else { return Ok(lab) };
    let mut report = format!("{error}{}", diagnose(&lab, &error));
    if options.keep_failed {
        report += &format!("\n\nThe lab is left as it is, in {}.", site.dir().display());
    } else if let Err(error) = site.destroy() {
        report += &format!("\n\nThe lab could not be removed: {error}");
    }
    Err(Error::Failed(report))
}

fn bring_up(lab: &Lab, progress: Progress) -> Result<()> {
    let seine = lab.options.network == Network::Seine;
    let nodes: Vec<_> = (1..=lab.options.nodes).map(Node).collect();
    if seine {
        chart::unpack(lab, lab.options.chart.as_deref())?;
    }
    Authority::create(lab.site)?;
    underlay::create(lab)?;
    progress("Starting the control plane and the Nodes");

    thread::scope(|scope| {
        let control_plane = scope.spawn(|| {
            control_plane::start(lab)?;
            progress("The API server is ready");
            // The Nodes join meanwhile.
            Ok(scope.spawn(|| {
                if seine {
                    chart::install(lab, &[])?;
                    progress("Installed Seine's chart");
                }
                Ok(())
            }))
        });
        lab.machine(Host::Outside).boot(BTreeMap::new(), None)?;
        underlay::plug(lab, Host::Outside)?;
        files::write(lab.site.path("images/toolbox.tar"), image::toolbox()?)?;
        if seine {
            let archive =
                image::seine(lab.options.datapath, lab.options.binaries.as_deref(), None)?;
            files::write(lab.site.path("images/seine.tar"), archive)?;
        }
        in_parallel(&nodes, |node| create_node(lab, node))?;
        progress("Built the images and loaded them on the Nodes");
        let installation = finish(control_plane)?;
        join_nodes(lab, &nodes)?;
        progress("The Nodes have registered");
        finish(installation)
    })?;

    wait_ready(lab, true)?;
    wait_for("the default ServiceAccount", PATIENCE, || {
        api::check(lab, "/api/v1/namespaces/default/serviceaccounts/default")
    })?;
    progress(if seine {
        "Every Node is Ready, and the controllers serve"
    } else {
        "Every Node is Ready"
    });
    Ok(())
}

pub fn create_node(lab: &Lab, node: Node) -> Result<()> {
    node::install(lab, node)?;
    node::boot(lab, node)?;
    node::import_images(lab, node)
}

/// Joins Nodes that have just booted to the cluster.
pub fn join_nodes(lab: &Lab, nodes: &[Node]) -> Result<()> {
    in_parallel(nodes, |node| node::join(lab, node))?;
    match lab.options.network {
        Network::Seine => Ok(()),
        Network::Reference => reference::connect(lab, nodes),
    }
}

fn in_parallel(nodes: &[Node], work: impl Fn(Node) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let threads: Vec<_> = nodes
            .iter()
            .map(|node| scope.spawn(|| work(*node)))
            .collect();
        threads.into_iter().try_for_each(finish)
    })
}

/// Waits for every Node, agent and controller. In a `new` cluster, one that keeps failing ends
/// the wait.
pub fn wait_ready(lab: &Lab, new: bool) -> Result<()> {
    if lab.options.network == Network::Seine {
        wait_for_seine(lab, new)?;
    }
    let nodes = lab.nodes();
    wait_for("the Nodes to be Ready", PATIENCE, || {
        let names = nodes.iter().map(Node::to_string);
        let mut objects = api::list(lab, "/api/v1/nodes")?;
        objects.retain(|object| names.clone().any(|name| object["metadata"]["name"] == name));
        match objects.iter().find_map(node::unready) {
            Some(why) => Err(Error::Failed(why)),
            None => Ok(()),
        }
    })
}

fn wait_for_seine(lab: &Lab, new: bool) -> Result<()> {
    let has_policies = chart::has_policies(&chart::installed_values(lab)?);
    wait_for("Seine to be ready", PATIENCE, || {
        let components = Components::fetch(lab)?;
        if let Some(failed) = components
            .instances
            .iter()
            .find(|one| new && one.hopeless())
        {
            let why = format!("seine-{} does not start", failed.component);
            return Ok(Err(Error::Failed(why)));
        }
        if let Some(why) = components.unready(lab) {
            return Err(Error::Failed(why));
        }
        if components.replicas > 0 {
            controller::check_serving(lab, &components)?;
            if has_policies {
                controller::check_admission(lab)?;
            }
        }
        Ok(Ok(()))
    })?
}

/// The logs most likely to explain `error`.
pub fn diagnose(lab: &Lab, error: &Error) -> String {
    let first_node = lab.machine(Node(1));
    let mut logs = lab.machine(Host::ControlPlane).crash_logs() + &first_node.crash_logs();
    if !logs.is_empty() {
        return logs;
    }
    let components = Components::fetch(lab).unwrap_or_default();
    logs = components.explain(lab);
    // Where none of Seine's Pods is at fault, the cluster itself may be.
    if components.instances.iter().all(|one| one.ready) && matches!(error, Error::Timeout { .. }) {
        logs +=
            &(lab.machine(Host::ControlPlane).log("kube-apiserver") + &first_node.log("kubelet"));
    }
    logs
}
