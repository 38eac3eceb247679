//! Keeps both daemons running.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::database::{self, Contents};
use super::process::Process;
use super::{Daemon, Error, RunDir, kernel};
use crate::DatapathType;

/// The least time between two starts of a daemon that keeps dying.
const PACE: Duration = Duration::from_secs(1);

enum Event {
    /// With the process's id.
    Ended(u32),
    Stop,
}

/// The daemons stop when this is dropped. They die with the thread that started them, so that no
/// crash leaves them behind.
pub struct Supervisor {
    run_dir: RunDir,
    datapath: DatapathType,
    // In the order of stopping.
    switch: Option<Process>,
    database: Option<Process>,
    events: Receiver<Event>,
    sender: Sender<Event>,
    _lock: File,
}

/// Ends [`Supervisor::watch`] from another thread.
pub struct Stopper(Sender<Event>);

impl Stopper {
    pub fn stop(&self) {
        drop(self.0.send(Event::Stop));
    }
}

impl Supervisor {
    /// Returns once both daemons answer, in the calling thread's namespaces.
    pub fn start(run_dir: RunDir, datapath: DatapathType) -> Result<Self, Error> {
        kernel::require_module(datapath)?;
        kernel::outwait_boot(datapath);
        let lock = claim(&run_dir)?;
        kernel::require_no_other_switch()?;
        let (sender, events) = mpsc::channel();
        let mut supervisor = Self {
            run_dir,
            datapath,
            switch: None,
            database: None,
            events,
            sender,
            _lock: lock,
        };
        supervisor.start_missing()?;
        Ok(supervisor)
    }

    pub fn stopper(&self) -> Stopper {
        Stopper(self.sender.clone())
    }

    /// Starts each daemon again when it ends. Returns when told to, or if one does not start.
    pub fn watch(&mut self) -> Result<(), Error> {
        while let Ok(Event::Ended(id)) = self.events.recv() {
            let resume = self.bury(id);
            while let Ok(event) = self.events.recv_timeout(resume - Instant::now()) {
                match event {
                    Event::Ended(id) => drop(self.bury(id)),
                    Event::Stop => return Ok(()),
                }
            }
            self.start_missing()?;
        }
        Ok(())
    }

    /// Returns when the daemon may start again.
    fn bury(&mut self, id: u32) -> Instant {
        let mut pause = Duration::ZERO;
        for (daemon, place) in [
            (Daemon::Database, &mut self.database),
            (Daemon::Switch, &mut self.switch),
        ] {
            if let Some(mut process) = place.take_if(|process| process.id() == id) {
                let status = process.stop().map(|status| status.to_string());
                warn!(status, "{daemon} has ended, and will be started again");
                pause = PACE.saturating_sub(process.age());
            }
        }
        Instant::now() + pause
    }

    fn start_missing(&mut self) -> Result<(), Error> {
        if self.database.is_none() {
            if database::prepare(&self.run_dir)? == Contents::Empty {
                // It would delete the bridge, and the agent would see no restart.
                self.switch = None;
            }
            self.database = Some(self.launch(Daemon::Database)?);
        }
        if self.switch.is_none() {
            database::ready_for_switch(&self.run_dir, self.datapath)?;
            self.switch = Some(self.launch(Daemon::Switch)?);
        }
        Ok(())
    }

    fn launch(&self, daemon: Daemon) -> Result<Process, Error> {
        let sender = self.sender.clone();
        let on_end = move |id| drop(sender.send(Event::Ended(id)));
        let process = Process::start(daemon, &self.run_dir, on_end)?;
        info!(pid = process.id(), "{daemon} is running");
        Ok(process)
    }
}

/// Makes the folder, locks it, and clears what daemons that were killed have left in it.
fn claim(run_dir: &RunDir) -> Result<File, Error> {
    let path = run_dir.path();
    let failed = |verb| Error::failed_to(format!("{verb} {}", path.display()));
    // Whoever reaches the sockets controls the Node's network.
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.map_err(failed("make"))?;
    let lock = File::open(path).map_err(failed("open"))?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Error::RunDirInUse(path.into()),
        TryLockError::Error(cause) => failed("lock")(cause),
    })?;
    for entry in fs::read_dir(path).map_err(failed("read"))?.flatten() {
        let name = entry.file_name();
        let name = name.to_string_lossy();
        let is_alias = entry.file_type().is_ok_and(|kind| kind.is_symlink());
        if is_alias && name.starts_with("ovs") && name.ends_with(".ctl") {
            drop(fs::remove_file(entry.path()));
        }
    }
    Ok(lock)
}
