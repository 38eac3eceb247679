//! Loads the programs, attaches them to links, and runs those that tend the connection table.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{PrintLevel, Program, ProgramInput, ProgramMut, TC_INGRESS, TcHook};
use seine_datapath::{DropReason, EGRESS_VNI};
use seine_model::wiring::{self, FILTER_HANDLE, FILTER_PRIORITY};

use crate::map::Map;
use crate::pins::Pins;
use crate::skeleton::{OpenSwitchSkel, SwitchMaps, SwitchSkel, SwitchSkelBuilder, types};
use crate::succession::Succession;
use crate::{Error, Options};

/// Other programs may share the transport link. Most take the first priorities, and so come first.
const TRANSPORT_PRIORITY: u32 = 24_080;

const DROP_REASONS: [(types::drop_reason, DropReason); 18] = [
    (types::drop_reason::DROP_MALFORMED, DropReason::Malformed),
    (
        types::drop_reason::DROP_UNSUPPORTED,
        DropReason::Unsupported,
    ),
    (types::drop_reason::DROP_NOT_UNICAST, DropReason::NotUnicast),
    (
        types::drop_reason::DROP_SPOOFED_SOURCE,
        DropReason::SpoofedSource,
    ),
    (
        types::drop_reason::DROP_UNKNOWN_TUNNEL_PEER,
        DropReason::UnknownTunnelPeer,
    ),
    (types::drop_reason::DROP_NO_ROUTE, DropReason::NoRoute),
    (types::drop_reason::DROP_NO_ENDPOINT, DropReason::NoEndpoint),
    (
        types::drop_reason::DROP_NO_CONNECTION,
        DropReason::NoConnection,
    ),
    (types::drop_reason::DROP_TABLE_FULL, DropReason::TableFull),
    (
        types::drop_reason::DROP_NO_SOURCE_PORT,
        DropReason::NoSourcePort,
    ),
    (
        types::drop_reason::DROP_ORPHAN_FRAGMENT,
        DropReason::OrphanFragment,
    ),
    (types::drop_reason::DROP_TOO_BIG, DropReason::TooBig),
    (types::drop_reason::DROP_INTERNAL, DropReason::Internal),
    (
        types::drop_reason::DROP_EGRESS_POLICY,
        DropReason::EgressPolicy,
    ),
    (
        types::drop_reason::DROP_INGRESS_POLICY,
        DropReason::IngressPolicy,
    ),
    (
        types::drop_reason::DROP_POLICY_MISSING,
        DropReason::PolicyMissing,
    ),
    (
        types::drop_reason::DROP_NO_EGRESS_OWNER,
        DropReason::NoEgressOwner,
    ),
    (
        types::drop_reason::DROP_SOURCE_NOT_ALLOWED,
        DropReason::SourceNotAllowed,
    ),
];

pub fn drop_reason(number: u32) -> Option<DropReason> {
    let mut reasons = DROP_REASONS.into_iter();
    reasons.find_map(|(known, reason)| (known.0 == number).then_some(reason))
}

/// What is behind a link, which decides the program on it.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Pod,
    Gateway,
    Tunnel,
    Transport,
}

#[derive(Clone, Debug)]
pub struct Link {
    pub name: String,
    pub index: u32,
}

impl Link {
    pub fn named(name: impl ToString) -> Result<Self, Error> {
        let name = name.to_string();
        match nix::net::if_::if_nametoindex(name.as_str()) {
            Ok(index) => Ok(Self { name, index }),
            Err(source) => Err(Error::Link { link: name, source }),
        }
    }
}

/// The place of a role's program on the link with this index.
pub fn hook(program: BorrowedFd<'_>, role: Role, index: u32) -> TcHook {
    let priority = match role {
        Role::Transport => TRANSPORT_PRIORITY,
        Role::Pod | Role::Gateway | Role::Tunnel => FILTER_PRIORITY,
    };
    *TcHook::new(program)
        .ifindex(index.cast_signed())
        .attach_point(TC_INGRESS)
        .handle(FILTER_HANDLE)
        .priority(priority)
        .replace(true)
}

pub struct Programs {
    skeleton: SwitchSkel<'static>,
    drops: Map<u32, u64>,
    succession: Succession,
    has_attached: Cell<bool>,
}

impl Programs {
    pub fn load(options: &Options, pins: &mut Pins) -> Result<Self, Error> {
        libbpf_rs::set_print(Some((PrintLevel::Warn, seine_datapath::log_libbpf)));
        let mut open = open_skeleton(options).map_err(Error::Load)?;
        pins.place(open.open_object_mut())?;
        let skeleton = open.load().map_err(Error::Load)?;
        Ok(Self {
            drops: Map::of(&skeleton.maps.drops)?,
            succession: Succession::open(&skeleton.maps)?,
            has_attached: Cell::new(false),
            skeleton,
        })
    }

    pub fn maps(&self) -> &SwitchMaps<'static> {
        &self.skeleton.maps
    }

    pub fn attach(&self, role: Role, link: &Link) -> Result<(), Error> {
        if self.is_waiting()
            && let Ok(former) = self.hook(role, link.index).query()
            && !self.is_attached(role, link)
        {
            do_without(self.succession.keep(role, former));
        }
        self.has_attached.set(true);
        let attached = self
            .hook(role, link.index)
            .create()
            .and_then(|mut hook| hook.attach());
        attached.map(drop).map_err(|source| Error::Attach {
            link: link.name.clone(),
            source,
        })
    }

    /// Has each program that is attached from now on leave all packets to the one that it replaces.
    /// Does nothing once any is attached, as the former ones are then out of date.
    pub fn wait(&mut self) -> Result<(), Error> {
        if !self.has_attached.get() {
            self.globals()?.succession = types::succession::SUCCESSION_WAITING;
        }
        Ok(())
    }

    /// Ends `wait` on all links at once. `copy` is to copy the connections of the former programs,
    /// which they carry until it has.
    pub fn take_over(
        &mut self,
        mut copy: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if !self.is_waiting() {
            return copy(self);
        }
        do_without(self.succession.show_flows());
        let phases = [
            types::succession::SUCCESSION_TAKING_OVER,
            types::succession::SUCCESSION_ENDING,
        ];
        let copied = phases.into_iter().try_for_each(|phase| {
            self.globals()?.succession = phase;
            // Again, to wait for the packets that were left to the former programs just before.
            do_without(self.succession.show_flows());
            copy(self)
        });
        self.globals()?.succession = types::succession::SUCCESSION_NONE;
        copied.and(self.succession.release())
    }

    fn is_waiting(&self) -> bool {
        let globals = self.skeleton.maps.bss_data.as_deref();
        globals.is_some_and(|it| it.succession == types::succession::SUCCESSION_WAITING)
    }

    /// Whether the link runs this process's program, and not an earlier agent's or none.
    pub fn is_attached(&self, role: Role, link: &Link) -> bool {
        let ids = (
            self.hook(role, link.index).query(),
            Program::id_from_fd(self.program(role)),
        );
        matches!(ids, (Ok(attached), Ok(ours)) if attached == ours)
    }

    /// Removes any agent's program. The link may be gone, or have none.
    pub fn detach(&self, role: Role, index: u32) {
        if let Err(error) = self.hook(role, index).detach() {
            tracing::debug!(index, %error, "no program was detached");
        }
    }

    fn hook(&self, role: Role, index: u32) -> TcHook {
        hook(self.program(role), role, index)
    }

    fn program(&self, role: Role) -> BorrowedFd<'_> {
        let programs = &self.skeleton.progs;
        match role {
            Role::Pod => programs.from_pod.as_fd(),
            Role::Gateway => programs.from_gateway.as_fd(),
            Role::Tunnel => programs.from_tunnel.as_fd(),
            Role::Transport => programs.from_transport.as_fd(),
        }
    }

    /// Returns how many of these slots still hold a connection.
    pub fn sweep(&mut self, first: u32, count: u32) -> Result<u32, Error> {
        self.globals()?.sweep_job = types::sweep_job {
            first,
            count,
            ..Default::default()
        };
        run(&self.skeleton.progs.sweep)?;
        Ok(self.globals()?.sweep_job.live)
    }

    /// Returns whether the table took the connection.
    pub fn import(&mut self, connection: types::connection) -> Result<bool, Error> {
        self.globals()?.import_job = connection;
        Ok(run(&self.skeleton.progs.import)? == 0)
    }

    fn globals(&mut self) -> Result<&mut types::bss, Error> {
        let globals = self.skeleton.maps.bss_data.as_deref_mut();
        globals.ok_or_else(|| Error::Layout {
            name: ".bss".to_owned(),
        })
    }

    pub fn drops(&self) -> Result<BTreeMap<DropReason, u64>, Error> {
        let total = |(index, reason): (types::drop_reason, DropReason)| {
            Ok((reason, self.drops.get_per_cpu(&index.0)?.iter().sum()))
        };
        DROP_REASONS.into_iter().map(total).collect()
    }
}

/// The programs are replaced all the same.
fn do_without(step: Result<(), Error>) {
    if let Err(error) = step {
        let error = seine_model::WriteError::from(error);
        tracing::warn!(%error, "a connection that is opened just now may lose a packet");
    }
}

fn open_skeleton(options: &Options) -> libbpf_rs::Result<OpenSwitchSkel<'static>> {
    // Room for one pointer, which the skeleton borrows for life. The object itself is freed with it.
    let storage = Box::leak(Box::new(MaybeUninit::uninit()));
    let mut open = SwitchSkelBuilder::default().open(storage)?;
    let limits = options.connections;

    // The programs add these to the time since boot, in 32 bits.
    let seconds = |idle: Duration| idle.as_secs().min((u32::MAX / 2).into()) as u32;
    if let Some(constants) = open.maps.rodata_data.as_deref_mut() {
        constants.connection_capacity = limits.capacity;
        constants.tcp_idle_seconds = seconds(limits.tcp_idle);
        constants.udp_idle_seconds = seconds(limits.udp_idle);
        constants.tunnel_vni = wiring::TUNNEL_VNI;
        constants.egress_vni = EGRESS_VNI;
        constants.from_node_mark = wiring::FROM_NODE_MARK;
        constants.unjudged_mark = wiring::UNJUDGED_MARK;
        constants.egress_reply_mark = wiring::EGRESS_REPLY_MARK;
        constants.log_rate = options.log_rate;
        constants.gateway_mac = wiring::GATEWAY_MAC.0;
        constants.port_mac = wiring::PORT_MAC.0;
    }
    open.maps.connections.set_max_entries(limits.capacity)?;
    open.maps
        .flows
        .set_max_entries(limits.capacity.saturating_mul(2))?;
    // Each CPU sets aside 128 entries of an LRU map, which must leave some for the others.
    let cpus = u32::try_from(libbpf_rs::num_possible_cpus()?).unwrap_or(u32::MAX);
    open.maps
        .datagrams
        .set_max_entries(cpus.max(32).saturating_mul(256))?;
    open.maps.services.set_max_entries(options.max_services)?;
    // A Service's old and new endpoints exist side by side for a moment, even in a full table.
    open.maps
        .endpoints
        .set_max_entries(options.max_endpoints.saturating_mul(2))?;

    Ok(open)
}

fn run(program: &ProgramMut<'_>) -> Result<u32, Error> {
    // A tc program cannot run without a packet, though these never look at it.
    let input = ProgramInput {
        data_in: Some(&[0; 64]),
        ..Default::default()
    };
    Ok(program.test_run(input).map_err(Error::Upkeep)?.return_value)
}
