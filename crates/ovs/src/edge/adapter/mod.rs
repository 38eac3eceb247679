//! The tc programs that stand between the userspace datapath and the gateway and tunnel.
//!
//! ```text
//!  GATEWAY_PORT ── from_gateway ─▶ ═ GATEWAY_DUCT ═ switch
//!       gateway ◀── to_gateway ───
//!        TUNNEL ── from_tunnel ──▶ ═ TUNNEL_DUCT ══ switch
//!               ◀── to_tunnel ────
//! ```
//!
//! The switch's socket sees a frame before any tc program does, so it cannot sit on those two links
//! themselves. The attachments keep the programs and their maps alive while no agent runs.

mod programs;

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv6Addr};

use seine_model::{NodeNetwork, PodLink};

use self::programs::{Programs, Settings};

/// Use it in the Node's network namespace.
pub struct Adapter {
    /// `None` until the Node's links are known.
    programs: Option<Programs>,
    named: BTreeSet<Ipv6Addr>,
}

impl Adapter {
    /// Changes nothing, and takes over the addresses that an earlier agent's programs know.
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            programs: None,
            named: programs::addresses_in_use()?,
        })
    }

    /// Attaches the programs, each in place of its predecessor. The host has made the links.
    pub fn set_node(&mut self, node: &NodeNetwork) -> io::Result<()> {
        let settings = Settings::of(node)?;
        let programs = match &mut self.programs {
            Some(programs) if programs.settings() == settings => programs,
            slot => {
                let programs = Programs::load(settings)?;
                for address in &self.named {
                    programs.add_name(*address)?;
                }
                slot.insert(programs)
            }
        };
        programs.attach()?;
        let mut own = node.transport.addresses.iter();
        own.try_for_each(|address| self.learn(address))
    }

    /// Whether the links run this process's programs, as made for this row.
    pub fn has_node(&self, node: &NodeNetwork) -> bool {
        self.programs.as_ref().is_some_and(|programs| {
            Settings::of(node).is_ok_and(|settings| settings == programs.settings())
                && programs.are_attached()
        })
    }

    /// Comes before any flow has this outer address's [`super::name`].
    pub fn learn(&mut self, address: IpAddr) -> io::Result<()> {
        if let IpAddr::V6(address) = address
            && !self.named.contains(&address)
        {
            if let Some(programs) = &self.programs {
                programs.add_name(address)?;
            }
            self.named.insert(address);
        }
        Ok(())
    }

    /// Forgets all other addresses.
    pub fn retain(&mut self, wanted: &BTreeSet<IpAddr>) -> io::Result<()> {
        let named = self.named.iter().copied();
        let stale: Vec<_> = named.filter(|a| !wanted.contains(&(*a).into())).collect();
        for address in stale {
            if let Some(programs) = &self.programs {
                programs.remove_name(address)?;
            }
            self.named.remove(&address);
        }
        Ok(())
    }

    /// Keeps a Pod's frames from the Node's own stack, which would get them beside the switch.
    pub fn guard_pod(&self, link: PodLink) -> io::Result<()> {
        let programs = self.programs.as_ref();
        let programs = programs.ok_or_else(|| io::Error::other("the Node's row is not written"))?;
        programs.guard(&link.to_string())
    }

    pub fn guards_pod(&self, link: PodLink) -> bool {
        let programs = self.programs.as_ref();
        programs.is_some_and(|programs| programs.guards(&link.to_string()))
    }
}
