//! The metrics, and the chart's alerts and dashboard that use them.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::{self, Dual};
use seine_e2e::{AWAY, Cluster, HOME, Suite, eventually, program};
use seine_lab::tool;
use serde_json::{Value, json};

use super::in_checkout;
use crate::egress::THIRD;
use crate::egress::objects::Pods;
use crate::egress::pool::{Pool, on};

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual],
        promtool_accepts_all_and_each_metric_in_use_exists_and_is_documented,
    );
    suite
        .alone(
            &[Setup::Egress],
            a_failover_is_counted_and_a_handover_is_not,
        )
        .extended();
}

/// Seine's and Antrea's names in a text.
fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words
        .filter(|it| it.starts_with("seine_") || it.starts_with("antrea_"))
        .collect()
}

fn check_rules(rules: &Value) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, rules.to_string())?;
    program::run(
        tool("promtool")?.args(["check", "rules"]).arg(file.path()),
        "",
    )
    .map(drop)
}

fn promtool_accepts_all_and_each_metric_in_use_exists_and_is_documented(
    cluster: &Cluster,
) -> Result<()> {
    let leader = cluster.controllers().leader()?.pod;
    let proxied =
        format!("get --raw=/api/v1/namespaces/kube-system/pods/https:{leader}:10349/proxy/metrics");
    let pages = [
        cluster.agent(HOME).get("/metrics")?,
        cluster.kubectl(&proxied)?,
    ];
    for page in &pages {
        program::run(tool("promtool")?.args(["check", "metrics"]), page)?;
        // Anyone may ask for them.
        for name in [
            &cluster.client.name,
            &cluster.client.addresses[0].to_string(),
            &HOME.to_string(),
            "kube-system",
        ] {
            ensure!(!page.contains(name), "{name} is in\n{page}");
        }
    }
    let pages = pages.concat();
    let reference = fs::read_to_string(in_checkout("docs/metrics.md"))?;
    for name in pages
        .lines()
        .filter_map(|it| it.strip_prefix("# TYPE ")?.split(' ').next())
    {
        ensure!(
            names(&reference).contains(name),
            "docs/metrics.md lacks {name}"
        );
    }

    let mut helm = tool("helm")?;
    helm.args(["template", "seine", "--show-only=templates/monitoring.yaml"])
        .arg(in_checkout("chart"));
    helm.args(
        ["podMonitor", "alerts", "dashboard"]
            .map(|it| format!("--set=monitoring.{it}.enable=true")),
    );
    let objects: Vec<Value> = serde_saphyr::from_str_multiple(&program::run(&mut helm, "")?)?;
    let of_kind = |kind: &'static str| objects.iter().filter(move |it| it["kind"] == kind);
    let alerts = &of_kind("PrometheusRule").next().context("no rules")?["spec"];
    check_rules(alerts)?;
    let dashboard = of_kind("ConfigMap")
        .next()
        .and_then(|it| it["data"]["seine.json"].as_str());
    let dashboard: Value = serde_json::from_str(dashboard.context("no dashboard")?)?;
    let panels = dashboard["panels"].as_array().into_iter().flatten();
    let queries = panels.filter_map(|panel| panel["targets"][0]["expr"].as_str());
    let records = Vec::from_iter(queries.enumerate().map(|(number, query)| {
        json!({"record": format!("panel{number}"), "expr": query.replace("$__rate_interval", "1m")})
    }));
    ensure!(records.len() > 10);
    check_rules(&json!({"groups": [{"name": "panels", "rules": records}]}))?;
    let samples = Vec::from_iter(pages.lines().filter(|it| !it.starts_with('#'))).join("\n");
    let used = format!("{alerts} {dashboard}");
    let missing = Vec::from_iter(names(&used).difference(&names(&samples)).copied());
    ensure!(missing.is_empty(), "no program has {missing:?}");

    for monitor in of_kind("PodMonitor") {
        let component = monitor["spec"]["selector"]["matchLabels"]["component"]
            .as_str()
            .context("no selector")?;
        let pods = cluster.get(&format!(
            "--namespace=kube-system pods --selector=component={component}"
        ))?;
        let port = &pods["items"][0]["spec"]["containers"][0]["ports"][0]["name"];
        assert_eq!(*port, monitor["spec"]["podMetricsEndpoints"][0]["port"]);
    }
    assert_eq!(of_kind("PodMonitor").count(), 2);
    Ok(())
}

fn a_failover_is_counted_and_a_handover_is_not(cluster: &Cluster) -> Result<()> {
    let count = |node| cluster.agent(node).metric("seine_egress_failovers_total");
    let before = count(AWAY)? + count(THIRD)?;
    Pool::during(cluster, on(&[AWAY, THIRD]), |pool| {
        let (egress, owner) = pool.egress_on_one_node(Pods::All, None)?;
        let successor = if owner == AWAY { THIRD } else { AWAY };
        let moved = before + egress.addresses.len() as u64;
        cluster.lab.cut(owner)?;
        let own = count(owner)?;
        eventually("the failovers to be counted", || {
            let now = own + count(successor)?;
            ensure!(now == moved, "there are {now}, not {moved}");
            Ok(())
        })?;
        cluster.lab.heal(owner)?;
        egress.settles_all_on(owner)?;
        assert_eq!(count(AWAY)? + count(THIRD)?, moved);
        Ok(cluster.lab.wait_ready()?)
    })
}
