//! An Open vSwitch that starts again with no flows. Allowed traffic stops for a moment, and denied
//! traffic never starts.

use anyhow::{Result, ensure};
use seine_e2e::Setup::{Dual, Iptables};
use seine_e2e::{AWAY, Cluster, Grid, HOME, Protocol, SILENCE, Suite, eventually, paths};
use seine_lab::Datapath::Ovs;

use super::{a_new_policy_works, enforce, is_saved, on_port_80};

pub fn register(suite: &mut Suite) {
    // kube-proxy would serve a ClusterIP that came up before the switch knew it.
    for setup in [Dual, Iptables] {
        suite
            .alone(&[setup], a_killed_switch_returns_with_every_rule)
            .only_on(Ovs);
        suite
            .alone(&[setup], a_killed_switch_returns_without_a_controller)
            .only_on(Ovs);
    }
}

fn a_killed_switch_returns_with_every_rule(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        enforce(grid)?.denied_only().guard(|| {
            cluster.switch(HOME).kill()?;
            cluster.switch(AWAY).kill_daemon("ovs-vswitchd")?;
            grid.matrix().becomes(on_port_80)?;
            a_new_policy_works(grid)?;
            paths::all(cluster)
        })
    })
}

/// The agent on [`AWAY`] remembers its rules. That on [`HOME`] starts again too, after the switch.
fn a_killed_switch_returns_without_a_controller(cluster: &Cluster) -> Result<()> {
    let (agent, switch) = (cluster.agent(HOME), cluster.switch(HOME));
    Grid::lend(cluster, |grid| {
        enforce(grid)?.denied_only().guard(|| {
            cluster.controllers().stop()?;
            is_saved(cluster, HOME, "standing", true)?;
            agent.freeze()?;
            switch.kill()?;
            cluster.switch(AWAY).kill()?;
            eventually("the switch to have its ports and hold them", || {
                let held = "ovs-vsctl get Open_vSwitch . other_config:flow-restore-wait";
                ensure!(switch.run(held)?.contains("true"), "it forwards");
                switch.run("ovs-ofctl --protocols=OpenFlow15 show br-int")
            })?;
            let (from, to) = (grid.pod("y/b"), grid.addresses("x/a", 80)[0]);
            assert!(from.greet_within(SILENCE, Protocol::Udp, to).is_err());

            agent.kill()?;
            grid.matrix().becomes(on_port_80)?;
            paths::all(cluster)?;
            cluster.controllers().start()?;
            a_new_policy_works(grid)
        })
    })
}
