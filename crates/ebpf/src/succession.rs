//! The agent's part in `bpf/succession.h`: telling the new programs which ones they replace.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use libbpf_rs::{MapCore, MapHandle, Program, libbpf_sys};

use crate::Error;
use crate::layout::Layout;
use crate::map::{self, Map};
use crate::programs::Role;
use crate::skeleton::{SwitchMaps, types};

/// The maps that belong to one agent's programs, and are not pinned.
pub const MAPS: [&str; 2] = ["former_programs", "former_flows"];

/// The kernel's limit.
const MAPS_PER_PROGRAM: usize = 64;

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

    /// Lets go of the former programs and their table.
    pub fn release(&self) -> Result<(), Error> {
        (0..types::role::ROLE_COUNT.0).try_for_each(|slot| self.programs.remove(&slot))?;
        self.flows.remove(&0)
    }

    /// Of the newest former program that has another. `None` if its keys are not laid out as ours.
    fn former_flows(&self) -> Result<Option<MapHandle>, Error> {
        let mut programs = BTreeSet::new();
        for slot in 0..types::role::ROLE_COUNT.0 {
            programs.extend(self.programs.get(&slot)?);
        }
        let own = Layout::of_pinned(&self.own_flows)?;
        let own_id = self.own_flows.info().map_err(Error::Former)?.info.id;
        for program in programs.into_iter().rev() {
            for id in maps_of(program).map_err(Error::Former)? {
                let map = MapHandle::from_map_id(id).map_err(Error::Former)?;
                if id != own_id && map.name() == self.own_flows.name() {
                    return Ok(Layout::of_pinned(&map)?.matches(&own).then_some(map));
                }
            }
        }
        Ok(None)
    }
}

/// libbpf-rs can only ask this of all programs in turn, and takes an error with any for the end.
fn maps_of(program: u32) -> libbpf_rs::Result<Vec<u32>> {
    let program = Program::fd_from_id(program)?;
    let mut ids = vec![0_u32; MAPS_PER_PROGRAM];
    let mut info = libbpf_sys::bpf_prog_info {
        nr_map_ids: ids.len() as u32,
        map_ids: ids.as_mut_ptr() as u64,
        ..Default::default()
    };
    let mut size = size_of_val(&info) as u32;
    // SAFETY: the kernel writes no more than `size` bytes to `info`, and `nr_map_ids` ids to `ids`.
    match unsafe { libbpf_sys::bpf_prog_get_info_by_fd(program.as_raw_fd(), &mut info, &mut size) }
    {
        0 => ids.truncate(info.nr_map_ids as usize),
        error => return Err(libbpf_rs::Error::from_raw_os_error(-error)),
    }
    Ok(ids)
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
