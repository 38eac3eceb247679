//! The behaviours in which a backend may differ from the suite's own, each with its reason.
//!
//! A test that meets a declared difference asserts the backend's own safe behaviour instead. That
//! a denied connection opens is never a difference. `docs/datapaths.md` lists them for users.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    /// It holds fragments until their datagram is whole, and need not count those that it drops.
    Reassembles,
    /// It takes at most 32 fragments of a datagram and 5,000 in all, one datagram with an id at a
    /// time, and no ICMP error about a fragment.
    FewFragments,
    /// Its connections are known by addresses and ports alone, whichever link they come by.
    OneConnectionPerTuple,
    /// An ICMP error about a translated connection gets that connection's source, also a router's.
    ErrorsAreTranslated,
    /// A connection that has come to be denied is listed until it times out.
    DeniedStayListed,
    /// It does not see or count every fault of a header, nor source routes. Policy still applies.
    LooseHeaders,
    /// It does not check a packet against the tunnel's MTU.
    NoTooBig,
    /// A connection keeps its place until it times out, and counts until a later sweep.
    NoEviction,
    /// A connection that has ended may keep a new one from having its source port.
    EndedHoldPorts,
    /// It tracks no ICMP but requests with the code zero. Nothing comes back for any other, not even
    /// another Node's Reject.
    TracksFewIcmpMessages,
    /// It does not read SCTP's chunks, so an INIT on an answered association's ports is part of that.
    SctpChunksUnread,
    /// A segment that does not fit its connection's state is dropped before policy is asked.
    DropsStraySegments,
    /// A client's affinity may last a second longer than its timeout.
    LateAffinity,
    /// It judges every SCTP packet, lists no association, and answers a Reject with an ABORT.
    SctpAlwaysJudged,
}
