//! Does one fault, and undoes it.

use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::plan::{Blow, Kind};
use super::{Run, disk};
use crate::component::Component;
use crate::site::Lock;
use crate::wait::PATIENCE;
use crate::{Host, Lab, Node, Result, api, interrupt, node, start, wait_for};

/// Calls `meanwhile` now and then, until the time is up or the run is interrupted.
fn last(time: Duration, mut meanwhile: impl FnMut()) {
    let start = Instant::now();
    while start.elapsed() < time && interrupt::check().is_ok() {
        meanwhile();
        thread::sleep(Duration::from_millis(50));
    }
}

/// Another fault may have ended the process first.
fn signal(process: &Result<Pid>, signal: Signal) {
    if let Ok(pid) = process {
        let _ = kill(*pid, signal);
    }
}

fn freeze(process: &Result<Pid>, time: Duration) {
    signal(process, Signal::SIGSTOP);
    last(time, || ());
    signal(process, Signal::SIGCONT);
}

/// Once the API server is back. In a cluster it would have lost its Lease and exited. Left alone, it
/// lags by up to a minute, and may give up on a Service's EndpointSlices for good.
pub fn restart_controller_manager(lab: &Lab) -> Result<()> {
    wait_for("the API server", PATIENCE, || api::check(lab, "/readyz"))?;
    let process = lab
        .machine(Host::ControlPlane)
        .pid_of("kube-controller-manager");
    signal(&process, Signal::SIGKILL);
    Ok(())
}

/// `leader` is the Node of the controller that led when the round began.
pub fn strike(run: &Run<'_>, blow: Blow, leader: Option<Node>) -> Result<()> {
    let (lab, Blow { kind, lasting, .. }) = (run.lab, blow);
    last(blow.after, || ());
    let node = match kind {
        Kind::KillController | Kind::FreezeController => leader.unwrap_or(blow.node),
        _ => blow.node,
    };
    let details = match kind {
        Kind::RestartApiServer => String::new(),
        Kind::PauseApiServer => format!(": for {lasting:.1?}"),
        Kind::KillAgent | Kind::KillController | Kind::Reboot | Kind::DamageFile => {
            format!(": {node}")
        }
        _ => format!(": {node}, for {lasting:.1?}"),
    };
    let damage = blow.damage.map(|it| format!(", and {it}"));
    run.record
        .fault(kind, &(details + &damage.unwrap_or_default()));

    let controller = || Component::Controller.pid(lab, node);
    let do_damage = |folder| blow.damage.map_or(Ok(()), |it| disk::damage(folder, it));
    match kind {
        Kind::KillAgent => signal(&lab.agent_pid(node), Signal::SIGKILL),
        Kind::FreezeAgent => freeze(&lab.agent_pid(node), lasting),
        Kind::KillController => signal(&controller(), Signal::SIGKILL),
        Kind::FreezeController => freeze(&controller(), lasting),
        Kind::PauseApiServer => freeze(&lab.api_server_pid(), lasting),
        Kind::RestartApiServer => signal(&lab.api_server_pid(), Signal::SIGKILL),
        Kind::Cut => {
            run.begin_outage(node);
            lab.cut(node)?;
            last(lasting, || ());
            lab.heal(node)?;
        }
        Kind::Reboot => {
            let _lock = Lock::wait()?;
            run.begin_outage(node);
            disk::power_off(lab, node)?;
            do_damage(disk::underneath(lab, node))?;
            node::boot(lab, node)?;
            disk::mount(lab, node)?;
            start::join_nodes(lab, &[node])?;
        }
        Kind::FillDisk => {
            let filler = disk::Filler::new(lab, node)?;
            last(lasting, || filler.top_up());
        }
        Kind::DamageFile => {
            // Or it could write the file anew before it dies.
            let agent = lab.agent_pid(node);
            signal(&agent, Signal::SIGSTOP);
            // The Node may be off just now.
            let _ = disk::mounted(lab, node).and_then(do_damage);
            signal(&agent, Signal::SIGKILL);
        }
    }
    Ok(())
}
