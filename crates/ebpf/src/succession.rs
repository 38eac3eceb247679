//! The agent's part in `bpf/succession.h`: telling the new programs which ones they replace.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use libbpf_rs::query::{ProgInfoIter, ProgInfoQueryOptions};
use libbpf_rs::{MapCore, MapHandle, Program};

use crate::Error;
use crate::layout::Layout;
use crate::map::{self, Map};
use crate::programs::Role;
use crate::skeleton::{SwitchMaps, types};

/// The maps that belong to one agent's programs, and are not pinned.
pub const MAPS: [&str; 2] = ["former_programs", "former_flows"];

/// Both maps take a descriptor, and give back an id.
pub struct Succession {
    programs: Map<u32, u32>,
    flows: Map<u32, u32>,
    own_flows: MapHandle,
}

impl Succession {
    pub fn open(maps: &SwitchMaps<'_>) -> Result<Self, Error> {
        let own_flows = MapHandle::try_from(&maps.flows);
        Ok(Self {
            programs: Map::of(&maps.former_programs)?,
            flows: Map::of(&maps.former_flows)?,
            own_flows: own_flows.map_err(|source| map::error(&maps.flows, source))?,
        })
    }

    /// Makes the program with this id the role's former one, unless that is newer. A link that once
    /// refused a program has an older one, whose rules are not to spread to the others.
    pub fn keep(&self, role: Role, id: u32) -> Result<(), Error> {
        if self.programs.get(&slot(role))? < Some(id) {
            let program = Program::fd_from_id(id).map_err(Error::Former)?;
            self.programs.set(&slot(role), &number(program.as_fd()))?;
        }
        Ok(())
    }

    /// Lets the programs see which connections the former ones have. Returns only once every packet
    /// that a program had begun on is through, as the kernel waits for that on each such write.
    pub fn show_flows(&self) -> Result<(), Error> {
        match self.former_flows()? {
            Some(flows) => self.flows.set(&0, &number(flows.as_fd())),
            None => Ok(()),
        }
    }

    /// Lets go of the former programs and their table. It waits for packets as `show_flows` does.
    pub fn release(&self) -> Result<(), Error> {
        (0..types::role::ROLE_COUNT.0).try_for_each(|slot| self.programs.remove(&slot))?;
        self.flows.remove(&0)
    }

    /// `None` if its keys are not laid out as ours.
    fn former_flows(&self) -> Result<Option<MapHandle>, Error> {
        let mut programs = Vec::new();
        for slot in 0..types::role::ROLE_COUNT.0 {
            programs.extend(self.programs.get(&slot)?);
        }
        let own = Layout::of_pinned(&self.own_flows)?;
        let own_id = self.own_flows.info().map_err(Error::Former)?.info.id;
        let all =
            ProgInfoIter::with_query_opts(ProgInfoQueryOptions::default().include_map_ids(true));
        let former = all.filter(|program| programs.contains(&program.id));
        for id in former.flat_map(|program| program.map_ids) {
            let map = MapHandle::from_map_id(id).map_err(Error::Former)?;
            if id != own_id && map.name() == self.own_flows.name() {
                return Ok(Layout::of_pinned(&map)?.matches(&own).then_some(map));
            }
        }
        Ok(None)
    }
}

fn slot(role: Role) -> u32 {
    let role = match role {
        Role::Pod => types::role::ROLE_POD,
        Role::Gateway => types::role::ROLE_GATEWAY,
        Role::Tunnel => types::role::ROLE_TUNNEL,
        Role::Transport => types::role::ROLE_TRANSPORT,
    };
    role.0
}

fn number(descriptor: BorrowedFd<'_>) -> u32 {
    descriptor.as_raw_fd().cast_unsigned()
}
