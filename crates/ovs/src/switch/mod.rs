//! One run of `ovs-vswitchd`: what the agent sends its bridge, and reads from it.

mod wire;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::{io, mem};

pub use self::wire::Selection;
use self::wire::Wire;
use crate::daemon::{Control, Error, RunDir};
use crate::install::{Bundle, Installed, Listed};
use crate::openflow::GroupId;
use crate::render::trap::{ANSWER_METER, LOG_METER, WATCH_METER};
use crate::{DatapathType, Options};

/// Rejects, refusals and advertisements a second. The agent can make several times as many.
const ANSWER_RATE: u32 = 10_000;

pub struct Switch {
    run_dir: RunDir,
    socket: PathBuf,
    control: RefCell<Control>,
    /// It forwards by what its predecessor had cached, and not by its flows.
    pub is_waiting: bool,
}

impl Switch {
    /// `control` was connected before the bridge was made, so that a restart since then shows.
    pub fn new(options: &Options, mut control: Control, is_waiting: bool) -> Result<Self, Error> {
        if options.datapath == DatapathType::Netdev {
            // Where two cached flows overlap, 3.1.0 can give new actions to the wrong one, which
            // lets denied packets pass. Flows without wildcards never overlap.
            control.call("upcall/disable-megaflows", &[])?;
        }
        let switch = Self {
            run_dir: options.run_dir.clone(),
            socket: options.run_dir.management_socket(&options.bridge),
            control: control.into(),
            is_waiting,
        };
        switch.set_meters(&[
            (LOG_METER, options.log_rate),
            (ANSWER_METER, ANSWER_RATE),
            (WATCH_METER, options.log_rate),
        ])?;
        Ok(switch)
    }

    pub fn is_alive(&self) -> bool {
        self.control.borrow().is_alive() && self.socket.exists()
    }

    fn read<T>(&self, job: impl FnOnce(&mut Wire) -> io::Result<T>) -> Result<T, Error> {
        let read = Wire::connect(&self.socket).and_then(|mut wire| job(&mut wire));
        read.map_err(Error::failed_to("read the bridge's flows"))
    }

    fn ofctl(&self, command: &str, argument: Option<&str>, input: &str) -> Result<String, Error> {
        self.run_dir.ofctl(&self.socket, command, argument, input)
    }

    /// Changing a meter resets its count, so one that is right is left alone.
    fn set_meters(&self, rates: &[(u32, u32)]) -> Result<(), Error> {
        let listing = self.ofctl("dump-meters", None, "")?;
        let listing = Vec::from_iter(listing.split_whitespace()).join(" ") + " ";
        for (id, rate) in rates {
            let (name, burst) = (format!("meter={id} "), rate.saturating_mul(2));
            let bands = format!("type=drop rate={rate} burst_size={burst} ");
            let meter = format!("{name}pktps burst stats bands= {bands}");
            let command = match listing.contains(&name) {
                true if listing.contains(&meter) => continue,
                true => "mod-meter",
                false => "add-meter",
            };
            self.ofctl(command, Some(&meter.replace("= ", "=")), "")?;
        }
        Ok(())
    }

    /// Returns when the next packet goes by the new flows.
    pub fn commit(&self, bundle: &Bundle<'_>) -> Result<(), Error> {
        // Packets that cached flows have not reported yet would count for the new flows.
        self.revalidate(1)?;
        let text = bundle.to_string();
        let sent = self.ofctl("bundle", Some("-"), &text);
        sent.map_err(|error| name_line(error, &text))?;
        // Otherwise a successor has it, and lacks all the rest.
        match self.is_alive() {
            true => self.settle(),
            false => Err(Error::Detached),
        }
    }

    /// Returns when every cached flow has been checked against the tables, and its packets counted.
    pub fn settle(&self) -> Result<(), Error> {
        // The first round may have begun too early.
        self.revalidate(2)
    }

    fn revalidate(&self, rounds: u8) -> Result<(), Error> {
        if self.is_waiting {
            return Ok(());
        }
        let mut wire = Wire::connect(&self.socket)
            .and_then(|mut wire| wire.barrier().map(|()| wire))
            .map_err(Error::failed_to("reach the bridge"))?;
        for _ in 0..rounds {
            let mut control = self.control.borrow_mut();
            let mut is_poked = false;
            // The main thread can miss the end of a round. With the kernel's datapath nothing else
            // wakes it, and it would answer after the next, half a second later.
            control.wait("revalidator/wait", || {
                match mem::replace(&mut is_poked, true) {
                    false => wire.poke(),
                    true => wire.barrier(),
                }
            })?;
        }
        Ok(())
    }

    pub fn flows(&self, selection: Selection) -> Result<Vec<Listed>, Error> {
        self.read(|wire| wire.flows(selection))
    }

    pub fn groups(&self) -> Result<BTreeSet<GroupId>, Error> {
        self.read(Wire::groups)
    }

    /// The packets that each meter has held back.
    pub fn meters(&self) -> Result<BTreeMap<u32, u64>, Error> {
        self.read(Wire::meters)
    }

    /// How many more flows there are than were written. Those that are learned do not count.
    pub fn flow_surplus(&self, installed: &Installed) -> Result<i64, Error> {
        /// Open vSwitch keeps flows of its own there.
        const HIDDEN: u8 = 254;
        let tables = self.read(Wire::flow_counts)?.into_iter();
        let ours =
            tables.filter(|(table, _)| table.0 != HIDDEN && !installed.is_learned_into(*table));
        let found: i64 = ours.map(|(_, count)| i64::from(count)).sum();
        Ok(found - installed.flow_count() as i64)
    }
}

/// `ovs-ofctl` gives only the number of a line that it cannot read.
fn name_line(mut error: Error, input: &str) -> Error {
    if let Error::Refused { complaint, .. } = &mut error
        && let Some(number) = complaint
            .split(" -:")
            .nth(1)
            .and_then(|it| it.split(':').next())
        && let Some(index) = number
            .parse::<usize>()
            .ok()
            .and_then(|it| it.checked_sub(1))
        && let Some(line) = input.lines().nth(index)
    {
        *complaint = format!("{complaint}, in {line:.400}");
    }
    error
}
