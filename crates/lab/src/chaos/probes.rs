//! Probes from every Pod to every other, by UDP and TCP, and to `outside`. Whoever receives one judges it.
//!
//! Each says who sent it and when, so no verdict rests on an address, which Pods pass on.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::LazyLock;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::census::Member;
use super::policy::{PORTS, Path, Role};
use super::record::Count;
use super::streams::{Dialler, Listener};
use super::{Check, Run};
use crate::echo::{self, Server};
use crate::error::Context;
use crate::{Host, Result};

const TICK: Duration = Duration::from_millis(40);
const TARGETS_IN_A_TICK: usize = 4;
/// Half of the probes are on flows that last, and half on those of a socket this old at most.
const FRESH: Duration = Duration::from_secs(1);
/// One probe to a Pod or a Service in so many is by TCP.
const STREAM_ODDS: u8 = 10;
const OUTSIDE_PORT: u16 = 7003;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

#[derive(Serialize, Deserialize)]
struct Probe {
    sender: String,
    role: u8,
    dialled: IpAddr,
    sent: Duration,
}

/// For both families.
fn bind(port: u16) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port))?;
    socket.set_nonblocking(true).map(|()| socket)
}

fn arrivals(socket: &UdpSocket) -> impl Iterator<Item = (Probe, IpAddr)> {
    let datagrams = std::iter::from_fn(|| {
        let mut buffer = [0; 256];
        let (length, source) = socket.recv_from(&mut buffer).ok()?;
        let probe = serde_json::from_slice(&buffer[..length]).ok();
        Some(probe.map(|it| (it, source.ip().to_canonical())))
    });
    datagrams.flatten()
}

fn probe(me: &Member, to: IpAddr) -> Vec<u8> {
    let probe = Probe {
        sender: me.name.clone(),
        role: me.role.0,
        dialled: to,
        sent: EPOCH.elapsed(),
    };
    serde_json::to_vec(&probe).unwrap_or_default()
}

fn send(socket: &UdpSocket, me: &Member, to: IpAddr, port: u16) -> bool {
    let bytes = probe(me, to);
    let to = match to {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    socket.send_to(&bytes, SocketAddr::from((to, port))).is_ok()
}

/// Sends, receives and serves as one sandbox, until that is gone.
pub fn act(run: &Run<'_>, me: &Member) {
    // Either fails if the sandbox has gone already.
    let _server = Server::start(&me.network, &me.name, echo::PORT, &me.addresses);
    let outside = run.lab.addresses(Host::Outside).unwrap_or_default();
    let _ = me.network.run(|| -> io::Result<()> {
        let (listeners, lasting) = ([bind(PORTS[0])?, bind(PORTS[1])?], bind(0)?);
        let mut doors = [Listener::bind(PORTS[0])?, Listener::bind(PORTS[1])?];
        let mut dialler = Dialler::default();
        let (mut fresh, mut made) = (bind(0)?, Instant::now());
        let mut random = fastrand::Rng::with_seed(EPOCH.elapsed().as_nanos() as u64);
        while run.is_probing() && !me.is_gone.load(Ordering::Relaxed) {
            if made.elapsed() > FRESH {
                (fresh, made) = (bind(0)?, Instant::now());
            }
            let targets = targets(run);
            let mut pick = || [&lasting, &fresh][random.usize(..2)];
            let sockets = [(); TARGETS_IN_A_TICK + 1].map(|()| pick());
            if let Some(address) = random
                .choice(&outside)
                .filter(|_| !run.egress_ips.is_empty())
            {
                send(sockets[0], me, *address, OUTSIDE_PORT);
            }
            for socket in &sockets[1..] {
                if let Some(&(address, to)) = random.choice(&targets) {
                    let (from, port, now) = (me.role, PORTS[random.usize(..2)], Instant::now());
                    let is_denied = |to| {
                        run.history
                            .denying(Path { from, to, port }, now, now)
                            .is_some()
                    };
                    let has_left = match random.u8(..STREAM_ODDS) {
                        _ if me.addresses.contains(&address) => false,
                        0 => dialler.dial((address, port).into(), probe(me, address)),
                        _ => send(socket, me, address, port),
                    };
                    if has_left {
                        (run.record)
                            .count(Count::DeniedProbesSent, to.is_some_and(is_denied).into());
                    }
                }
            }
            for (listener, port) in listeners.iter().zip(PORTS) {
                arrivals(listener)
                    .for_each(|(probe, source)| judge(run, me, (port, "UDP"), &probe, source));
            }
            dialler.go_on();
            for (door, port) in doors.iter_mut().zip(PORTS) {
                door.receive(|bytes, source| {
                    if let Ok(probe) = serde_json::from_slice(bytes) {
                        judge(run, me, (port, "TCP"), &probe, source.ip().to_canonical());
                    }
                });
            }
            thread::sleep(TICK);
        }
        Ok(())
    });
}

/// Each with the role of its Pod, unless it is a Service's.
fn targets(run: &Run<'_>) -> Vec<(IpAddr, Option<Role>)> {
    let known = run.census.known();
    let pods = known.pods.values();
    let pods = pods.flat_map(|pod| pod.addresses.iter().map(|it| (*it, Some(pod.role))));
    let services = known.cluster_ips.values().flatten();
    pods.chain(services.map(|it| (*it, None))).collect()
}

fn judge(run: &Run<'_>, me: &Member, (port, protocol): (u16, &str), probe: &Probe, source: IpAddr) {
    // A Pod may reach itself through a Service.
    if probe.sender == me.name {
        return;
    }
    let (from, to) = (Role(probe.role), me.role);
    match (run.history).denying(Path { from, to, port }, *EPOCH + probe.sent, Instant::now()) {
        None => {
            run.record.count(Count::AllowedProbesArrived, 1);
            run.record.count(Count::AllowedStreamsArrived, (protocol == "TCP").into());
        }
        Some(_) if me.is_of_an_earlier_boot(run.lab) => {}
        Some((realized, current)) => run.record.fail(
            Check::Policy,
            format_args!(
                "{} ({source}) reached {} on {} by {protocol} to {}:{port}, which generations {realized} and {current} deny",
                probe.sender, me.name, me.node, probe.dialled
            ),
        ),
    }
}

/// Every Pod of the run has an Egress, from before it starts.
pub fn watch_outside(run: &Run<'_>) -> Result<()> {
    let socket = run
        .lab
        .namespace(Host::Outside)?
        .run(|| bind(OUTSIDE_PORT))?;
    let socket = socket.could_not("listen on outside")?;
    while run.is_probing() {
        for (Probe { sender, .. }, source) in arrivals(&socket) {
            match run.egress_ips.contains(&source) {
                true => run.record.count(Count::EgressProbesArrived, 1),
                false => (run.record).fail(
                    Check::Egress,
                    format_args!("outside saw {sender} as {source}"),
                ),
            }
        }
        thread::sleep(TICK);
    }
    Ok(())
}
