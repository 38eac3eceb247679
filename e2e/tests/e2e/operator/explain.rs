//! `seine explain`, against what real packets do.

use std::io::ErrorKind;
use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use seine_e2e::Setup::{self, Dual, Iptables, NoEncap};
use seine_e2e::matrix::{Matrix, Outcome, Path, Port, SERVICE_OFFSET};
use seine_e2e::{
    AWAY, Cluster, Exposed, Grid, HOME, PodSpec, Protocol, SILENCE, Server, Service, Stack, Suite,
    TIMEOUT, eventually,
};
use seine_lab::KubeProxy;
use serde_json::{Value, json};

use super::has_line;
use crate::egress::THIRD;
use crate::egress::objects::Pods;
use crate::egress::pool::{Pool, on};
use crate::egress::sources::comes_to_leave_from;
use crate::policy::yaml::{antrea_policy, cluster_group, cluster_policy, kubernetes_policy};
use crate::ports::published::{Published, both, publishing, service_ports};

pub fn register(suite: &mut Suite) {
    suite.on_grid(&[Dual], it_agrees_with_packets_and_names_the_rules);
    suite.on_grid(
        &[Dual],
        a_file_is_answered_for_as_if_it_were_applied_and_is_not,
    );
    suite
        .alone(&[Dual], it_agrees_with_packets_over_the_whole_matrix)
        .extended();
    suite
        .alone(
            &[Dual, Iptables, NoEncap],
            it_gives_the_source_that_each_server_sees,
        )
        .extended();
    suite
        .alone(
            &[Iptables],
            an_egress_takes_an_external_ip_before_kube_proxy,
        )
        .extended();
    suite.alone(
        &[Setup::Egress],
        it_and_get_egress_follow_an_egress_to_its_holder,
    );
}

/// One of each kind of policy, action and peer, which leave no two rows of the matrix alike.
fn policies() -> String {
    [
        cluster_group("edges", "  {namespaceSelector: {matchLabels: {grid: $grid}}, podSelector: {matchLabels: {role: edge}}}"),
        cluster_policy(
            "guard",
            "
            tier: securityops
            priority: 5
            appliedTo: [{namespaceSelector: {matchLabels: {grid: $grid}}}]
            ingress:
            - {name: edges, action: Reject, from: [{group: $grid-edges}], ports: [{protocol: UDP, port: dns}]}
            - {name: own, action: Pass, from: [{namespaces: {match: Self}}]}
            - {name: team, action: Allow, from: [{namespaces: {sameLabels: [team]}}], ports: [{port: web}]}",
        ),
        antrea_policy(
            "z/out",
            "
            priority: 1
            appliedTo: [{podSelector: {matchLabels: {pod: b}}}]
            egress:
            - {name: by-name, action: Reject, toServices: [{namespace: $x, name: a}]}
            - {name: no-ping, action: Drop, protocols: [{icmp: {icmpType: 8}}]}",
        ),
        kubernetes_policy(
            "y/from-z",
            "  {podSelector: {}, ingress: [{from: [{namespaceSelector: {matchLabels: {ns: z}}}], ports: [{port: 80}]}]}",
        ),
        cluster_policy(
            "last",
            "
            tier: baseline
            priority: 1
            appliedTo: [{namespaceSelector: {matchLabels: {grid: $grid, ns: x}}, podSelector: {matchLabels: {pod: b}}}]
            ingress: [{name: rest, action: Drop}]",
        ),
    ]
    .concat()
}

fn outcome(explanation: &Value) -> Result<Outcome> {
    Ok(match explanation["verdict"].as_str() {
        Some("Allowed") => Outcome::Connected,
        Some("Dropped") => Outcome::Dropped,
        Some("Rejected") => Outcome::Rejected,
        _ => bail!("no one verdict: {explanation:#}"),
    })
}

/// `file` is given with `-f`, unless it is empty.
fn explained(grid: &Grid, path: &Path, file: &str) -> Result<Outcome> {
    let (prefix, offset) = if path.by_service {
        ("svc/", SERVICE_OFFSET)
    } else {
        ("", 0)
    };
    let port = match path.port {
        Port::Tcp(number) => format!(":{}", number + offset),
        Port::Udp(number) => format!(":{}/udp", number + offset),
        Port::Sctp(number) => format!(":{} --protocol sctp", number + offset),
        Port::Ping => " --protocol icmp".to_owned(),
    };
    let flags = [(path.ipv6, " -6"), (!file.is_empty(), " -f -")]
        .map(|(wanted, flag)| if wanted { flag } else { "" });
    let line = format!(
        "explain ${} {prefix}${}{port} -o json{}",
        path.from.name,
        path.to.name,
        flags.concat()
    );
    let ran = grid
        .cluster
        .seine_reading(&grid.expand(&line), &grid.expand(file))?;
    let found = outcome(&serde_json::from_str(&ran.out).with_context(|| format!("{ran:?}"))?)?;
    ran.ends(i32::from(found != Outcome::Connected))?;
    Ok(found)
}

/// Asks for every cell first, and gives the answers as a matrix takes them.
fn forecast(grid: &Grid, matrix: &Matrix, file: &str) -> Result<impl Fn(&Path) -> Outcome + use<>> {
    let key = |path: &Path| {
        (
            path.from.name.clone(),
            path.to.name.clone(),
            path.port,
            path.ipv6,
            path.by_service,
        )
    };
    let mut cells = std::collections::BTreeMap::new();
    for path in matrix.paths() {
        cells.insert(key(&path), explained(grid, &path, file)?);
    }
    let distinct = [Outcome::Connected, Outcome::Dropped, Outcome::Rejected];
    let distinct = distinct
        .iter()
        .filter(|it| cells.values().any(|cell| cell == *it));
    ensure!(distinct.count() > 1, "the policies decide nothing");
    Ok(move |path: &Path| cells[&key(path)])
}

fn part(grid: &Grid, source: &str, targets: [&str; 2]) -> Matrix {
    Matrix {
        sources: vec![grid.party(source).clone()],
        targets: targets.map(|it| grid.party(it).clone()).into(),
        ..grid.matrix_on(&[Port::Tcp(80)])
    }
}

fn it_agrees_with_packets_over_the_whole_matrix(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        grid.apply(&policies())?;
        let matrix = grid.matrix_on(&[Port::Tcp(80), Port::Udp(81), Port::Ping]);
        matrix.becomes(forecast(grid, &matrix, "")?)
    })
}

fn it_agrees_with_packets_and_names_the_rules(grid: &Grid) -> Result<()> {
    grid.apply(&policies())?;
    let matrix = part(grid, "z/b", ["x/a", "x/b"]);
    matrix.becomes(forecast(grid, &matrix, "")?)?;

    let text = grid
        .cluster
        .seine(&grid.expand("explain $y/a $y/b:web"))?
        .ends(1)?;
    for words in [
        "Ingress Drop by K8sNetworkPolicy:$y/from-z <isolation>",
        "after Pass by AntreaClusterNetworkPolicy:$grid-guard own (Tier securityops, priority 5)",
        "shadows Allow by AntreaClusterNetworkPolicy:$grid-guard team",
        &format!("Path $y/a -> {AWAY} -> vxlan tunnel -> {HOME}"),
    ] {
        has_line(&text, &grid.expand(words))?;
    }
    let wrong_port = grid
        .cluster
        .seine(&grid.expand("explain $y/a svc/$y/b:80"))?;
    wrong_port.complains(3, "it has 1080 (tcp-80)")
}

fn a_file_is_answered_for_as_if_it_were_applied_and_is_not(grid: &Grid) -> Result<()> {
    let spec = |action: &str| {
        format!(
            "  {{priority: 1, appliedTo: [{{podSelector: {{matchLabels: {{pod: a}}}}}}], ingress: [{{action: {action}}}]}}"
        )
    };
    grid.apply(&antrea_policy("x/edited", &spec("Allow")))?;
    let (matrix, edit) = (
        part(grid, "z/a", ["x/a", "y/a"]),
        antrea_policy("x/edited", &spec("Reject")),
    );
    let expected = forecast(grid, &matrix, &edit)?;
    matrix.is(|_| Outcome::Connected)?;
    grid.apply(&edit)?;
    matrix.is(expected)?;

    let misspelt = grid.expand(&edit.replace("ingress", "ingres"));
    let ran = grid
        .cluster
        .seine_reading(&grid.expand("explain $z/a $x/a:80 -f -"), &misspelt)?;
    ran.complains(3, "spec.ingres is not a field")
}

/// That `explain` has a route with the outcome, the endpoint and the source of a real connection.
fn agrees(cluster: &Cluster, client: &Stack, to: SocketAddr, servers: &[&Server]) -> Result<()> {
    let line = format!(
        "explain {} {to} --node {HOME} -o json",
        client.address_for(to)
    );
    eventually(&line, || {
        let ran = cluster.seine(&line)?;
        let explanation: Value =
            serde_json::from_str(&ran.out).with_context(|| format!("{ran:?}"))?;
        let expected = outcome(&explanation)?;
        let patience = if expected == Outcome::Dropped {
            SILENCE
        } else {
            TIMEOUT
        };
        let found = client.greet_within(patience, Protocol::Tcp, to);
        let is_right = match &found {
            Ok(greeting) => explanation["routes"]
                .as_array()
                .into_iter()
                .flatten()
                .any(|route| {
                    let server = servers.iter().find(|it| it.name == greeting.server);
                    let mut addresses = server.into_iter().flat_map(|it| &it.addresses);
                    route["seenFrom"] == json!(greeting.source)
                        && addresses.any(|it| {
                            route["destination"]["address"] == json!(it.ip())
                                && route["port"] == it.port()
                        })
                }),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                expected == Outcome::Rejected
            }
            Err(_) => expected == Outcome::Dropped,
        };
        ensure!(is_right, "{found:?} is not {explanation:#}");
        Ok(())
    })
}

fn it_gives_the_source_that_each_server_sees(cluster: &Cluster) -> Result<()> {
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let port = Server::free_port();
    let ports = json!({"ports": [{"containerPort": port, "hostPort": port + 10_000}]});
    let [mapped] = cluster.pods([PodSpec::new("mapped", HOME)
        .app("explained")
        .container(ports)])?;
    let stacks = [&cluster.near, &cluster.far, &home, &away, &cluster.outside];
    let [near, far, on_home, on_away, beyond] = &Server::group(stacks)?;
    let behind = &Server::on_port(&mapped, port)?;
    let servers = [near, far, on_home, on_away, beyond, behind];
    let _published = publishing(cluster, "explained", service_ports(&[port]))?;
    let published = Published::becomes(cluster, &mapped, &both(&[port]))?;

    // What clients outside can dial too.
    let mut open = [&on_home.addresses[..], &on_away.addresses].concat();
    open.extend(seine_e2e::with_port(&home.addresses, port + 10_000));
    open.extend(
        published
            .entries
            .iter()
            .filter(|it| it.protocol == Protocol::Tcp)
            .map(|it| it.at),
    );
    let mut inner = [&near.addresses[..], &far.addresses, &beyond.addresses].concat();
    let is_alone = cluster.lab.options().kube_proxy == KubeProxy::Off;
    for (policy, endpoint) in [
        ("Cluster", far),
        ("Local", far),
        ("Cluster", near),
        ("Cluster", on_away),
    ] {
        let exposed = Exposed::load_balancer(cluster, json!({"externalTrafficPolicy": policy}))?;
        exposed.set_servers(&[endpoint])?;
        inner.extend(&exposed.addresses);
        open.extend([exposed.at(&home), exposed.at(&away)].concat());
        open.extend(exposed.balancer.iter().filter(|_| is_alone));
    }
    inner.extend(Service::of(cluster, &[beyond])?.addresses);
    inner.extend(Service::create(cluster, json!({}))?.addresses);

    let unserved = Service::of(cluster, &[far])?;
    for to in [unserved.addresses[0].ip(), [10, 96, 0, 0].into()] {
        let line = format!("explain {} {}", cluster.client.name, SocketAddr::new(to, 1));
        has_line(&cluster.seine(&line)?.ends(1)?, "Service")?;
    }
    for to in &open {
        agrees(cluster, &cluster.outside, *to, &servers)?;
    }
    // `near` is an endpoint too, and `mapped` has the Node's ports.
    for client in [&cluster.client, &cluster.near, &mapped, &home] {
        (open.iter().chain(&inner)).try_for_each(|to| agrees(cluster, client, *to, &servers))?;
    }
    Ok(())
}

fn it_and_get_egress_follow_an_egress_to_its_holder(cluster: &Cluster) -> Result<()> {
    let (client, server) = (&cluster.client, Server::start(&cluster.outside)?);
    Pool::during(cluster, on(&[AWAY, THIRD]), |pool| {
        let egress = pool.egress(Pods::All)?;
        let (name, address, owner) = (&egress.names[0], egress.addresses[0], egress.owners()?[0]);
        let to = server.addresses[0];
        agrees(cluster, client, to, &[&server])?;
        let text = cluster
            .seine(&format!("explain {} {to}", client.name))?
            .ends(0)?;
        has_line(&text, &format!("Egress {name} on {owner} -> outside"))?;
        has_line(&text, &format!("Seen from {address}"))?;

        let listed = &cluster.seine_list(&format!("get egress {name}"))?[0];
        assert_eq!(
            [&listed["address"], &listed["heldBy"]],
            [&json!(address), &json!([owner.to_string()])]
        );
        ensure!(
            listed["pods"].to_string().contains(&client.name),
            "{listed}"
        );
        Ok(())
    })
}

fn an_egress_takes_an_external_ip_before_kube_proxy(cluster: &Cluster) -> Result<()> {
    let [beyond, far] = Server::group([&cluster.outside, &cluster.far])?;
    let (client, to) = (&cluster.client, beyond.addresses[0]);
    let spec = json!({"externalIPs": [to.ip()], "ports": Service::ports(to.port(), far.port)});
    let service = Service::create(cluster, json!({"spec": spec}))?;
    service.set_servers(&[&far])?;
    agrees(cluster, client, to, &[&beyond, &far])?;
    Pool::during(cluster, on(&[AWAY]), |pool| {
        let egress = pool.egress(Pods::All)?;
        let elsewhere = Server::start(&cluster.outside)?;
        comes_to_leave_from(client, &elsewhere.addresses, &egress.addresses)?;
        agrees(cluster, client, to, &[&beyond, &far])
    })?;
    service.delete_with_slices()
}
