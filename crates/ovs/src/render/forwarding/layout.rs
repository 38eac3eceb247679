//! The forwarding tables and their registers, in the order in which a packet meets them.

use crate::openflow::{Action, Bits, Table};
use crate::pipeline::reg;

/// Loads the outer addresses of a tunnel packet that is not of the expected family.
pub const OTHER_OUTER: Table = Table(73);
/// Finds the link that the packet came by, and checks its source.
pub const SENDER: Table = Table(1);
/// Checks the outer destination of a peer's packet.
pub const OUTER: Table = Table(2);
/// Sends a reply to an Egress IP on to its Pod's Node.
pub const RELAY_BACK: Table = Table(3);
/// Egress traffic from one of its sender's Pods: finds the mark of its outer destination.
pub const RELAY: Table = Table(4);
/// Keeps what is relayed out of the cluster.
pub const RELAY_OUT: Table = Table(5);
/// Egress traffic from no Pod of its sender's: a reply, if anything.
pub const RELAYED: Table = Table(6);

/// Undoes a source's translation, and looks the connection up.
pub const TRACK: Table = Table(7);
/// Gives an ICMPv6 error the source that translation would.
pub const REHEAD: Table = Table(8);
pub const TRACKED: Table = Table(9);
/// What conntrack has refused.
pub const INVALID: Table = Table(10);
/// Subroutine: sets [`SENDER_OK`].
pub const SENT_BY: Table = Table(11);
/// Subroutine: sets [`RECEIVER_OK`].
pub const MEANT_FOR: Table = Table(12);
/// Subroutine: sets [`OPENING`].
pub const FLAGS: Table = Table(13);
/// Chooses between a connection's short way and its long one.
pub const KNOWN: Table = Table(14);
/// Subroutine: loads what a connection's entry says of it.
pub const RECALL: Table = Table(15);
/// Takes a reply that is none as the first packet of another connection.
pub const REOPEN: Table = Table(16);
/// Loads what a packet without a connection says of itself.
pub const FRESH: Table = Table(17);
/// Ends a connection, and takes its packet as the first of the next.
pub const FORGET: Table = Table(19);
/// Subroutine: undoes a forward packet's translation.
pub const RESTORE: Table = Table(20);

/// Finds both ends, and checks that the client may send there.
pub const LOCATE: Table = Table(21);
/// Subroutine: sets [`reg::SERVER_LINK`] for [`reg::SERVER`], and [`reg::SUBJECT`] for a Pod.
pub const FIND_SERVER: Table = Table(22);
/// Subroutine: if a Pod has [`reg::ADDRESS`], sets [`reg::SUBJECT`], [`HAS_SUBJECT`] and
/// [`reg::HAIRPIN`].
pub const FIND_CLIENT: Table = Table(23);
/// Subroutine: blames a packet that may not go where its server is.
pub const REACH: Table = Table(24);
/// Subroutine: sets [`reg::SOURCE`].
pub const CHOOSE_SOURCE: Table = Table(25);

pub const EGRESS: Table = Table(26);
/// Lets a denial stand, or leaves it to a second judgement after kube-proxy.
pub const EGRESS_JUDGED: Table = Table(27);
pub const EGRESS_DENIED: Table = Table(28);
pub const INGRESS: Table = Table(29);
/// Subroutine: puts the source that the server sees in [`reg::ADDRESS`].
pub const LOAD_PEER: Table = Table(30);
pub const INGRESS_JUDGED: Table = Table(31);
/// Subroutine: counts and logs for [`reg::RULE`].
pub const TALLY: Table = Table(32);
/// Drops a packet that policy has denied, and answers it for a Reject.
pub const DENIED: Table = Table(33);
pub const ALLOWED: Table = Table(34);

pub const DELIVER: Table = Table(35);
/// Subroutine: readies the packet for its port, and sets [`WAY`].
pub const PREPARE: Table = Table(36);
/// Subroutine: the same for the tunnel, by [`reg::SERVER`].
pub const TO_PEER: Table = Table(37);
/// Subroutine: sets the outer source.
pub const FROM_TRANSPORT: Table = Table(38);
/// Subroutine: sends a Pod's packet to [`EXITS`], unless its destination is exempt.
pub const EXEMPT: Table = Table(39);
/// Subroutine: readies the packet for the tunnel to its Pod's Egress IP, and calls [`HOLDER`].
pub const EXITS: Table = Table(40);
/// Subroutine: goes by who holds the Egress IP in [`reg::ADDRESS`].
pub const HOLDER: Table = Table(41);
/// Subroutine: the exit is closed.
pub const NO_HOLDER: Table = Table(42);
/// Subroutine: readies the packet for the gateway.
pub const TO_GATEWAY: Table = Table(43);

/// Makes the connection's entry, or brings it up to date.
pub const COMMIT: Table = Table(44);
/// Commits a connection that no Service translates.
pub const COMMIT_DIRECT: Table = Table(45);
/// Has the answer to whether a translated connection looks the same to the server.
pub const PROBED: Table = Table(46);
pub const UPDATED: Table = Table(48);
/// Translates the source.
pub const MASK: Table = Table(49);
pub const MASKED: Table = Table(50);
pub const OUTPUT: Table = Table(51);

const fn flag(bit: u8) -> Bits {
    reg::FORWARDING.bits(bit, 1)
}

/// The packet came by the link that its connection expects.
pub const SENDER_OK: Bits = flag(0);
/// Its destination is still behind the link that its connection has for it.
pub const RECEIVER_OK: Bits = flag(1);
/// It is a TCP SYN.
pub const OPENING: Bits = flag(2);
/// It must go by the Service as it is now.
pub const REVIEWED: Bits = flag(3);
/// The client is a Pod of this Node.
pub const HAS_SUBJECT: Bits = flag(4);
/// It is a reply to a Pod that has gone.
pub const ABANDONED: Bits = flag(5);
/// [`reg::DENIED_BY_NAME`] has been asked for.
pub const ASKED_BY_NAME: Bits = flag(6);
/// A [`Way`].
pub const WAY: Bits = reg::FORWARDING.bits(7, 2);
/// It is SCTP that a learned flow knows.
pub const LEARNED: Bits = flag(9);
/// It is a fragment, and the datapath has hashed it.
pub const HASHED: Bits = flag(10);
/// Its connection has had no reply, and has been made to translate it.
pub const RETRANSLATED: Bits = flag(11);
/// Another SCTP association has the source port that was tried.
pub const TAKEN: Bits = flag(12);
/// How many were tried before it.
pub const TRIES: Bits = reg::FORWARDING.bits(13, 2);

/// The port that a packet leaves by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// That of the Pod that has its destination.
    Pod = 1,
    Gateway = 2,
    Tunnel = 3,
}

impl Way {
    pub fn take(self) -> Action {
        Action::set(WAY, self)
    }
}

impl From<Way> for u128 {
    fn from(way: Way) -> Self {
        way as Self
    }
}
