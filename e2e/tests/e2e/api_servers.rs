//! With several servers in `kubeAPIServerOverride`, the agent and the controller move between them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams};
use kube::{Api, Client};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use seine_e2e::Setup::{Dual, Ipv6, Tuned};
use seine_e2e::{
    AWAY, Cluster, HOME, Server, Service, Suite, eventually, unique, within, without_loss,
};
use seine_kubernetes::ApiServers;
use seine_lab::{Host, SecondApiServer};
use serde_json::{Value, json};
use tokio::runtime::Builder;
use tokio::time::timeout;

use crate::config::{agent_file, start_agent_with};

const MOVED: &str = "moved to another API server";
const STRANDED: &str = "no API server is ready";
/// An agent's worst case is 5.5 s. TCP alone takes 15 s for a cut, and never notices a freeze.
const IN_GOOD_TIME: Duration = Duration::from_secs(12);

pub fn register(suite: &mut Suite) {
    suite.alone(
        &[Dual],
        an_agent_leaves_a_frozen_server_and_its_watches_follow,
    );
    suite
        .alone(&[Tuned, Ipv6], all_leave_a_server_that_refuses)
        .extended();
    suite
        .alone(&[Tuned], all_leave_a_server_that_is_cut)
        .extended();
    suite
        .alone(&[Tuned], all_leave_a_server_that_is_shutting_down)
        .extended();
    suite
        .alone(
            &[Tuned],
            all_leave_a_frozen_server_and_return_only_when_the_other_fails,
        )
        .extended();
    suite
        .alone(&[Tuned], none_moves_while_no_server_is_ready)
        .extended();
    suite
        .alone(
            &[Tuned],
            a_write_is_sent_again_only_if_it_cannot_have_landed,
        )
        .extended();
    suite
        .alone(
            &[Tuned],
            a_server_is_used_only_under_a_name_in_its_certificate,
        )
        .extended();
}

/// What the programs have logged since this was made.
struct Logs<'a> {
    cluster: &'a Cluster,
    before: [String; 4],
}

impl<'a> Logs<'a> {
    fn from_now(cluster: &'a Cluster) -> Self {
        let before = Self::read(cluster);
        Self { cluster, before }
    }

    fn read(cluster: &Cluster) -> [String; 4] {
        let controllers = cluster.controllers();
        [
            cluster.agent(HOME).log(),
            cluster.agent(AWAY).log(),
            controllers.log(HOME),
            controllers.log(AWAY),
        ]
    }

    /// For each agent and controller, the new lines that have `text`.
    fn lines(&self, text: &str) -> Vec<Vec<String>> {
        let logs = Self::read(self.cluster).into_iter().zip(&self.before);
        logs.map(|(log, before)| {
            let new = log
                .lines()
                .filter(|line| line.contains(text) && !before.contains(line));
            new.map(str::to_owned).collect()
        })
        .collect()
    }

    fn each_has(&self, count: usize, text: &str) -> Result<()> {
        let lines = self.lines(text);
        ensure!(lines.iter().all(|own| own.len() == count), "{lines:#?}");
        Ok(())
    }
}

/// A Service whose endpoint is changed to show that watches deliver.
struct Witness<'a> {
    cluster: &'a Cluster,
    service: Service<'a>,
    servers: [Server; 2],
}

impl<'a> Witness<'a> {
    fn new(cluster: &'a Cluster) -> Result<Self> {
        let servers = Server::group([&cluster.near, &cluster.far])?;
        let service = Service::of(cluster, &[&servers[0]])?;
        Ok(Self {
            cluster,
            service,
            servers,
        })
    }

    fn sees_a_change(&mut self) -> Result<()> {
        self.servers.reverse();
        let endpoints = [&self.servers[0]];
        self.service.set_servers(&endpoints)?;
        self.service.gives(&self.cluster.client, &endpoints)
    }
}

fn while_stopped<T>(process: Pid, work: impl FnOnce() -> Result<T>) -> Result<T> {
    kill(process, Signal::SIGSTOP)?;
    let result = work();
    kill(process, Signal::SIGCONT)?;
    result
}

fn an_agent_leaves_a_frozen_server_and_its_watches_follow(cluster: &Cluster) -> Result<()> {
    let (second, first) = (
        SecondApiServer::start(&cluster.lab)?,
        cluster.lab.api_server_url(),
    );
    let original = agent_file(cluster)?;
    let mut file: Value = serde_saphyr::from_str(&original)?;
    file["kubeAPIServerOverride"] = format!("{}, {first}", second.url()).into();
    // A server that has only just started may be slow enough to be left.
    let (logs, mut witness) = eventually("an agent that uses the second server", || {
        let logs = Logs::from_now(cluster);
        start_agent_with(cluster, &file.to_string())?;
        eventually("the new agent", || {
            ensure!(
                !logs.lines(&second.url())[0].is_empty(),
                "it has not started"
            );
            Ok(())
        })?;
        cluster.agent(HOME).settle()?;
        let witness = Witness::new(cluster)?;
        ensure!(logs.lines(MOVED)[0].is_empty(), "it has moved already");
        Ok((logs, witness))
    })?;

    let start = Instant::now();
    second.freeze()?;
    witness.sees_a_change()?;
    assert!(start.elapsed() < IN_GOOD_TIME, "{:?}", start.elapsed());
    eventually("one line about the move", || {
        let lines = &logs.lines(MOVED)[0];
        let target = format!("to={first}");
        ensure!(
            matches!(&lines[..], [line] if line.contains(&target)),
            "{lines:#?}"
        );
        Ok(())
    })?;

    drop(second);
    start_agent_with(cluster, &original)?;
    Ok(cluster.lab.wait_ready()?)
}

/// Starts the second server, and has every agent and controller use it.
fn use_second(cluster: &Cluster) -> Result<SecondApiServer> {
    let second = SecondApiServer::start(&cluster.lab)?;
    let (own, first) = (second.url(), cluster.lab.api_server_url());
    cluster.configure(&[&format!("kubeAPIServerOverride={{{own},{first}}}")])?;
    cluster.controllers().leader()?;
    Ok(second)
}

fn lease(cluster: &Cluster) -> Result<Value> {
    Ok(cluster.get("--namespace=kube-system lease/seine-controller")?["spec"].take())
}

/// Six renewals outlast the Lease, and several of an agent's checks.
fn outlast_the_lease(cluster: &Cluster) -> Result<()> {
    (0..6).try_for_each(|_| {
        let last = lease(cluster)?;
        eventually("a renewal", || {
            ensure!(lease(cluster)? != last, "there is none");
            Ok(())
        })
    })
}

/// Each program moves once and says so in one line, the leader keeps its Lease, and no packet is lost.
fn all_leave(cluster: &Cluster, fault: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut witness = Witness::new(cluster)?;
    let (logs, before) = (Logs::from_now(cluster), lease(cluster)?);
    without_loss(cluster, || {
        fault()?;
        within(IN_GOOD_TIME, "all to move", || logs.each_has(1, MOVED))?;
        witness.sees_a_change()?;
        outlast_the_lease(cluster)
    })?;
    assert_eq!(lease(cluster)?["acquireTime"], before["acquireTime"]);
    logs.each_has(0, "lost the Lease")?;
    logs.each_has(0, "cannot watch")?;
    logs.each_has(1, MOVED)
}

fn all_leave_a_server_that_refuses(cluster: &Cluster) -> Result<()> {
    let second = use_second(cluster)?;
    all_leave(cluster, || Ok(second.kill()?))?;
    // A new process finds the first of its list gone.
    let logs = Logs::from_now(cluster);
    cluster.agent(HOME).restart()?;
    assert_eq!(logs.lines(MOVED)[0].len(), 1);
    logs.each_has(0, "cannot watch")
}

fn all_leave_a_server_that_is_cut(cluster: &Cluster) -> Result<()> {
    let second = use_second(cluster)?;
    all_leave(cluster, || Ok(second.cut()?))
}

fn all_leave_a_server_that_is_shutting_down(cluster: &Cluster) -> Result<()> {
    let second = use_second(cluster)?;
    all_leave(cluster, || Ok(second.drain()?))
}

fn all_leave_a_frozen_server_and_return_only_when_the_other_fails(cluster: &Cluster) -> Result<()> {
    let second = use_second(cluster)?;
    all_leave(cluster, || Ok(second.freeze()?))?;

    let logs = Logs::from_now(cluster);
    second.thaw()?;
    outlast_the_lease(cluster)?;
    logs.each_has(0, MOVED)?;
    while_stopped(cluster.lab.api_server_pid()?, || {
        within(IN_GOOD_TIME, "all to return", || logs.each_has(1, MOVED))
    })?;
    Witness::new(cluster)?.sees_a_change()?;
    outlast_the_lease(cluster)?;
    logs.each_has(0, "lost the Lease")
}

fn none_moves_while_no_server_is_ready(cluster: &Cluster) -> Result<()> {
    let _second = use_second(cluster)?;
    let (mut witness, logs) = (Witness::new(cluster)?, Logs::from_now(cluster));
    while_stopped(cluster.lab.etcd_pid()?, || {
        eventually("all to notice", || logs.each_has(1, STRANDED))?;
        // Each compares the servers again and again in this time.
        let moved = within(IN_GOOD_TIME, "a move", || {
            ensure!(!logs.lines(MOVED).concat().is_empty(), "there is none");
            Ok(())
        });
        ensure!(moved.is_err(), "{:#?}", logs.lines(MOVED));
        logs.each_has(1, STRANDED)
    })?;
    witness.sees_a_change()?;
    outlast_the_lease(cluster)
}

/// Runs `work` on `outside`, with a client like the programs'. It checks its server only when a
/// request fails, or `interval` has passed.
fn with_client(
    cluster: &Cluster,
    urls: &[String],
    interval: Duration,
    work: impl AsyncFnOnce(Client) -> Result<()> + Send,
) -> Result<()> {
    let kubeconfig = cluster.lab.kubeconfig();
    on_outside(cluster, Duration::from_mins(1), async || {
        let servers = ApiServers::new(Some(&kubeconfig), urls, interval).await;
        let client = servers.and_then(|servers| servers.client());
        work(client.map_err(|error| anyhow!(error))?).await
    })
}

pub fn on_outside<T: Send>(
    cluster: &Cluster,
    limit: Duration,
    work: impl AsyncFnOnce() -> Result<T> + Send,
) -> Result<T> {
    cluster.lab.namespace(Host::Outside)?.run(|| {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { timeout(limit, work()).await.context("a request hangs")? })
    })?
}

/// ConfigMaps with generated names, so that a repeated request makes another.
struct Marks {
    api: Api<DynamicObject>,
    label: String,
}

impl Marks {
    fn new(client: Client) -> Self {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "ConfigMap"));
        let (api, label) = (
            Api::default_namespaced_with(client, &resource),
            unique("mark"),
        );
        Self { api, label }
    }

    async fn add(&self) -> Result<()> {
        let mark = json!({"metadata": {"generateName": "mark-", "labels": {&self.label: ""}}});
        self.api
            .create(&PostParams::default(), &serde_json::from_value(mark)?)
            .await?;
        Ok(())
    }

    async fn count(&self) -> Result<usize> {
        let own = ListParams::default().labels(&self.label);
        Ok(self.api.list(&own).await?.items.len())
    }
}

fn a_write_is_sent_again_only_if_it_cannot_have_landed(cluster: &Cluster) -> Result<()> {
    let second = SecondApiServer::start(&cluster.lab)?;
    let urls = [second.url(), cluster.lab.api_server_url()];
    with_client(cluster, &urls, Duration::from_secs(1), async |client| {
        let marks = Marks::new(client);
        // This leaves a connection open, in which the write arrives and its answer is lost.
        assert_eq!(marks.count().await?, 0);
        second.cut()?;
        let error = marks.add().await.err().context("the write was answered")?;
        assert!(error.to_string().contains(MOVED), "{error}");
        assert_eq!(marks.count().await?, 1);
        Ok(())
    })?;

    second.heal()?;
    with_client(cluster, &urls, Duration::from_hours(1), async |client| {
        let marks = Marks::new(client);
        second.kill()?;
        marks.add().await?;
        assert_eq!(marks.count().await?, 1);
        Ok(())
    })
}

fn a_server_is_used_only_under_a_name_in_its_certificate(cluster: &Cluster) -> Result<()> {
    let second = SecondApiServer::start(&cluster.lab)?;
    // The first server listens at the second's address too, which only the second's certificate has.
    let misnamed = second.url().replace(":6444", ":6443");
    let interval = Duration::from_secs(1);
    with_client(
        cluster,
        &[misnamed, second.url()],
        interval,
        async |client| {
            let marks = Marks::new(client);
            assert_eq!(marks.count().await?, 0);
            second.kill()?;
            assert!(marks.count().await.is_err());
            second.run()?;
            assert_eq!(marks.count().await?, 0);
            Ok(())
        },
    )
}
