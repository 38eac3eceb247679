//! The clusters that a benchmark runs on.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::error::Context;
use crate::site::{Lock, Site};
use crate::{Datapath, Error, Lab, Network, Options, Result, start};

/// The clusters started for this run, which are removed when it ends.
#[derive(Default)]
pub struct Borrowed {
    sites: Vec<Site>,
    /// The right to the peers' sites: a name that one process can hold, and no longer than it lives.
    claim: Option<UnixDatagram>,
}

impl Borrowed {
    /// The running lab, or else a new one, with Seine on at least this many Nodes. The caller
    /// holds the lock.
    pub fn lab(
        &mut self,
        nodes: u8,
        datapath: Option<Datapath>,
        progress: impl Fn(&str),
    ) -> Result<Lab> {
        let lab = match Lab::open() {
            Err(Error::NotRunning) => {
                progress("Starting a lab");
                let options = Options {
                    nodes,
                    datapath: datapath.unwrap_or(Datapath::Ebpf),
                    ..Options::default()
                };
                self.start(Site::Main, &options)?
            }
            lab => lab?,
        };
        lab.require_seine()?;
        if datapath.is_some_and(|wanted| wanted != lab.options.datapath) {
            return Err(Error::Invalid(
                "the running lab has the other datapath; run `seine-lab down` first".into(),
            ));
        }
        if lab.nodes().len() < nodes.into() {
            return Err(Error::Invalid(format!(
                "the benchmark needs a lab with {nodes} Nodes or more"
            )));
        }
        Ok(lab)
    }

    /// A new cluster beside the lab. The caller holds the lock.
    pub fn peer(&mut self, options: &Options) -> Result<Lab> {
        if self.claim.is_none() {
            let name = SocketAddr::from_abstract_name("seine-lab-peers");
            let claim = name.and_then(|name| UnixDatagram::bind_addr(&name));
            self.claim = Some(claim.could_not("start a cluster beside another benchmark's")?);
        }
        let free = Site::peers()
            .into_iter()
            .find(|site| !self.sites.contains(site));
        let site = free.ok_or_else(|| Error::Invalid("no room for another cluster".into()))?;
        // An interrupted run leaves one.
        site.destroy()?;
        self.start(site, options)
    }

    /// A new cluster of one Node beside the lab, for a benchmark that would spoil the lab itself.
    pub fn single(&mut self, network: Network, datapath: Option<Datapath>) -> Result<Lab> {
        let _lock = Lock::take()?;
        self.peer(&Options {
            nodes: 1,
            network,
            datapath: datapath.unwrap_or(Datapath::Ebpf),
            ..Options::default()
        })
    }

    fn start(&mut self, site: Site, options: &Options) -> Result<Lab> {
        let lab = start::start(site, options, &|_| ())?;
        self.sites.push(site);
        Ok(lab)
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        for site in &self.sites {
            if let Err(error) = Lock::wait().and_then(|_lock| site.destroy()) {
                eprintln!("{error}; run `seine-lab down`");
            }
        }
    }
}
