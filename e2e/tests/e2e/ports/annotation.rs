//! The NodePortLocal annotation says what works, and nothing else, whatever changes.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use seine_e2e::Protocol::{self, Tcp, Udp};
use seine_e2e::Setup::{Dual, Ipv6};
use seine_e2e::{
    AWAY, Api, Cluster, Entrance, HOME, PodSpec, Server, Stack, Suite, eventually, unique,
};
use serde_json::{Value, json};

use super::published::{
    ANNOTATION, DEFAULT_RANGE, ENABLED, Entry, Published, both, publishing, service_ports,
};
use super::ways::{self, free_host_port, mapping, only_pod};

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Ipv6],
        it_is_antreas_json_and_each_entry_works_once_it_appears,
    );
    suite.shared(&[Dual], it_follows_the_pods_labels_and_the_services_edits);
    suite.shared(&[Dual], a_port_stays_while_any_service_asks_for_it);
    suite.shared(&[Dual], an_edit_by_hand_is_undone_and_opens_nothing);
    suite.shared(&[Dual], a_finished_or_deleted_pod_gives_up_its_ports);
    suite.shared(&[Dual], a_host_port_is_published_as_it_is);
    suite.shared(&[Dual], a_host_network_pods_port_is_published_as_it_is);
    suite.shared(&[Dual], a_published_port_gives_way_to_a_new_host_port);
}

fn as_antrea_writes(entries: &[Entry]) -> String {
    let object = |entry: &Entry| {
        format!(
            r#"{{"podPort":{},"nodeIP":"{}","nodePort":{},"protocol":"{}","ipFamily":"{}"}}"#,
            entry.pod_port,
            entry.at.ip(),
            entry.at.port(),
            if entry.protocol == Tcp { "tcp" } else { "udp" },
            if entry.at.is_ipv4() { "IPv4" } else { "IPv6" },
        )
    };
    format!("[{}]", Vec::from_iter(entries.iter().map(object)).join(","))
}

fn it_is_antreas_json_and_each_entry_works_once_it_appears(cluster: &Cluster) -> Result<()> {
    let (app, [numbered, web, dns]) = (unique("app"), [(); 3].map(|()| Server::free_port()));
    let named = json!({"ports": [
        {"name": "web", "protocol": "TCP", "containerPort": web},
        {"name": "dns", "protocol": "UDP", "containerPort": dns},
    ]});
    let [pod] = cluster.pods([PodSpec::new("named", AWAY).app(&app).container(named)])?;
    let start = |port| Server::on_port(&pod, port);
    let servers = [start(numbered)?, start(web)?, start(dns)?];
    let ports = json!([
        {"name": "a", "protocol": "TCP", "port": 80, "targetPort": numbered},
        {"name": "b", "protocol": "UDP", "port": 80, "targetPort": numbered},
        {"name": "c", "protocol": "TCP", "port": 81, "targetPort": "web"},
        {"name": "d", "protocol": "UDP", "port": 81, "targetPort": "dns"},
        {"name": "other-protocol", "protocol": "UDP", "port": 82, "targetPort": "web"},
        {"name": "unknown-name", "protocol": "TCP", "port": 83, "targetPort": "absent"},
        {"name": "sctp", "protocol": "SCTP", "port": 84, "targetPort": numbered},
    ]);
    let expected = [(Tcp, numbered), (Udp, numbered), (Tcp, web), (Udp, dns)];

    publishing(cluster, &app, ports)?;
    // Not `eventually`, which would give an entry a second try, and time before its first.
    let deadline = Instant::now() + Duration::from_secs(60);
    let published = loop {
        let published = Published::read(cluster, &pod)?;
        published.works(&cluster.outside, &servers.each_ref())?;
        match published.has_just(&pod, &expected) {
            Ok(()) => break published,
            Err(error) if Instant::now() > deadline => return Err(error),
            Err(_) => thread::sleep(Duration::from_millis(1)),
        }
    };

    assert_eq!(published.text, Some(as_antrea_writes(&published.entries)));
    let node = cluster.lab.addresses(AWAY)?;
    for Entry { at, .. } in published.entries {
        assert!(
            node.contains(&at.ip()) && DEFAULT_RANGE.contains(&at.port()),
            "{at}"
        );
    }
    Ok(())
}

/// Follows one Pod from step to step.
struct Follower<'a> {
    cluster: &'a Cluster,
    pod: &'a Stack,
    servers: &'a [&'a Server],
    last: Published,
}

impl<'a> Follower<'a> {
    fn new(cluster: &'a Cluster, pod: &'a Stack, servers: &'a [&'a Server]) -> Self {
        Self {
            cluster,
            pod,
            servers,
            last: Published::default(),
        }
    }

    /// Waits for these ports. They must work, those that stay must be where they were, and the
    /// others must close.
    fn sees(&mut self, ports: &[(Protocol, u16)]) -> Result<()> {
        let outside = &self.cluster.outside;
        let now = Published::becomes(self.cluster, self.pod, ports)?;
        now.works(outside, self.servers)?;
        for old in &self.last.entries {
            if ports.contains(&(old.protocol, old.pod_port)) {
                ensure!(now.entries.contains(old), "{old:?} moved: {:?}", now.text);
            } else if !now
                .entries
                .iter()
                .any(|new| (new.protocol, new.at) == (old.protocol, old.at))
            {
                old.closes(outside)?;
            }
        }
        self.last = now;
        Ok(())
    }
}

fn edit(cluster: &Cluster, pod: &Stack, metadata: Value) -> Result<()> {
    cluster.patch(&format!("pod/{}", pod.name), &json!({"metadata": metadata}))
}

fn it_follows_the_pods_labels_and_the_services_edits(cluster: &Cluster) -> Result<()> {
    let (pod, app) = only_pod(cluster, HOME)?;
    let (a, b) = (Server::start(&pod)?, Server::start(&pod)?);
    let servers = [&a, &b];
    let mut follower = Follower::new(cluster, &pod, &servers);
    let service = publishing(cluster, &app, service_ports(&[a.port]))?;
    let spec = |spec: Value| service.patch(json!({"spec": spec}));
    let enable =
        |value: Value| service.patch(json!({"metadata": {"annotations": {ENABLED: value}}}));
    let label = |app: &str| edit(cluster, &pod, json!({"labels": {"app": app}}));
    let on = both(&[a.port]);
    follower.sees(&on)?;

    type Step<'a> = &'a dyn Fn() -> Result<()>;
    let off_and_on: [(Step, Step); 6] = [
        (&|| label("other"), &|| label(&app)),
        (&|| spec(json!({"selector": {"tier": "absent"}})), &|| {
            edit(cluster, &pod, json!({"labels": {"tier": "absent"}}))
        }),
        (&|| spec(json!({"selector": null})), &|| {
            spec(json!({"selector": {"app": app}}))
        }),
        (&|| spec(json!({"type": "NodePort"})), &|| {
            spec(json!({"type": "LoadBalancer"}))
        }),
        (&|| enable("false".into()), &|| enable("true".into())),
        (&|| enable(Value::Null), &|| enable("true".into())),
    ];
    for (off, on_again) in off_and_on {
        off()?;
        follower.sees(&[])?;
        on_again()?;
        follower.sees(&on)?;
    }

    spec(json!({"type": "ClusterIP", "ports": service_ports(&[a.port, b.port])}))?;
    follower.sees(&both(&[a.port, b.port]))?;
    spec(json!({"ports": [{"protocol": "UDP", "port": 53, "targetPort": b.port}]}))?;
    follower.sees(&[(Udp, b.port)])?;

    let first = json!([service.addresses[0].ip()]);
    spec(json!({"ipFamilyPolicy": "SingleStack", "ipFamilies": ["IPv4"], "clusterIPs": first}))?;
    let (ipv4, ipv6): (Vec<Entry>, Vec<Entry>) = follower
        .last
        .entries
        .iter()
        .partition(|entry| entry.at.is_ipv4());
    eventually("only IPv4 to be published", || {
        let now = Published::read(cluster, &pod)?;
        ensure!(now.entries == ipv4, "it has {:?}", now.text);
        Ok(())
    })?;
    ipv6[0].closes(&cluster.outside)?;
    ipv4[0].works(&cluster.outside, &servers)?;
    service.delete()?;
    follower.sees(&[])
}

fn a_port_stays_while_any_service_asks_for_it(cluster: &Cluster) -> Result<()> {
    let (pod, app) = only_pod(cluster, AWAY)?;
    let servers = [
        Server::start(&pod)?,
        Server::start(&pod)?,
        Server::start(&pod)?,
    ];
    let (servers, [a, common, b]) = (servers.each_ref(), servers.each_ref().map(|it| it.port));
    let mut follower = Follower::new(cluster, &pod, &servers);

    let first = publishing(cluster, &app, service_ports(&[a, common]))?;
    follower.sees(&both(&[a, common]))?;
    let entrance = Published::entrances(cluster, &pod, common)?[0];
    let open = cluster.outside.connect(entrance.tcp)?;
    let second = publishing(cluster, &app, service_ports(&[common, b]))?;
    follower.sees(&both(&[a, common, b]))?;
    first.delete()?;
    follower.sees(&both(&[common, b]))?;
    open.echo(1)?;
    second.delete()?;
    follower.sees(&[])
}

fn an_edit_by_hand_is_undone_and_opens_nothing(cluster: &Cluster) -> Result<()> {
    let (pod, app) = only_pod(cluster, HOME)?;
    let (server, private) = (Server::start(&pod)?, Server::start(&pod)?);
    let annotate = |text: Value| edit(cluster, &pod, json!({"annotations": {ANNOTATION: text}}));
    // The allocator starts from the other end of the range.
    let forged = Entry {
        protocol: Tcp,
        pod_port: private.port,
        at: (cluster.lab.addresses(HOME)?[0], *DEFAULT_RANGE.end()).into(),
    };
    annotate(as_antrea_writes(&[forged]).into())?;
    Published::becomes(cluster, &pod, &[])?;

    publishing(cluster, &app, service_ports(&[server.port]))?;
    let published = Published::becomes(cluster, &pod, &both(&[server.port]))?;
    let moved = Entry {
        pod_port: server.port,
        ..forged
    };
    for text in [
        Value::Null,
        "not JSON".into(),
        "[]".into(),
        as_antrea_writes(&published.entries[1..]).into(),
        as_antrea_writes(&[moved]).into(),
        as_antrea_writes(&[&published.entries[..], &[forged]].concat()).into(),
    ] {
        annotate(text.clone())?;
        eventually(&format!("{text} to be undone"), || {
            let now = Published::read(cluster, &pod)?;
            ensure!(now == published, "it has {:?}", now.text);
            Ok(())
        })?;
        published.works(&cluster.outside, &[&server])?;
        forged.closes(&cluster.outside)?;
    }
    Ok(())
}

fn a_finished_or_deleted_pod_gives_up_its_ports(cluster: &Cluster) -> Result<()> {
    let (app, port, trigger) = (unique("app"), Server::free_port(), Server::free_port());
    publishing(cluster, &app, service_ports(&[port]))?;
    // It ends with this status once it has been dialled.
    let job = |status: u8| {
        let script = format!("nc -l -p {trigger} -e true; exit {status}");
        PodSpec::new("job", AWAY)
            .app(&app)
            .container(json!({"command": ["sh", "-c", script]}))
            .with(json!({"spec": {"restartPolicy": "Never"}}))
    };
    let [succeeding, failing, deleted] =
        cluster.pods([job(0), job(1), PodSpec::new("deleted", AWAY).app(&app)])?;

    for (pod, phase) in [
        (succeeding, Some("Succeeded")),
        (failing, Some("Failed")),
        (deleted, None),
    ] {
        let server = Server::on_port(&pod, port)?;
        let published = Published::becomes(cluster, &pod, &both(&[port]))?;
        published.works(&cluster.outside, &[&server])?;
        if let Some(phase) = phase {
            eventually(&format!("{} to have {phase}", pod.name), || {
                // It says nothing, so this is an error either way.
                let _ = cluster.far.connect((pod.addresses[0], trigger).into());
                let now = &cluster.get(&format!("pod/{}", pod.name))?["status"]["phase"];
                ensure!(now == phase, "it is {now}");
                Ok(())
            })?;
            Published::becomes(cluster, &pod, &[])?;
        } else {
            ways::delete(cluster, &pod)?;
        }
        published.closes(&cluster.outside)?;
    }
    Ok(())
}

fn a_host_port_is_published_as_it_is(cluster: &Cluster) -> Result<()> {
    let (app, host_port, port) = (unique("app"), free_host_port(), Server::free_port());
    let spec = PodSpec::new("mapped", HOME)
        .app(&app)
        .container(mapping(host_port, port));
    let [pod] = cluster.pods([spec])?;
    let server = Server::on_port(&pod, port)?;
    let before = cluster.get(&format!("pod/{}", pod.name))?;
    let service = publishing(cluster, &app, service_ports(&[port]))?;
    let published = Published::becomes(cluster, &pod, &both(&[port]))?;
    published.works(&cluster.outside, &[&server])?;
    for version in Api::connect(cluster)?.versions_since(&before)? {
        let entries = Published::on(&version)?.entries;
        assert!(
            entries.iter().all(|entry| entry.at.port() == host_port),
            "{entries:?}"
        );
    }

    service.delete()?;
    Published::becomes(cluster, &pod, &[])?;
    published.works(&cluster.outside, &[&server])
}

fn a_host_network_pods_port_is_published_as_it_is(cluster: &Cluster) -> Result<()> {
    let app = unique("app");
    let spec = PodSpec::new("host", HOME)
        .app(&app)
        .with(json!({"spec": {"hostNetwork": true}}));
    let [pod] = cluster.pods([spec])?;
    let server = Server::start(&pod)?;
    publishing(cluster, &app, service_ports(&[server.port]))?;
    let entrances = Published::entrances(cluster, &pod, server.port)?;
    assert_eq!(entrances, Entrance::each(&server.addresses));
    cluster.outside.enters(&entrances, &server)
}

fn a_published_port_gives_way_to_a_new_host_port(cluster: &Cluster) -> Result<()> {
    let ((pod, app), outside) = (only_pod(cluster, AWAY)?, &cluster.outside);
    let server = Server::start(&pod)?;
    publishing(cluster, &app, service_ports(&[server.port]))?;
    let taken = Published::entrances(cluster, &pod, server.port)?[0].tcp;

    let claim =
        json!({"hostIP": taken.ip(), "hostPort": taken.port(), "containerPort": server.port});
    let [claimant] =
        cluster.pods([PodSpec::new("claimant", AWAY).container(json!({"ports": [claim]}))])?;
    let its_server = Server::on_port(&claimant, server.port)?;
    outside.is_answered_by(&its_server, Tcp, taken)?;
    let moved = eventually("the published port to move", || {
        let entrances = Published::entrances(cluster, &pod, server.port)?;
        ensure!(entrances[0].tcp != taken, "it has not");
        Ok(entrances)
    })?;
    outside.enters(&moved, &server)?;
    outside.is_answered_by(&its_server, Tcp, taken).map(drop)
}
