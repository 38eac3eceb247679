//! Running agents lose a controller, and find the next one unaided. The lab has no kube-proxy.

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome;
use seine_e2e::{AWAY, Cluster, Grid, HOME, Suite, eventually, repeating};
use seine_lab::Node;

use super::{a_new_policy_works, agents_are_connected, enforce, on_port_80, temporary_policy};

pub fn register(suite: &mut Suite) {
    suite.alone(&[Dual], agents_follow_a_controller_that_moves);
    suite.alone(&[Dual], a_killed_or_frozen_leader_is_replaced);
    suite
        .alone(&[Dual], a_paused_api_server_changes_no_verdict)
        .extended();
}

/// Runs `disturb` while the standing policies must hold, and both agents stay ready.
fn undisturbed(cluster: &Cluster, disturb: impl FnOnce(&Grid) -> Result<()>) -> Result<()> {
    let agents = [HOME, AWAY].map(|node| cluster.agent(node));
    let mut turns = agents.iter().cycle();
    let ready = || {
        turns
            .next()
            .map_or(Ok(()), |agent| agent.get("/readyz").map(drop))
    };
    Grid::lend(cluster, |grid| {
        enforce(grid)?.guard(|| repeating(ready, || disturb(grid)))
    })
}

/// The part of an agent's log that is yet to be written.
struct News<'a> {
    cluster: &'a Cluster,
    node: Node,
    /// Lines start with their time.
    after: String,
}

impl<'a> News<'a> {
    fn of(cluster: &'a Cluster, node: Node) -> Self {
        let after = cluster
            .agent(node)
            .log()
            .lines()
            .last()
            .unwrap_or_default()
            .into();
        Self {
            cluster,
            node,
            after,
        }
    }

    /// The lines that have `words`, from those words on.
    fn about(&self, words: &str) -> Vec<String> {
        let log = self.cluster.agent(self.node).log();
        let lines = log.lines().filter(|line| **line > *self.after);
        lines
            .filter_map(|line| Some(line[line.find(words)?..].into()))
            .collect()
    }

    /// Waits until [`about`](Self::about) gives just these.
    fn holds(&self, words: &str, expected: &[String]) -> Result<()> {
        eventually(
            &format!("the log of {} to have {expected:#?}", self.node),
            || {
                let lines = self.about(words);
                ensure!(lines == expected, "it has {lines:#?}");
                Ok(())
            },
        )
    }
}

fn agents_follow_a_controller_that_moves(cluster: &Cluster) -> Result<()> {
    let controllers = cluster.controllers();
    let address = |node| anyhow::Ok(format!("{}:10349", cluster.lab.addresses(node)?[0]));
    let news = || [HOME, AWAY].map(|node| News::of(cluster, node));
    undisturbed(cluster, |grid| {
        let logs = news();
        controllers.stop()?;
        agents_are_connected(cluster, false)?;
        for log in logs {
            log.holds(
                "the controller has no",
                &["the controller has no address".into()],
            )?;
        }

        let logs = news();
        controllers.scale(1)?;
        let old = controllers.leader()?;
        agents_are_connected(cluster, true)?;
        controllers.start()?;
        let new = controllers.standby()?;
        // The Deployment gives up its cheapest Pod.
        let cheap = "controller.kubernetes.io/pod-deletion-cost=-1";
        cluster.kubectl(&format!(
            "annotate --namespace=kube-system pod {} {cheap}",
            old.pod
        ))?;
        controllers.scale(1)?;
        assert_eq!(controllers.successor(&old)?, new);
        cluster.lab.wait_ready()?;
        a_new_policy_works(grid)?;

        let (old, new) = (address(old.node)?, address(new.node)?);
        let both = format!("{}, {}", address(HOME)?, address(AWAY)?);
        for log in logs {
            let lists = [&old, &both, &new].map(|list| format!("addresses=[{list}]"));
            log.holds("addresses=", &lists)?;
            let connected = "connected to the controller";
            log.holds(
                connected,
                &[&old, &new].map(|to| format!("{connected} address={to}")),
            )?;
        }
        controllers.start()
    })
}

fn a_killed_or_frozen_leader_is_replaced(cluster: &Cluster) -> Result<()> {
    let controllers = cluster.controllers();
    undisturbed(cluster, |grid| {
        let killed = controllers.leader()?;
        controllers.kill(&killed)?;
        controllers.successor(&killed)?;
        a_new_policy_works(grid)?;
        cluster.lab.wait_ready()?;

        // A label needs no admission, which a frozen controller holds up.
        let (policy, paths) = temporary_policy(grid, "marked", "{matchLabels: {marked: 'yes'}}")?;
        paths.is(|_| Outcome::Connected)?;

        let frozen = controllers.leader()?;
        controllers.freeze(&frozen)?;
        grid.kubectl("label --namespace=$y pods --all marked=yes")?;
        let leader = controllers.successor(&frozen)?;
        let realized = "--for=jsonpath={.status.currentNodesRealized}=2";
        cluster.kubectl(&format!("wait --timeout=60s {realized} {policy}"))?;
        paths.is(|_| Outcome::Dropped)?;

        // It wakes as the leader of a cluster where the policy selects nothing.
        let (stored, logs) = (
            cluster.get(&policy.to_string())?,
            [HOME, AWAY].map(|node| News::of(cluster, node)),
        );
        let stood_by = || controllers.log(frozen.node).matches("standing by").count();
        let before = stood_by();
        controllers.thaw(&frozen)?;
        eventually("the thawed controller to stand by", || {
            ensure!(stood_by() > before, "it has not said so");
            Ok(())
        })?;
        a_new_policy_works(grid)?;
        paths.is(|_| Outcome::Dropped)?;
        assert_eq!(controllers.leader()?, leader);
        assert_eq!(cluster.get(&policy.to_string())?, stored);
        for log in logs {
            log.holds("lost the controller", &[])?;
        }
        grid.kubectl("label --namespace=$y pods --all marked-")?;
        Ok(cluster.lab.wait_ready()?)
    })
}

fn a_paused_api_server_changes_no_verdict(cluster: &Cluster) -> Result<()> {
    let (api_server, home) = (cluster.lab.api_server_pid()?, cluster.agent(HOME));
    Grid::lend(cluster, |grid| {
        enforce(grid)?.guard(|| {
            let log = News::of(cluster, AWAY);
            kill(api_server, Signal::SIGSTOP)?;
            let paused = (|| {
                // The leader cannot renew its Lease, and stops serving.
                agents_are_connected(cluster, false)?;
                home.kill()?;
                eventually("the new agent to use its saved view", || home.rules())?;
                grid.matrix().is(on_port_80)?;
                cluster.agent(AWAY).get("/readyz")?;
                // That took over 5 s, in which the other agent has tried each address many times.
                let refusals = log.about("does not serve agents");
                ensure!(refusals.len() == 2, "{refusals:#?}");
                Ok(())
            })();
            kill(api_server, Signal::SIGCONT)?;
            paused?;

            home.settle()?;
            a_new_policy_works(grid)?;
            Ok(cluster.lab.wait_ready()?)
        })
    })
}
