//! A select group.

use std::fmt;

use super::Action;
use super::action::write_list;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub u32);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    pub id: GroupId,
    pub selection: Selection,
    /// They must fit one OpenFlow message, of 64 KiB.
    pub buckets: Vec<Bucket>,
}

/// Groups that one packet passes need different seeds, or their choices would not be independent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Selection {
    /// By a hash that the datapath takes, so that one cached flow serves many connections.
    InDatapath { seed: u32 },
    /// By `ovs-vswitchd`, for each connection.
    InDaemon { seed: u32 },
}

/// Registers that a bucket writes are restored after it, so it must go on with a resubmit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub weight: u16,
    pub actions: Vec<Action>,
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "group_id={},type=select,selection_method=", self.id.0)?;
        match self.selection {
            Selection::InDatapath { seed } => {
                // Not the symmetric hash, which is the default: it leaves UDP's ports out.
                write!(f, "dp_hash,selection_method_param={seed}")?;
            }
            Selection::InDaemon { seed } => write!(
                f,
                "hash,selection_method_param={seed},\
                 fields(ip_src,ipv6_src,ct_tp_src,sctp_src,ip_dst,ipv6_dst,ct_tp_dst)"
            )?,
        }
        for (id, bucket) in self.buckets.iter().enumerate() {
            write!(
                f,
                ",bucket=bucket_id:{id},weight:{},actions=",
                bucket.weight
            )?;
            write_list(f, &bucket.actions)?;
        }
        Ok(())
    }
}
