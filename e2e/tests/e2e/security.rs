//! What each component is allowed, and what those who are not trusted can get from it.

use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};

use anyhow::{Context, Result, ensure};
use seine_damage::HOSTILE;
use seine_e2e::Setup::Dual;
use seine_e2e::{
    AWAY, Admission, Api, Caller, Cluster, Grid, HOME, Server, Stack, Suite, TIMEOUT, eventually,
};
use seine_lab::{Controller, Datapath};
use serde_json::json;

use crate::policy::authentication::{bound_to_agent, token};
use crate::policy::logging;
use crate::policy::yaml::antrea_policy;

pub fn register(suite: &mut Suite) {
    suite.shared(&[Dual], each_program_has_only_its_own_capabilities);
    suite.shared(
        &[Dual],
        an_agent_may_write_only_its_annotation_on_its_own_node,
    );
    suite.shared(&[Dual], a_stranger_learns_no_name_and_cannot_send_much);
    suite.alone(
        &[Dual],
        an_address_that_asks_too_often_is_refused_and_no_other,
    );
    suite.alone(&[Dual], an_address_that_holds_on_shuts_no_other_out);
    suite.on_grid(&[Dual], a_rules_name_and_label_stay_text_everywhere);
}

fn each_program_has_only_its_own_capabilities(cluster: &Cluster) -> Result<()> {
    let mask = |numbers: &[u8]| {
        format!(
            "{:016x}",
            numbers.iter().fold(0_u64, |all, it| all | 1 << it)
        )
    };
    let (dac_override, net_bind_service, net_admin, net_raw, sys_admin) = (1, 10, 12, 13, 21);
    let lab = &cluster.lab;
    let mut programs = vec![
        (
            lab.agent_pid(HOME)?,
            mask(&[
                dac_override,
                net_bind_service,
                net_admin,
                net_raw,
                sys_admin,
            ]),
        ),
        (lab.leader()?.pid, mask(&[])),
    ];
    if cluster.datapath() == Datapath::Ovs {
        let switch = mask(&[dac_override, net_admin, net_raw]);
        programs.push((lab.pid_of(HOME, "ovs-vswitchd")?, switch));
    }
    for (pid, mask) in programs {
        let threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
        for status in threads.filter_map(|it| fs::read_to_string(it.path().join("status")).ok()) {
            let expected = [
                format!("CapPrm:\t{mask}"),
                format!("CapBnd:\t{mask}"),
                "NoNewPrivs:\t1".to_owned(),
            ];
            ensure!(
                expected.iter().all(|it| status.contains(it)),
                "not {mask}: {status}"
            );
        }
    }
    for pid in [lab.agent_pid(HOME)?, lab.leader()?.pid] {
        let refusal = fs::write(format!("/proc/{pid}/root/usr/local/bin/new"), "");
        assert_eq!(
            refusal.map_err(|it| it.kind()),
            Err(std::io::ErrorKind::ReadOnlyFilesystem)
        );
    }
    Ok(())
}

fn an_agent_may_write_only_its_annotation_on_its_own_node(cluster: &Cluster) -> Result<()> {
    const KEY: &str = "nodeportlocal.antrea.io";
    let token = token(cluster, "seine-agent", &bound_to_agent(cluster, HOME)?)?;
    let agent = Api::with_token(cluster, &token)?;
    let annotation = |key: &str| json!({"metadata": {"annotations": {key: "[]"}}});
    let (own, other) = (&cluster.near.name, &cluster.far.name);
    agent.try_status_of_pod(own, &annotation(KEY))?;
    let (elsewhere, more) = (
        "only to its own Node's objects",
        "nothing but its own annotation",
    );
    for (pod, patch, cause) in [
        (other, annotation(KEY), elsewhere),
        (own, annotation("other"), more),
        (
            own,
            json!({"metadata": {"labels": {"app": "trusted"}}}),
            more,
        ),
        (own, json!({"status": {"message": "forged"}}), more),
    ] {
        let refusal = agent.try_status_of_pod(pod, &patch).err();
        let refusal = format!(
            "{:#}",
            refusal.with_context(|| format!("{patch} was allowed"))?
        );
        ensure!(refusal.contains(cause), "{refusal}");
    }
    let info =
        "{apiVersion: crd.antrea.io/v1beta1, kind: AntreaAgentInfo, metadata: {name: other}}";
    let refusal = format!("{:?}", agent.dry_run(info));
    ensure!(refusal.contains(elsewhere), "{refusal}");

    let unbound = cluster.kubectl("create token seine-agent --namespace=kube-system")?;
    let unbound = Api::with_token(cluster, unbound.trim())?;
    unbound.try_status_of_pod(other, &annotation(KEY))?;
    let refusal = format!(
        "{:?}",
        unbound.try_status_of_pod(other, &annotation("other"))
    );
    ensure!(refusal.contains(more), "{refusal}");
    Ok(())
}

/// For a lab with a transport interface, which gives the agent the right.
pub fn an_agent_may_write_only_its_own_nodes_transport_addresses(cluster: &Cluster) -> Result<()> {
    let token = token(cluster, "seine-agent", &bound_to_agent(cluster, HOME)?)?;
    let agent = Api::with_token(cluster, &token)?;
    let annotation = |key: &str| json!({"metadata": {"annotations": {key: "198.19.8.9"}}});
    let own = annotation("node.antrea.io/transport-addresses");
    agent.try_status_of_node(HOME, &own)?;
    let address =
        json!({"status": {"addresses": [{"type": "InternalIP", "address": "198.19.8.9"}]}});
    for (node, patch, cause) in [
        (AWAY, own, "its own Node's objects"),
        (HOME, annotation("other"), "its own annotation"),
        (HOME, address, "its own annotation"),
    ] {
        let refusal = format!("{:?}", agent.try_status_of_node(node, &patch));
        ensure!(refusal.contains(cause), "{patch}: {refusal}");
    }
    Ok(())
}

fn ask_agent(from: &Stack, node: IpAddr, request: &str) -> Result<String> {
    let mut stream = from.namespace.run(|| TcpStream::connect((node, 10350)))??;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(request.as_bytes())?;
    // What it has not read makes its end a reset, which comes after the answer.
    let mut answer = Vec::new();
    let _ = stream.read_to_end(&mut answer);
    Ok(String::from_utf8(answer)?)
}

fn an_address_that_asks_too_often_is_refused_and_no_other(cluster: &Cluster) -> Result<()> {
    let home = cluster.node(HOME)?.addresses[0];
    let gets = |from: &Stack, status: &str| {
        let answer = ask_agent(from, home, "GET /livez HTTP/1.0\r\n\r\n")?;
        ensure!(answer.contains(status), "{answer}");
        Ok(())
    };
    eventually("a refusal", || {
        let mut answers = (0..500).map(|_| gets(&cluster.outside, " 429 "));
        answers.find(Result::is_ok).context("all were answered")?
    })?;
    gets(&cluster.node(AWAY)?, " 200 ")?;
    eventually("an answer", || gets(&cluster.outside, " 200 "))?;

    let (caller, leader) = (Caller::new(cluster)?, cluster.controllers().leader()?);
    let refusal = caller.pester(&leader)?;
    assert_eq!(
        refusal.message(),
        "too many failed attempts from this address"
    );
    eventually("its token to be looked at again", || {
        let refusal = caller.follow(&leader, None, HOME)?.err();
        ensure!(refusal.is_some_and(|it| it.message().contains("no bearer token")));
        Ok(())
    })
}

fn an_address_that_holds_on_shuts_no_other_out(cluster: &Cluster) -> Result<()> {
    let home = cluster.node(HOME)?.addresses[0];
    let dial = || Result::from_iter((0..70).map(|_| TcpStream::connect((home, 10350))));
    let idle: Vec<_> = cluster.outside.namespace.run(dial)??;
    let answer = ask_agent(&cluster.node(AWAY)?, home, "GET /livez HTTP/1.0\r\n\r\n")?;
    ensure!(answer.contains(" 200 "), "{answer:?}");
    idle[0].set_read_timeout(Some(TIMEOUT))?;
    assert_eq!((&idle[0]).read(&mut [0])?, 0);

    // Eight of these leave less room than the review below needs.
    let (caller, leader) = (Caller::new(cluster)?, cluster.controllers().leader()?);
    let url = format!("{}/validate", through_api_server(&leader));
    let refusal = caller.withholding(&leader, (9, (8 << 20) - 1), || {
        let (kubectl, review) = (cluster.lab.kubectl(), " ".repeat(4 << 20));
        let post = |_| kubectl.run_with_input(["create", "--filename=-", "--raw", &url], &review);
        (0..3)
            .map(post)
            .try_for_each(|answer| Ok(answer.map(drop)?))
    })?;
    assert_eq!(refusal, 429);
    Ok(())
}

fn through_api_server(controller: &Controller) -> String {
    let pod = &controller.pod;
    format!("/api/v1/namespaces/kube-system/pods/https:{pod}:10349/proxy")
}

fn a_stranger_learns_no_name_and_cannot_send_much(cluster: &Cluster) -> Result<()> {
    let home = cluster.node(HOME)?.addresses[0];
    let of_agent = |request: String| ask_agent(&cluster.outside, home, &request);
    let proxy = through_api_server(&cluster.lab.leader()?);
    let mut pages = String::new();
    for path in ["/livez", "/readyz", "/metrics"] {
        pages += &of_agent(format!("GET {path} HTTP/1.0\r\n\r\n"))?;
        pages += &cluster.kubectl(&format!("get --raw {proxy}{path}"))?;
    }
    ensure!(pages.contains("seine_rows") && pages.contains("seine_controller_agents"));
    let pod = &cluster.client;
    for name in [
        pod.name.clone(),
        pod.addresses[0].to_string(),
        HOME.to_string(),
        home.to_string(),
    ] {
        ensure!(!pages.contains(&name), "{name} is in {pages}");
    }

    let answer = of_agent(format!(
        "GET /livez HTTP/1.0\r\nA: {}\r\n\r\n",
        "a".repeat(20_000)
    ))?;
    ensure!(answer.contains(" 431 "), "{answer}");
    let review = [
        "create",
        "--filename=-",
        "--raw",
        &format!("{proxy}/validate"),
    ];
    let refusal = cluster
        .lab
        .kubectl()
        .run_with_input(review, &" ".repeat((8 << 20) + 1));
    let refusal = refusal.err().context("it was read")?.to_string();
    ensure!(refusal.contains("413"), "{refusal}");
    Ok(())
}

fn a_rules_name_and_label_stay_text_everywhere(grid: &Grid) -> Result<()> {
    let (cluster, port) = (grid.cluster, Server::free_port());
    let policy = |label: &str| {
        let ports = json!([{"protocol": "UDP", "port": port}]);
        let rule = json!({"name": HOSTILE, "action": "Drop", "ports": ports, "enableLogging": true, "logLabel": label});
        let spec = json!({"priority": 1, "appliedTo": [{"podSelector": {}}], "ingress": [rule]});
        antrea_policy("x/odd", &format!("  {spec}"))
    };
    let refusal = Api::connect(cluster)?.dry_run(&grid.expand(&policy("a\"\nb")))?;
    ensure!(matches!(refusal, Admission::RefusedByCrd(_)), "{refusal:?}");
    grid.apply(&policy("plain"))?;
    let to = SocketAddr::new(grid.pod("x/a").addresses[0], port);
    cluster.client.flow(to)?.socket.send(b"?")?;
    logging::finds(cluster, HOME, "a%22b%27c%5C%0A;%20drop", "plain")?;

    let listing = grid.expand("get networkpolicy odd -n $x");
    let json = cluster.seine(&format!("{listing} -o json"))?.json(0)?;
    assert_eq!(json[0]["rules"][0]["name"], HOSTILE);
    let explain = format!("explain {} {to}/udp", cluster.client.name);
    for text in [
        cluster.seine(&listing)?.ends(0)?,
        cluster.seine(&explain)?.ends(1)?,
    ] {
        let is_on_one_line = text
            .lines()
            .any(|it| it.contains("a\"b'c") && it.contains("; drop"));
        ensure!(
            is_on_one_line && !text.contains(['\u{1b}', '\u{202e}']),
            "{text:?}"
        );
    }
    Ok(())
}
