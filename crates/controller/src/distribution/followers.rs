//! The open streams, one for each Node, and which of them to serve next.

use std::collections::{HashMap, VecDeque};

use seine_api::protocol::Batch;
use seine_policy::{Index, Name};
use tokio::sync::oneshot;

use super::Refusal;
use super::handle::StreamId;

#[derive(Default)]
pub struct Followers {
    by_node: HashMap<Name, Follower>,
    /// Those that have room, and may have something to take. Each is here at most once.
    ready: VecDeque<Name>,
}

struct Follower {
    serial: u64,
    end: oneshot::Sender<Refusal>,
    room: Option<oneshot::Sender<Batch>>,
    has_snapshot: bool,
    queued: bool,
}

impl Followers {
    pub fn len(&self) -> usize {
        self.by_node.len()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Name> {
        self.by_node.keys()
    }

    pub fn has(&self, node: &Name) -> bool {
        self.by_node.contains_key(node)
    }

    pub fn is_current(&self, stream: &StreamId) -> bool {
        let follower = self.by_node.get(&stream.node);
        follower.is_some_and(|follower| follower.serial == stream.serial)
    }

    pub fn add(&mut self, stream: StreamId, end: oneshot::Sender<Refusal>) {
        let follower = Follower {
            serial: stream.serial,
            end,
            room: None,
            has_snapshot: false,
            queued: false,
        };
        self.by_node.insert(stream.node, follower);
    }

    /// Says whether the Node had a stream.
    pub fn end(&mut self, node: &Name, reason: Refusal) -> bool {
        let Some(follower) = self.by_node.remove(node) else {
            return false;
        };
        if follower.queued {
            self.ready.retain(|ready| ready != node);
        }
        let _ = follower.end.send(reason);
        true
    }

    pub fn make_room(&mut self, node: &Name, room: oneshot::Sender<Batch>) {
        if let Some(follower) = self.by_node.get_mut(node) {
            follower.room = Some(room);
            self.wake(node);
        }
    }

    /// For a stream without room, changes merge in the index until it has some.
    pub fn wake(&mut self, node: &Name) {
        if let Some(follower) = self.by_node.get_mut(node)
            && follower.room.is_some()
            && !follower.queued
        {
            follower.queued = true;
            self.ready.push_back(node.clone());
        }
    }

    pub fn any_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Gives the stream that has waited longest its next batch, if it has one.
    pub fn serve_one(&mut self, index: &mut Index, sending: impl FnOnce(&Name, &Batch)) {
        let Some(node) = self.ready.pop_front() else {
            return;
        };
        let Some(follower) = self.by_node.get_mut(&node) else {
            return;
        };
        follower.queued = false;
        let batch = match follower.has_snapshot {
            true => index.take_delta(&node).map(Batch::Delta),
            false => Some(Batch::Snapshot(index.follow(&node))),
        };
        follower.has_snapshot = true;
        if let Some(batch) = batch
            && let Some(room) = follower.room.take()
        {
            sending(&node, &batch);
            // A stream that has stopped waiting is about to close.
            let _ = room.send(batch);
        }
    }
}
