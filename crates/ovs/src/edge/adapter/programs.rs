//! Loads and attaches the programs of `bpf/adapter.bpf.c`.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd};

use libbpf_rs::query::{ProgInfoIter, ProgInfoQueryOptions};
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{ErrorKind, MapCore, MapFlags, MapHandle, PrintLevel, Program, TC_INGRESS, TcHook};
use nix::net::if_::if_nametoindex;
use seine_model::NodeNetwork;
use seine_model::wiring::{
    FILTER_HANDLE, FILTER_PRIORITY, GATEWAY_DUCT, GATEWAY_MAC, GATEWAY_PORT, PORT_MAC, TUNNEL,
    TUNNEL_DUCT,
};

use self::skeleton::{AdapterSkel, AdapterSkelBuilder};
use crate::edge::mac_number;
use crate::edge::name;

#[allow(
    clippy::all,
    clippy::restriction,
    unsafe_op_in_unsafe_fn,
    unused_qualifications,
    reason = "generated"
)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/adapter.rs"));
}

/// What the programs are loaded for. Links are given by index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    gateway: u32,
    gateway_duct: u32,
    tunnel: Option<u32>,
    tunnel_duct: u32,
    tunnel_checksum: bool,
}

impl Settings {
    pub fn of(node: &NodeNetwork) -> io::Result<Self> {
        Ok(Self {
            gateway: index_of(node.gateway.as_str())?,
            gateway_duct: index_of(GATEWAY_DUCT.far)?,
            tunnel: node.tunnel.map(|_| index_of(TUNNEL)).transpose()?,
            tunnel_duct: index_of(TUNNEL_DUCT.far)?,
            tunnel_checksum: node.tunnel.is_some_and(|tunnel| tunnel.checksum),
        })
    }
}

pub struct Programs {
    skeleton: AdapterSkel<'static>,
    settings: Settings,
}

impl Programs {
    pub fn load(settings: Settings) -> io::Result<Self> {
        libbpf_rs::set_print(Some((PrintLevel::Warn, seine_datapath::log_libbpf)));
        let skeleton = load_skeleton(settings)
            .map_err(|cause| failed("load the programs of the netdev datapath", cause))?;
        Ok(Self { skeleton, settings })
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// The switch's ends come first, so that nothing is sent to one that is not guarded.
    fn places(&self) -> impl Iterator<Item = (&'static str, BorrowedFd<'_>)> {
        let programs = &self.skeleton.progs;
        let always = [
            (GATEWAY_DUCT.port, programs.discard.as_fd()),
            (TUNNEL_DUCT.port, programs.discard.as_fd()),
            (GATEWAY_DUCT.far, programs.to_gateway.as_fd()),
            (TUNNEL_DUCT.far, programs.to_tunnel.as_fd()),
            (GATEWAY_PORT, programs.from_gateway.as_fd()),
        ];
        let tunnel = self.settings.tunnel;
        let tunnel = tunnel.map(|_| (TUNNEL, programs.from_tunnel.as_fd()));
        always.into_iter().chain(tunnel)
    }

    pub fn attach(&self) -> io::Result<()> {
        self.places()
            .try_for_each(|(link, program)| attach(link, program))
    }

    pub fn are_attached(&self) -> bool {
        self.places().all(|(link, program)| runs(link, program))
    }

    pub fn guard(&self, link: &str) -> io::Result<()> {
        attach(link, self.skeleton.progs.discard.as_fd())
    }

    /// Any program counts, since every load's does the same and a Pod's row is not written for one.
    pub fn guards(&self, link: &str) -> bool {
        attached_to(link, self.skeleton.progs.discard.as_fd())
            .and_then(|id| libbpf_rs::ProgramHandle::from_prog_id(id).ok())
            .is_some_and(|program| program.name() == self.skeleton.progs.discard.name())
    }

    pub fn add_name(&self, address: Ipv6Addr) -> io::Result<()> {
        let (maps, name) = (&self.skeleton.maps, name(address.into()).to_ne_bytes());
        let octets = address.octets();
        (maps.seine_addresses.update(&name, &octets, MapFlags::ANY))
            .and_then(|()| maps.seine_names.update(&octets, &name, MapFlags::ANY))
            .map_err(|cause| failed(format_args!("add the tunnel address {address}"), cause))
    }

    pub fn remove_name(&self, address: Ipv6Addr) -> io::Result<()> {
        let (maps, name) = (&self.skeleton.maps, name(address.into()).to_ne_bytes());
        let deleted = [
            maps.seine_names.delete(&address.octets()),
            maps.seine_addresses.delete(&name),
        ];
        let mut errors = deleted.into_iter().filter_map(Result::err);
        match errors.find(|error| error.kind() != ErrorKind::NotFound) {
            Some(cause) => Err(failed(
                format_args!("remove the tunnel address {address}"),
                cause,
            )),
            None => Ok(()),
        }
    }
}

/// Those that the attached programs have names for, whichever process loaded them.
pub fn addresses_in_use() -> io::Result<BTreeSet<Ipv6Addr>> {
    // A query reads no program, but libbpf-rs wants some descriptor for one.
    let unused = File::open("/dev/null")?;
    let Some(id) = attached_to(TUNNEL_DUCT.far, unused.as_fd()) else {
        return Ok(BTreeSet::new());
    };
    let options = ProgInfoQueryOptions::default().include_map_ids(true);
    let program = ProgInfoIter::with_query_opts(options).find(|program| program.id == id);
    let mut addresses = BTreeSet::new();
    for id in program.into_iter().flat_map(|program| program.map_ids) {
        let unreadable = |cause| failed("read the former tunnel addresses", cause);
        let map = MapHandle::from_map_id(id).map_err(unreadable)?;
        if map.name() != "seine_addresses" {
            continue;
        }
        for name in map.keys() {
            let value = map.lookup(&name, MapFlags::ANY).map_err(unreadable)?;
            let octets = value.and_then(|value| <[u8; 16]>::try_from(value).ok());
            addresses.extend(octets.map(Ipv6Addr::from));
        }
    }
    Ok(addresses)
}

fn load_skeleton(settings: Settings) -> libbpf_rs::Result<AdapterSkel<'static>> {
    // Room for one pointer, which the skeleton borrows for life. The object itself is freed with it.
    let storage = Box::leak(Box::new(MaybeUninit::uninit()));
    let mut open = AdapterSkelBuilder::default().open(storage)?;
    if let Some(constants) = open.maps.rodata_data.as_deref_mut() {
        constants.gateway = settings.gateway;
        constants.gateway_duct = settings.gateway_duct;
        constants.tunnel = settings.tunnel.unwrap_or(0);
        constants.tunnel_duct = settings.tunnel_duct;
        constants.tunnel_checksum = settings.tunnel_checksum.into();
        constants.gateway_mac = mac_number(GATEWAY_MAC);
        constants.port_mac = mac_number(PORT_MAC);
    }
    open.load()
}

fn index_of(link: &str) -> io::Result<u32> {
    if_nametoindex(link).map_err(|cause| failed(format_args!("find link {link}"), cause))
}

fn hook(index: u32, program: BorrowedFd<'_>) -> TcHook {
    *TcHook::new(program)
        .ifindex(index.cast_signed())
        .attach_point(TC_INGRESS)
        .handle(FILTER_HANDLE)
        .priority(FILTER_PRIORITY)
        .replace(true)
}

fn attach(link: &str, program: BorrowedFd<'_>) -> io::Result<()> {
    let created = hook(index_of(link)?, program).create();
    match created.and_then(|mut hook| hook.attach()) {
        Ok(_) => Ok(()),
        Err(cause) => Err(failed(format_args!("attach a program to {link}"), cause)),
    }
}

fn attached_to(link: &str, any: BorrowedFd<'_>) -> Option<u32> {
    hook(index_of(link).ok()?, any).query().ok()
}

fn runs(link: &str, program: BorrowedFd<'_>) -> bool {
    Program::id_from_fd(program).is_ok_and(|ours| attached_to(link, program) == Some(ours))
}

fn failed(action: impl Display, cause: impl Display) -> io::Error {
    io::Error::other(format!("cannot {action}: {cause:#}"))
}
