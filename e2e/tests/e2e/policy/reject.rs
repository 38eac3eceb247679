//! Reject: a reset for TCP and an ICMP error for the rest.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use anyhow::{Result, ensure};
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome::{Connected, Rejected};
use seine_e2e::matrix::Port::{Ping, Tcp, Udp};
use seine_e2e::packet::{raw_payload, udp_overhead};
use seine_e2e::{Grid, Protocol, SILENCE, Server, Stack, Suite, TIMEOUT};
use socket2::Type;

use super::hosts;
use super::yaml::antrea_policy;

pub fn register(suite: &mut Suite) {
    suite.on_grid(&[Dual], both_directions_refuse_the_first_packet);
    suite.on_grid(
        &[Dual],
        each_attempt_gets_one_refusal_from_the_address_dialled,
    );
}

fn reject(name: &str, directions: &[&str]) -> String {
    let rules = directions
        .iter()
        .map(|direction| format!("{direction}: [{{action: Reject}}]"));
    let rules = Vec::from_iter(rules).join(", ");
    let spec = format!("  {{priority: 1, appliedTo: [{{podSelector: {{}}}}], {rules}}}");
    antrea_policy(name, &spec)
}

/// `$x` also rejects what it receives, which must not stop the refusals of what it sends.
fn both_directions_refuse_the_first_packet(grid: &Grid) -> Result<()> {
    let (outwards, _servers) = hosts::dialled_by_pods(grid)?;
    let inwards = hosts::dialling_pods(grid)?;
    grid.apply(&reject("x/reject", &["ingress", "egress"]))?;
    for matrix in [grid.matrix_on(&[Tcp(80), Udp(80), Ping]), outwards, inwards] {
        matrix.is(|path| {
            let own_node = path.from("node*") && path.from.stack.node == path.to.stack.node;
            match (path.from("x/*") || path.to("x/*")) && !own_node {
                true => Rejected,
                false => Connected,
            }
        })?;
    }
    Ok(())
}

/// The resets and the ICMP errors that a stack receives in one family.
struct Refusals {
    ipv6: bool,
    overhead: usize,
    sockets: [(Protocol, UdpSocket); 2],
}

impl Refusals {
    fn listen(stack: &Stack, family: SocketAddr) -> Result<Self> {
        let icmp = if family.is_ipv6() {
            libc::IPPROTO_ICMPV6
        } else {
            libc::IPPROTO_ICMP
        };
        let open = |protocol: i32| {
            let socket = stack.socket(family, Type::RAW, Some(protocol.into()))?;
            socket.set_nonblocking(true)?;
            anyhow::Ok(socket.into())
        };
        Ok(Self {
            ipv6: family.is_ipv6(),
            overhead: udp_overhead(family),
            sockets: [
                (Protocol::Tcp, open(libc::IPPROTO_TCP)?),
                (Protocol::Udp, open(icmp)?),
            ],
        })
    }

    /// Adds the sender of each so far to the list of the local port that it is about.
    fn collect(&self, senders: &mut BTreeMap<u16, Vec<IpAddr>>) {
        let mut buffer = [0; 1500];
        for (protocol, socket) in &self.sockets {
            while let Ok((length, sender)) = socket.recv_from(&mut buffer) {
                let payload = raw_payload(&buffer[..length], self.ipv6);
                let at = match protocol {
                    Protocol::Tcp if payload[13] & 0x04 != 0 => 2,
                    // The error's own header is as long as UDP's.
                    Protocol::Udp if payload[0] == if self.ipv6 { 1 } else { 3 } => self.overhead,
                    _ => continue,
                };
                let port = u16::from_be_bytes([payload[at], payload[at + 1]]);
                senders.entry(port).or_default().push(sender.ip());
            }
        }
    }
}

fn each_attempt_gets_one_refusal_from_the_address_dialled(grid: &Grid) -> Result<()> {
    // The refusal of `x/a` meets a Reject at both of its own ends, where a loop would start.
    let both = ["ingress", "egress"];
    grid.apply(&(reject("x/reject", &both) + &reject("z/reject", &["ingress"])))?;
    let (mut listeners, mut expected) = (Vec::new(), BTreeMap::new());
    for (client, targets) in [("x/a", ["y/a", "y/b"]), ("z/a", ["x/a", "x/b"])] {
        let client = grid.pod(client);
        for &family in &client.addresses {
            listeners.push(Refusals::listen(client, (family, 0).into())?);
        }
        for to in targets.map(|target| grid.addresses(target, 80)).concat() {
            let [tcp, udp] = [(); 2].map(|()| Server::free_port());
            let refusals = [
                client.connect_from(tcp, to, TIMEOUT).err(),
                client.flow_from(udp, to)?.ask(TIMEOUT).err(),
            ];
            // "Administratively prohibited", as Linux reports it in each family.
            let prohibited = match to.is_ipv6() {
                true => ErrorKind::PermissionDenied,
                false => ErrorKind::HostUnreachable,
            };
            let kinds = refusals
                .each_ref()
                .map(|error| Some(error.as_ref()?.kind()));
            ensure!(
                kinds == [Some(ErrorKind::ConnectionRefused), Some(prohibited)],
                "to {to}: {refusals:?}"
            );
            expected.extend([(tcp, vec![to.ip()]), (udp, vec![to.ip()])]);
        }
    }
    std::thread::sleep(SILENCE);
    let mut senders = BTreeMap::new();
    for listener in &listeners {
        listener.collect(&mut senders);
    }
    assert_eq!(senders, expected);
    Ok(())
}
