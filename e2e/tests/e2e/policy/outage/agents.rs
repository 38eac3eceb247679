//! An agent that starts again, with a controller or without.

use std::fs;
use std::io::ErrorKind;

use anyhow::Result;
use seine_e2e::Setup::{Dual, Tuned};
use seine_e2e::matrix::Outcome;
use seine_e2e::{AWAY, Cluster, Grid, HOME, PodSpec, Protocol, Server, Suite, eventually};

use super::{
    a_new_policy_works, enforce, is_saved, on_port_80, saved_view, temporary_policy, waiting_pod,
};
use crate::policy::capacity::SMALL_AND_FAILING_OPEN;
use crate::policy::yaml::default_policy;
use crate::restart::{kill_both, settle_both};

pub fn register(suite: &mut Suite) {
    suite.alone(&[Dual], killing_and_rolling_the_agents_changes_no_verdict);
    suite.alone(
        &[Dual],
        without_a_controller_an_agent_uses_its_saved_view_unless_that_is_cut_short,
    );
    suite.with_values(
        &[Tuned],
        SMALL_AND_FAILING_OPEN,
        fail_open_starts_new_pods_and_opens_no_running_one,
    );
}

fn killing_and_rolling_the_agents_changes_no_verdict(cluster: &Cluster) -> Result<()> {
    let lab = &cluster.lab;
    let pids = || anyhow::Ok([lab.agent_pid(HOME)?, lab.agent_pid(AWAY)?]);
    Grid::lend(cluster, |grid| {
        enforce(grid)?.guard(|| {
            // The second kill meets agents that are still starting.
            kill_both(cluster)?;
            kill_both(cluster)?;
            settle_both(cluster)?;
            let old = pids()?;
            cluster.kubectl("rollout restart --namespace=kube-system daemonset/seine-agent")?;
            lab.wait_ready()?;
            assert!(pids()?.iter().all(|pid| !old.contains(pid)));
            a_new_policy_works(grid)?;
            grid.matrix().is(on_port_80)
        })
    })
}

/// [`HOME`] has a whole file, and [`AWAY`] half of one.
fn without_a_controller_an_agent_uses_its_saved_view_unless_that_is_cut_short(
    cluster: &Cluster,
) -> Result<()> {
    let (home, away) = (cluster.agent(HOME), cluster.agent(AWAY));
    Grid::lend(cluster, |grid| {
        let sentry = enforce(grid)?;
        let (doomed, paths) = temporary_policy(grid, "doomed", "{}")?;
        let late = PodSpec::new("late", AWAY);

        sentry.guard(|| {
            cluster.controllers().stop()?;
            grid.objects.delete(&doomed)?;
            for node in [HOME, AWAY] {
                is_saved(cluster, node, "doomed", true)?;
            }
            let file = saved_view(cluster, AWAY)?;
            let whole = fs::read(&file)?;
            fs::write(&file, &whole[..whole.len() / 2])?;
            kill_both(cluster)?;

            waiting_pod(cluster, &late, &["no controller answers", "cut short"])?;
            let unready = format!("{:#}", away.get("/readyz").expect_err("it is ready"));
            assert!(
                unready.contains("policy.view is damaged or cut short"),
                "{unready}"
            );
            home.settle()?;
            assert!(home.rules()?.contains("doomed"));
            grid.matrix().is(on_port_80)?;
            paths.is(|_| Outcome::Dropped)?;

            cluster.controllers().start()?;
            paths.becomes(|_| Outcome::Connected)?;
            for node in [HOME, AWAY] {
                is_saved(cluster, node, "doomed", false)?;
                is_saved(cluster, node, "standing", true)?;
            }
            grid.matrix().is(on_port_80)
        })?;
        cluster
            .pod(late.name())?
            .reaches(&Server::start(&cluster.near)?)
    })
}

fn fail_open_starts_new_pods_and_opens_no_running_one(cluster: &Cluster) -> Result<()> {
    let (agent, server) = (cluster.agent(HOME), Server::start(&cluster.far)?);
    let start = || {
        let [pod] = cluster.pods([PodSpec::new("latecomer", HOME).app("latecomer")])?;
        pod.reaches(&server).map(|()| pod)
    };
    Grid::lend(cluster, |grid| {
        let sentry = enforce(grid)?;
        grid.apply(&default_policy(
            "latecomers",
            "
            priority: 1
            appliedTo: [{podSelector: {matchLabels: {app: latecomer}}}]
            egress: [{action: Reject}]",
        ))?;
        sentry.guard(|| {
            cluster.controllers().stop()?;
            let with_a_view = start()?;

            is_saved(cluster, HOME, "standing", true)?;
            fs::remove_file(saved_view(cluster, HOME)?)?;
            agent.kill()?;
            eventually("the agent to be ready", || agent.get("/readyz"))?;
            let with_none = start()?;
            grid.matrix().is(on_port_80)?;

            cluster.controllers().start()?;
            for pod in [with_a_view, with_none] {
                pod.settles_on_error(
                    Protocol::Tcp,
                    server.addresses[0],
                    ErrorKind::ConnectionRefused,
                )?;
            }
            Ok(())
        })
    })
}
