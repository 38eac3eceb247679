//! Ports follow the agent's record of sandboxes: a Pod's newer one, CHECK and GC, a static Pod, and
//! the loss of that record.

use std::fs;
use std::io::ErrorKind;
use std::net::SocketAddr;

use anyhow::Result;
use seine_e2e::Protocol::Tcp;
use seine_e2e::Setup::Dual;
use seine_e2e::{
    AWAY, Cluster, CniError, HOME, Plugin, PodSpec, Sandbox, Server, Suite, repeating, unique,
    with_port,
};
use serde_json::{Value, json};

use super::published::{Published, both, publishing, service_ports};
use super::ways::{self, behind_a_host_port, free_host_port};

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual],
        a_newer_sandbox_takes_the_host_port_and_check_and_gc_know_it,
    );
    suite
        .alone(&[Dual], a_static_pod_is_published_on_its_mirror)
        .extended();
    suite.alone(&[Dual], damaged_files_lose_no_port).extended();
}

fn a_newer_sandbox_takes_the_host_port_and_check_and_gc_know_it(cluster: &Cluster) -> Result<()> {
    let (outside, plugin) = (&cluster.outside, Plugin::new(cluster, HOME, "1.1.0"));
    let (number, port) = (free_host_port(), Server::free_port());
    let addresses = with_port(&cluster.lab.addresses(HOME)?, number);
    let mapping = |number: u16| {
        let mappings = json!([{"hostPort": number, "containerPort": port}]);
        json!({"runtimeConfig": {"portMappings": mappings}})
    };
    let answers = |server: &Server| {
        let ask = |at: &SocketAddr| outside.is_answered_by(server, Tcp, *at).map(drop);
        addresses.iter().try_for_each(ask)
    };
    let start = || {
        let mut sandbox = plugin.sandbox()?;
        plugin.add_with(&mut sandbox, mapping(number))?;
        let server = Server::on_port(&sandbox.stack, port)?;
        answers(&server).map(|()| (sandbox, server))
    };
    let check = |sandbox: &Sandbox, mut config: Value| {
        config["prevResult"] = sandbox.result.clone();
        plugin.call("CHECK", Some(sandbox), config)
    };

    let (older, _older_server) = start()?;
    check(&older, mapping(number))?;
    let (newer, server) = start()?;
    for (sandbox, number) in [(&older, number), (&newer, free_host_port())] {
        let error = CniError::of(check(sandbox, mapping(number)))?;
        let reason = format!("hostPort {number}/TCP does not lead to");
        assert!(
            error.code == 103 && error.details.contains(&reason),
            "{error}"
        );
    }
    plugin.del(&older)?;
    answers(&server)?;
    check(&newer, mapping(number))?;

    plugin.call("GC", None, json!({"cni.dev/valid-attachments": []}))?;
    for at in addresses {
        let refusal = outside.connect(at).err().map(|error| error.kind());
        assert_eq!(refusal, Some(ErrorKind::ConnectionRefused), "{at}");
    }
    Ok(())
}

fn a_static_pod_is_published_on_its_mirror(cluster: &Cluster) -> Result<()> {
    let (app, root) = (unique("app"), cluster.lab.node_root(AWAY)?);
    let spec = PodSpec::new("static", AWAY).app(&app);
    // kubelet ignores a name that starts with a dot, and so never reads half of the file.
    let [draft, manifest] = [".published", "published.json"]
        .map(|name| root.join("etc/kubernetes/manifests").join(name));
    fs::write(&draft, spec.object().to_string())?;
    fs::rename(&draft, &manifest)?;
    let pod = cluster.pod(&format!("{}-{AWAY}", spec.name()))?;
    let server = Server::start(&pod)?;
    publishing(cluster, &app, service_ports(&[server.port]))?;
    let published = Published::becomes(cluster, &pod, &both(&[server.port]))?;
    published.works(&cluster.outside, &[&server])?;
    fs::remove_file(manifest)?;
    published.closes(&cluster.outside)
}

fn damaged_files_lose_no_port(cluster: &Cluster) -> Result<()> {
    let (app, outside, agent) = (unique("app"), &cluster.outside, cluster.agent(AWAY));
    let (pod, mapped, host_ports) =
        behind_a_host_port(cluster, PodSpec::new("survivor", AWAY).app(&app))?;
    let (gap, server) = (Server::free_port(), Server::start(&pod)?);
    // With a gap before them, ports that were given out afresh would differ.
    let service = publishing(cluster, &app, service_ports(&[gap]))?;
    Published::becomes(cluster, &pod, &both(&[gap]))?;
    service.patch(json!({"spec": {"ports": service_ports(&[server.port])}}))?;
    let published = Published::becomes(cluster, &pod, &both(&[server.port]))?;

    let state = cluster.lab.node_root(AWAY)?.join("var/lib/seine");
    let files = ["pods.json", "node-port-local.json"].map(|name| state.join(name));
    let answers = || {
        published.works(outside, &[&server])?;
        outside.enters(&host_ports, &mapped)
    };
    repeating(answers, || {
        agent.freeze()?;
        for file in &files {
            let whole = fs::read(file)?;
            fs::write(file, &whole[..whole.len() / 2])?;
        }
        agent.restart()?;
        agent.settle()
    })?;
    for file in &files {
        assert!(file.with_extension("json.damaged").exists(), "{file:?}");
    }
    assert_eq!(Published::read(cluster, &pod)?, published);
    answers()?;

    ways::delete(cluster, &pod)?;
    for (protocol, at) in host_ports.iter().flat_map(|entrance| entrance.frontends()) {
        outside.settles_on_error(protocol, at, ErrorKind::ConnectionRefused)?;
    }
    published.closes(outside)
}
