//! Flows and groups as typed values. Each displays as `ovs-ofctl` reads it.
//!
//! They hold numbers and addresses only, so no text of a user's can reach the switch.

mod action;
mod cookie;
mod field;
mod flow;
mod group;

pub use self::action::{Action, Conntrack, Learn, Nat, Ports, Spec, Zone};
pub use self::cookie::{Cookie, digest};
pub use self::field::{Bits, Field, number_of};
pub use self::flow::{CtState, Flow, Match, Port, Table, is, on};
pub use self::group::{Bucket, Group, GroupId, Selection};
