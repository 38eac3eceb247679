//! The tables, registers, ports and zones on which the renderers agree. `docs/ovs-pipeline.md`
//! follows a packet through them.
//!
//! They are a stored format: a new agent replaces each kind's flows at its own time, and conntrack
//! entries outlive them all.
//!
//! A *subroutine* sets registers or acts on a copy, and returns. Any other table is the last action
//! of the flow that calls it.

use std::net::IpAddr;

use seine_datapath::DropReason;
use seine_model::{MacAddr, PodLink};
use sha2::{Digest, Sha256};

use crate::openflow::{Action, Bits, Conntrack, Field, Nat, number_of};

pub mod port {
    use crate::openflow::Port;

    pub const GATEWAY: Port = Port(1);
    pub const TUNNEL: Port = Port(2);
    /// The agent reads what is to be logged or answered here, and writes the answers.
    pub const AGENT: Port = Port(3);
    pub const FIRST_POD: Port = Port(16);
}

/// The host's Egress zones end below these.
pub mod zone {
    use crate::openflow::Zone;

    pub const NUMBERS: [u16; 3] = [26_000, 26_001, 26_002];

    /// Every connection, as it was dialled. It translates the destination.
    pub const MAIN: Zone = Zone(NUMBERS[0]);
    /// Connections whose server sees the gateway's address. It translates the source.
    pub const GATEWAY: Zone = Zone(NUMBERS[1]);
    /// The same for the turnaround address.
    pub const TURNAROUND: Zone = Zone(NUMBERS[2]);
    /// Has no entries. On the userspace datapath, fragments wait in it.
    pub const FRAGMENTS: Zone = Zone(26_003);
}

/// Those that more than one renderer knows. The others are in the renderers, within these numbers:
/// connections and forwarding 0-59 and 73, Services 60-72, policy 80-99, the agent's port 100-109,
/// neighbours 110-119.
pub mod table {
    use crate::openflow::Table;

    /// Every frame starts here. Priorities from 200 are for neighbours and the agent's port.
    pub const ENTRY: Table = Table(0);
    /// Where the Service tables end, with [`super::reg::OUTCOME`] set.
    pub const SERVED: Table = Table(18);
    /// Where a fresh connection's packet goes once it has its entry.
    pub const COMMITTED: Table = Table(47);
    /// Subroutine, of learned flows: loads an SCTP association, and translates a reply.
    pub const ASSOCIATIONS: Table = Table(52);
    /// Subroutine: puts the client's address in [`super::reg::ADDRESS`].
    pub const LOAD_CLIENT: Table = Table(57);
    /// Sends an answer that the agent made to its destination, by [`super::reg::CLIENT_LINK`].
    pub const RETURN: Table = Table(58);
    /// Counts by [`super::reg::REASON`]. A subroutine too, as it does nothing else.
    pub const DROP: Table = Table(59);

    /// Looks up [`super::reg::ADDRESS`] and [`super::reg::DIALLED_PORT`], for a client on a Pod's link
    /// or the gateway, and goes to [`SERVED`]. For a Service it leaves the ClusterIP there.
    ///
    /// With [`super::reg::FRESH`] it picks an endpoint and puts it in [`super::reg::SERVER`].
    /// Otherwise it reviews the one that is there.
    pub const SERVICES: Table = Table(60);
    /// Subroutine: policy has allowed a fresh connection to its endpoint. This and the next two
    /// find the registers as the Service tables left them.
    pub const REMEMBER: Table = Table(77);
    /// Subroutine: policy has denied it.
    pub const DISOWN: Table = Table(78);
    /// Runs [`super::commit`] with the endpoint as a constant, which `ct` needs.
    pub const TRANSLATE: Table = Table(79);

    /// Subroutine: sets [`super::reg::VERDICT`] and [`super::reg::EGRESS_RULES`] for the
    /// [`super::reg::SUBJECT`]. The peer is [`super::reg::SERVER`], and the Service dialled
    /// [`super::reg::ADDRESS`]. All three come as zero. It may change no other shared register.
    pub const JUDGE_EGRESS: Table = Table(80);
    /// The same with [`super::reg::INGRESS_RULES`]. The peer is [`super::reg::ADDRESS`].
    pub const JUDGE_INGRESS: Table = Table(81);
    /// Subroutine, called as [`JUDGE_EGRESS`] is: sets [`super::reg::DENIED_BY_NAME`] if any Drop or
    /// Reject matches through `toServices`.
    pub const DENIED_BY_NAME: Table = Table(82);
    /// Subroutine: counts a connection for [`super::reg::RULE`], and calls [`LOG`] if it asks.
    pub const OPENED: Table = Table(98);
    /// Subroutine: counts a packet for [`super::reg::RULE`].
    pub const CARRIED: Table = Table(99);

    /// Subroutine: sends the agent a copy, for [`super::reg::RULE`] and [`super::reg::SUBJECT`]. The
    /// source that was judged is in [`super::reg::ADDRESS`], and the packet is as it was dialled
    /// if it is [`super::reg::FRESH`].
    pub const LOG: Table = Table(100);
    /// Subroutine: has the agent give [`super::reg::ANSWER`] to the packet, which is as it was dialled.
    pub const ANSWER: Table = Table(101);

    /// Subroutine: tells the agent of a packet that is dropped or opens a connection. It is empty
    /// while nobody watches.
    pub const WATCH: Table = Table(103);

    /// What an agent leaves for the next. No packet comes here.
    pub const LEDGER: Table = Table(200);
}

/// All start at zero. An IPv4 address leaves a register's upper 96 bits undefined, so a match on an
/// address names the packet's family too.
pub mod reg {
    use crate::openflow::{Bits, Field};

    const fn flag(bit: u8) -> Bits {
        Field::Register(0).bits(bit, 1)
    }

    /// No connection has the packet.
    pub const FRESH: Bits = flag(0);
    /// Fresh, and conntrack can make no entry of it. The `ct_` fields are not set.
    pub const STATELESS: Bits = flag(1);
    pub const REPLY: Bits = flag(2);
    /// It came back from an Egress IP, and may open no connection.
    pub const REPLY_ONLY: Bits = flag(3);
    /// It is an ICMP error about a connection.
    pub const RELATED: Bits = flag(4);
    /// Its former connection has just been deleted.
    pub const RETRIED: Bits = flag(5);
    pub const DENIED_BY_NAME: Bits = flag(6);
    /// Set by the Service tables for an outside client that keeps its address.
    pub const KEEPS_SOURCE: Bits = flag(7);
    /// The tunnel packet will be IPv6. At first, that it was.
    pub const OUTER_V6: Bits = flag(8);
    /// It is a Pod's connection to itself.
    pub const HAIRPIN: Bits = flag(9);
    /// A [`super::Outcome`].
    pub const OUTCOME: Bits = Field::Register(0).bits(10, 3);
    /// A [`super::Verdict`].
    pub const VERDICT: Bits = Field::Register(0).bits(13, 3);
    /// The forwarding tables' own.
    pub const FORWARDING: Bits = Field::Register(0).bits(16, 16);

    /// After Service translation. For ICMP, the type in the upper byte and the code in the lower.
    pub const SERVER_PORT: Bits = Field::Register(1).bits(0, 16);
    pub const DIALLED_PORT: Bits = Field::Register(1).bits(16, 16);

    /// Reading the client's port costs a cached flow for each connection. So only the policy
    /// tables load it, while a rule needs it.
    pub const CLIENT_PORT: Bits = Field::Register(2).bits(0, 16);
    /// The connection's, also in an ICMP error about it.
    pub const PROTOCOL: Bits = Field::Register(2).bits(16, 8);
    /// See [`super::reason_code`].
    pub const REASON: Bits = Field::Register(2).bits(24, 5);
    /// A [`super::Answer`].
    pub const ANSWER: Bits = Field::Register(2).bits(29, 2);

    /// Committed as `ct_mark`.
    pub const MARK: Bits = Field::Register(3).all();
    /// The [`super::Link`] that the connection's first packet came by.
    pub const CLIENT_LINK: Bits = MARK.bits(0, 24);
    /// The destination is a Service's endpoint.
    pub const TRANSLATED: Bits = MARK.bits(24, 1);
    /// A [`super::Source`].
    pub const SOURCE: Bits = MARK.bits(25, 2);
    /// TCP or SCTP that the server has answered. It is not judged again.
    pub const SETTLED: Bits = MARK.bits(27, 1);
    /// It leaves by an Egress IP.
    pub const CAPTURED: Bits = MARK.bits(28, 1);
    /// It goes to the gateway with the mark of the same name.
    pub const UNJUDGED: Bits = MARK.bits(29, 1);
    /// It came from the gateway with that mark.
    pub const CAME_UNJUDGED: Bits = MARK.bits(30, 1);

    /// The destination after Service translation, also in a reply.
    pub const SERVER: Bits = Field::WideRegister(1).all();
    /// The address that a table is asked about. It starts as the one that was dialled.
    pub const ADDRESS: Bits = Field::WideRegister(2).all();

    /// Committed as `ct_label`.
    pub const LABEL: Bits = Field::WideRegister(3).all();
    pub const EGRESS_RULES: Rules = Rules::at(0);
    pub const INGRESS_RULES: Rules = Rules::at(2 * RULE.width);
    /// [`SERVER_PORT`], for the packets that no longer show it.
    pub const KEPT_SERVER_PORT: Bits = LABEL.bits(72, 16);
    pub const SERVER_LINK: Bits = LABEL.bits(88, 24);
    /// The policy tables' own. It means nothing in an entry.
    pub const POLICY_SCRATCH: Bits = LABEL.bits(120, 4);
    /// The Service tables' own. They have all of [`METADATA`] too.
    pub const SERVICE_SCRATCH: Bits = LABEL.bits(124, 4);

    pub const METADATA: Bits = Field::Metadata.all();
    /// The Pod whose policy is asked: see [`super::subject_number`].
    pub const SUBJECT: Bits = METADATA.bits(0, 40);
    /// The number of a rule that is being counted. Zero is none.
    pub const RULE: Bits = METADATA.bits(40, 18);

    /// The numbers of the rules that one direction met.
    #[derive(Clone, Copy)]
    pub struct Rules {
        pub passed: Bits,
        pub decided: Bits,
    }

    impl Rules {
        const fn at(offset: u8) -> Self {
            Self {
                passed: LABEL.bits(offset, RULE.width),
                decided: LABEL.bits(offset + RULE.width, RULE.width),
            }
        }
    }
}

/// Names a way into the switch. Unlike a port's number, it is the same after any restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// Whatever the Node forwards, or sends without its mark.
    Gateway,
    /// The gateway, for the Node's own packets.
    Node,
    /// The tunnel, to the Node at this address.
    Peer(IpAddr),
    Pod(PodLink),
}

impl Link {
    /// The bit of a link's number that only Pods have.
    pub const fn pod_bit(link: Bits) -> Bits {
        link.bits(23, 1)
    }

    /// The bits of a link's number that hold a [`Side`].
    pub const fn side(link: Bits) -> Bits {
        link.bits(22, 2)
    }
}

/// Where a link that is no Pod's leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host = 0,
    Tunnel = 1,
}

impl From<Link> for u128 {
    fn from(link: Link) -> Self {
        match link {
            Link::Gateway => 1,
            Link::Node => 2,
            // Peers within one prefix of 22 host bits have different numbers.
            Link::Peer(address) => {
                let pieces = (0..128).step_by(22).map(|at| number_of(address) >> at);
                1 << 22 | pieces.fold(0, |all, piece| all ^ piece) & ((1 << 22) - 1)
            }
            // Two Pods may share a number. The source check and the subject never go by it.
            Link::Pod(pod) => {
                let digest = Sha256::digest(pod.pod_mac().0);
                u32::from_be_bytes([0, digest[0] | 0x80, digest[1], digest[2]]).into()
            }
        }
    }
}

pub fn subject_number(link: PodLink) -> u128 {
    let [_, a, b, c, d, e] = link.pod_mac().0;
    u64::from_be_bytes([0, 0, 0, a, b, c, d, e]).into()
}

/// The Pod whose [`subject_number`] has these bytes.
pub fn subject_of([a, b, c, d, e]: [u8; 5]) -> Option<PodLink> {
    PodLink::from_pod_mac(MacAddr([PodLink::MAC_PREFIX, a, b, c, d, e]))
}

/// What the Service tables found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    NotAService = 0,
    /// The server is one of this client's endpoints.
    Endpoint = 1,
    /// Under review, it is not. An empty list gives this too.
    Stale = 2,
    /// Fresh, with no endpoint to use.
    Refused = 3,
    /// The same, to be dropped without an answer.
    Ignored = 4,
    /// The client is in none of the source ranges.
    NotAdmitted = 5,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The subject is isolated, or has no flows.
    Missing = 0,
    Allow = 1,
    Drop = 2,
    Reject = 3,
}

/// The source that the server sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Kept = 0,
    Gateway = 1,
    Turnaround = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// A TCP reset, an SCTP abort, or an ICMP port unreachable.
    Refuse = 1,
    /// A TCP reset, or an ICMP administratively prohibited.
    Prohibit = 2,
}

macro_rules! numbered {
    ($($name:ident),*) => {$(
        impl From<$name> for u128 {
            fn from(value: $name) -> Self {
                value as Self
            }
        }
    )*};
}
numbered!(Side, Outcome, Verdict, Source, Answer);

/// The reasons that flows can tell apart. A reason's code is its place here, from 1.
pub const REASONS: [DropReason; 15] = [
    DropReason::Malformed,
    DropReason::Unsupported,
    DropReason::NotUnicast,
    DropReason::SpoofedSource,
    DropReason::UnknownTunnelPeer,
    DropReason::NoRoute,
    DropReason::NoEndpoint,
    DropReason::NoConnection,
    DropReason::TableFull,
    DropReason::EgressPolicy,
    DropReason::IngressPolicy,
    DropReason::PolicyMissing,
    DropReason::NoEgressOwner,
    DropReason::SourceNotAllowed,
    DropReason::OrphanFragment,
];

pub fn reason_code(reason: DropReason) -> u8 {
    let code = (1..).zip(REASONS).find(|(_, known)| *known == reason);
    code.map_or(0, |(code, _)| code)
}

/// For a subroutine, whose caller then drops the packet.
pub fn blame(reason: DropReason) -> Action {
    Action::set(reg::REASON, reason_code(reason))
}

pub fn drop_as(reason: DropReason) -> [Action; 2] {
    [blame(reason), table::DROP.call()]
}

/// Copies the registers into the connection's entry.
pub fn record() -> [Action; 2] {
    [
        Action::copy(reg::MARK, Field::CtMark),
        Action::copy(reg::LABEL, Field::CtLabel),
    ]
}

/// Makes a fresh connection's entry, and sends its packet on.
pub fn commit(nat: Option<Nat>) -> Action {
    let entry = Conntrack::commit(zone::MAIN).force().nat(nat);
    entry.writing(record()).then(table::COMMITTED).into()
}

/// The bits of the entry's `ct_mark` or `ct_label` that these of a register were committed to.
pub const fn recorded(bits: Bits) -> Bits {
    match bits.field {
        Field::Register(_) => bits.of(Field::CtMark),
        _ => bits.of(Field::CtLabel),
    }
}
