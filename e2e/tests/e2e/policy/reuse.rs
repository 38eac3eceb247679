//! An address or a pair of ports that was once allowed gives its next user nothing.

use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use seine_e2e::Setup::{Dual, SmallRange};
use seine_e2e::matrix::{Matrix, Outcome, Party, Port};
use seine_e2e::{
    AWAY, Arrivals, Cluster, Flow, Grid, Objects, Plugin, PodSpec, SILENCE, Sentry, Server,
    Service, Stack, Suite, TIMEOUT, eventually, packet, repeating,
};
use serde_json::json;
use socket2::Type;

use super::dialler::{connects_at_first_try, dialling, dialling_briefly, has_dialled};
use super::yaml::{antrea_policy, default_policy};
use crate::addresses::FREE;

pub fn register(suite: &mut Suite) {
    suite.on_grid(&[Dual], a_syn_that_is_resent_for_ten_seconds_stays_blocked);
    suite.alone(
        &[SmallRange],
        only_the_labels_of_the_running_owner_of_an_address_count,
    );
    suite.alone(
        &[SmallRange],
        a_denied_pod_does_not_inherit_a_deleted_pods_udp_flows,
    );
}

fn a_syn_that_is_resent_for_ten_seconds_stays_blocked(grid: &Grid) -> Result<()> {
    let client = grid.pod("x/a");
    // Port 80 is denied on the way out and 81 on the way in, on the other Node and on the same.
    let targets = [("y/a", 80), ("y/b", 80), ("y/a", 81), ("y/b", 81)];
    let watch = |&(pod, port)| Arrivals::at(grid.pod(pod), port);
    let arrivals = targets.iter().map(watch).collect::<Result<Vec<_>>>()?;
    let dial = |to: SocketAddr| {
        let socket = client.socket(to, Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        match socket.connect(&to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    };
    let addresses = targets
        .map(|(pod, port)| grid.addresses(pod, port))
        .concat();
    let dial_all = || {
        addresses
            .iter()
            .copied()
            .map(dial)
            .collect::<Result<Vec<_>, _>>()
    };

    let drop = |direction, port| {
        format!(
            "  {{priority: 1, appliedTo: [{{podSelector: {{}}}}], \
             {direction}: [{{action: Drop, ports: [{{port: {port}}}]}}]}}"
        )
    };
    let egress = antrea_policy("x/out", &drop("egress", 80));
    grid.apply(&(egress + &antrea_policy("y/in", &drop("ingress", 81))))?;
    // The last segments of earlier connections may have been on their way.
    arrivals.iter().try_for_each(|it| it.take().map(|_| ()))?;
    let resent_before = client.counter("TcpExtTCPSynRetrans")?;
    let sockets = dial_all()?;
    thread::sleep(Duration::from_secs(10));
    arrivals.iter().try_for_each(Arrivals::none)?;
    let resent = client.counter("TcpExtTCPSynRetrans")? - resent_before;
    ensure!(
        resent >= 3 * sockets.len() as u64,
        "only {resent} were resent"
    );

    grid.objects.clear()?;
    for arrivals in &arrivals {
        eventually("a SYN to arrive without the policies", || {
            dial_all()?;
            ensure!(!arrivals.take()?.is_empty(), "none has");
            Ok(())
        })?;
    }
    Ok(())
}

/// Runs `test` while [`AWAY`] has one IPv4 address to give out.
fn with_one_address(cluster: &Cluster, test: impl FnOnce(&Objects) -> Result<()>) -> Result<()> {
    let plugin = Plugin::new(cluster, AWAY, "1.1.0");
    // At once, since the agent waits a moment for a Pod that it does not know.
    let fillers = thread::scope(|scope| {
        let adds = Vec::from_iter((1..FREE).map(|_| scope.spawn(|| plugin.attached())));
        let added = adds
            .into_iter()
            .map(|add| add.join().expect("ADD does not panic"));
        added.collect::<Result<Vec<_>>>()
    })?;
    Objects::during(cluster, test)?;
    fillers.iter().try_for_each(|filler| plugin.del(filler))
}

/// Starts the Pod once the one address is free, and checks that it got `address`.
fn take_over(cluster: &Cluster, address: IpAddr, pod: PodSpec) -> Result<Stack> {
    let plugin = Plugin::new(cluster, AWAY, "1.1.0");
    eventually("the address to be free", || plugin.status())?;
    let [pod] = cluster.pods([pod])?;
    ensure!(pod.addresses[0] == address, "{pod:?} did not get {address}");
    Ok(pod)
}

/// The backends let only the app `trusted` use `guarded`, and all but `untrusted` use `common`.
fn by_trust(guarded: u16, common: u16) -> String {
    let spec = format!(
        "
        priority: 1
        appliedTo: [{{podSelector: {{matchLabels: {{app: backend}}}}}}]
        ingress:
        - {{action: Drop, from: [{{podSelector: {{matchLabels: {{app: untrusted}}}}}}], ports: [{{port: {common}}}]}}
        - {{action: Allow, ports: [{{port: {common}}}]}}
        - {{action: Allow, from: [{{podSelector: {{matchLabels: {{app: trusted}}}}}}]}}
        - {{action: Drop, ports: [{{port: {guarded}}}, {{protocol: UDP, port: {guarded}}}]}}"
    );
    default_policy("trust", &spec)
}

/// Runs `pod` as a Job to its end. Returns the Pod's name, and the address that it still shows.
fn finished_job(cluster: &Cluster, pod: PodSpec) -> Result<(String, IpAddr)> {
    let pod = pod.with(json!({"spec": {"restartPolicy": "Never"}}));
    let (name, object) = (pod.name(), pod.object());
    let template =
        json!({"metadata": {"labels": object["metadata"]["labels"]}, "spec": object["spec"]});
    cluster.apply(&[json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name},
        "spec": {"template": template},
    })])?;
    cluster.kubectl(&format!(
        "wait --for=condition=Complete --timeout=60s job/{name}"
    ))?;
    let mut pod = cluster.get(&format!("pods --selector=job-name={name}"))?["items"][0].take();
    Ok((
        serde_json::from_value(pod["metadata"]["name"].take())?,
        serde_json::from_value(pod["status"]["podIP"].take())?,
    ))
}

fn only_the_labels_of_the_running_owner_of_an_address_count(cluster: &Cluster) -> Result<()> {
    let Cluster {
        client, near, far, ..
    } = cluster;
    let (guarded, common) = (Server::group([near, far])?, Server::group([near, far])?);
    let servers = Vec::from_iter(guarded.iter().chain(&common));
    let ports = [guarded[0].port, common[0].port];
    let party = |stack: &Stack| Party::new(&stack.name, stack);
    let matrix = |from: &Stack| Matrix {
        sources: vec![party(from)],
        ..Matrix::among(&[party(near), party(far)], &ports.map(Port::Tcp))
    };
    let pod = |app| PodSpec::new(app, AWAY).app(app);
    let label_client = |label: &str| cluster.kubectl(&format!("label pod {} {label}", client.name));
    // Pods are watched in order, so once the Nodes know of a later change they know of this one.
    let delete = |name: &str| {
        cluster.kubectl(&format!("delete pod {name}"))?;
        label_client("app=trusted")?;
        matrix(client).becomes(|_| Outcome::Connected)
    };

    with_one_address(cluster, |objects| {
        objects.apply(&by_trust(ports[0], ports[1]))?;
        // It ends only if every server accepts it, so the address is allowed while it is its own.
        let (job, address) = finished_job(cluster, dialling_briefly(pod("trusted"), &servers))?;
        let mut arrivals = Vec::new();
        for port in ports {
            arrivals.extend([Arrivals::at(near, port)?, Arrivals::at(far, port)?]);
        }
        let untrusted = take_over(cluster, address, dialling(pod("untrusted"), &servers))?;
        has_dialled(&untrusted, &servers)?;
        matrix(&untrusted).is(|_| Outcome::Dropped)?;
        arrivals.iter().try_for_each(Arrivals::none)?;
        delete(&job)?;
        matrix(&untrusted).is(|_| Outcome::Dropped)?;
        label_client("app-")?;
        matrix(client).becomes(|path| Outcome::dropped_if(path.port.number() == ports[0]))?;
        cluster.kubectl(&format!("delete pod {}", untrusted.name))?;

        let (job, again) = finished_job(cluster, dialling_briefly(pod("untrusted"), &[]))?;
        assert_eq!(again, address);
        let trusted = take_over(cluster, address, dialling(pod("trusted"), &servers))?;
        let mut sentry = Sentry::default();
        for server in &servers {
            connects_at_first_try(&trusted, server)?;
            sentry.allow(&trusted, server.addresses.clone());
        }
        sentry.guard(|| delete(&job))?;
        label_client("app-")?;
        cluster
            .kubectl(&format!("delete pod {}", trusted.name))
            .map(drop)
    })
}

/// A UDP flow from the one address.
struct Trace<'a> {
    client_port: u16,
    dialled: SocketAddr,
    server: &'a Server,
    /// Where the server is, if it keeps sending after its client has gone.
    streamer: Option<&'a Stack>,
}

fn a_denied_pod_does_not_inherit_a_deleted_pods_udp_flows(cluster: &Cluster) -> Result<()> {
    let backends = [&cluster.near, &cluster.far];
    let servers = Server::group(backends)?;
    let port = servers[0].port;
    let mut traces = Vec::new();
    for (backend, server) in backends.into_iter().zip(&servers) {
        let service = Service::of(cluster, &[server])?;
        service.gives(&cluster.far, &[server])?;
        for dialled in [server.addresses[0], service.addresses[0]] {
            traces.extend([None, Some(backend)].map(|streamer| Trace {
                client_port: Server::free_port(),
                dialled,
                server,
                streamer,
            }));
        }
    }
    let flows_from = |pod: &Stack| -> Result<Vec<Flow>> {
        let open = |trace: &Trace| Ok(pod.flow_from(trace.client_port, trace.dialled)?);
        traces.iter().map(open).collect()
    };
    let ask_all = |flows: &mut [Flow], limit| -> Result<()> {
        flows
            .iter_mut()
            .try_for_each(|flow| Ok(flow.ask(limit).map(drop)?))
    };

    with_one_address(cluster, |objects| {
        objects.apply(&by_trust(port, Server::free_port()))?;
        let [trusted] = cluster.pods([PodSpec::new("trusted", AWAY).app("trusted")])?;
        let address = trusted.addresses[0];
        let mut flows = flows_from(&trusted)?;
        ask_all(&mut flows, TIMEOUT)?;
        // A flow that still has traffic after 2 s is remembered for minutes.
        thread::sleep(Duration::from_millis(2500));
        ask_all(&mut flows, TIMEOUT)?;

        let stream = || {
            for trace in &traces {
                let Some(backend) = trace.streamer else {
                    continue;
                };
                let to = SocketAddr::new(address, trace.client_port);
                packet::send(
                    backend,
                    to,
                    &packet::udp(trace.server.addresses[0], to, b"more")?,
                )?;
            }
            Ok(())
        };
        let (heir, mut flows) = repeating(stream, || {
            cluster.kubectl(&format!("delete pod {}", trusted.name))?;
            let arrivals = [
                Arrivals::at(backends[0], port)?,
                Arrivals::at(backends[1], port)?,
            ];
            let heir = take_over(cluster, address, PodSpec::new("heir", AWAY))?;
            let mut flows = flows_from(&heir)?;
            for flow in &mut flows {
                let answer = flow.ask(SILENCE / 2);
                ensure!(answer.is_err(), "{:?} got {answer:?}", flow.socket);
            }
            arrivals.iter().try_for_each(Arrivals::none)?;
            Ok((heir, flows))
        })?;

        cluster.kubectl(&format!("label pod {} app=trusted", heir.name))?;
        eventually("the same sockets to work once trusted", || {
            ask_all(&mut flows, SILENCE)
        })?;
        cluster
            .kubectl(&format!("delete pod {}", heir.name))
            .map(drop)
    })
}
