//! Keeps the controller's last view on disk, for an agent that starts while no controller answers.
//!
//! The file is written after the kernel, so it may be the older of the two, and must then never
//! replace the kernel's rows. A marker says so. It is set before a change goes to the kernel and
//! cleared once the file has caught up, and like the kernel's rows it is lost in a reboot.

mod format;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use seine_model::policy::{Delta, View};
use tracing::{info, warn};

use crate::file::{self, Durability};
pub use format::Unusable;

/// Members change all the time in a busy cluster, and no status waits for them.
const MEMBERS_DELAY: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(2);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct SavedView {
    node_name: String,
    path: PathBuf,
    marker: PathBuf,
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

#[derive(Default)]
struct Backlog {
    /// When to save next. `None` if nothing has changed since the last save began.
    due: Option<Instant>,
    marker: Marker,
    failing: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Marker {
    /// This process has changed nothing that the file lacks.
    #[default]
    Needless,
    Set,
    /// So the file is removed instead, whenever it is behind.
    Unsettable,
}

/// How long the save of `delta` may wait. `None` if it changes nothing.
pub fn patience(view: &View, delta: &Delta) -> Option<Duration> {
    if !delta.policies.is_empty() || !delta.pods.is_empty() || delta.restricted != view.restricted {
        return Some(Duration::ZERO);
    }
    (!delta.members.is_empty()).then_some(MEMBERS_DELAY)
}

impl SavedView {
    pub fn new(node_name: &str, state_dir: &Path, run_dir: &Path) -> Self {
        Self {
            node_name: node_name.to_owned(),
            path: state_dir.join("policy.view"),
            marker: run_dir.join("policy.unsaved"),
            backlog: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The view may be stale; see [`Self::check_current`].
    pub fn read(&self) -> Result<View, Unusable> {
        match file::read(&self.path) {
            Ok(bytes) => format::decode(&self.node_name, &bytes),
            Err(error) if error.kind() == ErrorKind::NotFound => Err(Unusable::Missing),
            Err(error) => Err(Unusable::Unreadable(error)),
        }
    }

    pub fn check_current(&self) -> Result<(), Unusable> {
        match self.marker.try_exists() {
            Ok(false) => Ok(()),
            _ => Err(Unusable::Stale),
        }
    }

    /// Call this before the change goes to the kernel, and under the lock that [`Self::save`]'s
    /// `current` takes.
    pub fn outdate(&self, patience: Duration) {
        let mut backlog = self.backlog();
        if backlog.marker == Marker::Needless {
            backlog.marker = Marker::Set;
            if let Err(error) = File::create(&self.marker) {
                warn!(path = ?self.marker, %error, "cannot mark the saved view as behind; removing it");
                backlog.marker = Marker::Unsettable;
                self.discard();
            }
        }
        let due = Instant::now() + patience;
        if backlog.due.is_none_or(|before| due < before) {
            backlog.due = Some(due);
            self.changed.notify_all();
        }
    }

    /// Waits until a save is due, and tries it once. Returns what `current` gave beside the view.
    pub fn save<T>(&self, current: impl FnOnce() -> (View, T)) -> T {
        self.wait_until_due();
        let (view, tag) = current();
        let bytes = format::encode(&self.node_name, &view);
        drop(view);
        // Synced, since after a loss of power this file is all that the Node has.
        let result = file::replace(&self.path, &bytes, 0o600, Durability::Synced);
        self.conclude(result);
        tag
    }

    /// Hastens a save that is waiting, so that an orderly stop leaves no marker.
    pub fn flush(&self) {
        let mut backlog = self.backlog();
        backlog.due = backlog.due.map(|_| Instant::now());
        self.changed.notify_all();
        let behind = |backlog: &mut Backlog| backlog.marker != Marker::Needless && !backlog.failing;
        drop(
            self.changed
                .wait_timeout_while(backlog, FLUSH_TIMEOUT, behind),
        );
    }

    fn wait_until_due(&self) {
        let mut backlog = self.backlog();
        loop {
            let now = Instant::now();
            backlog = match backlog.due {
                Some(due) if due <= now => break,
                Some(due) => {
                    let woken = self.changed.wait_timeout(backlog, due - now);
                    woken.unwrap_or_else(PoisonError::into_inner).0
                }
                None => (self.changed.wait(backlog)).unwrap_or_else(PoisonError::into_inner),
            };
        }
        backlog.due = None;
    }

    fn conclude(&self, result: io::Result<()>) {
        let mut backlog = self.backlog();
        let was_failing = std::mem::replace(&mut backlog.failing, result.is_err());
        match result {
            Err(error) => {
                if !was_failing {
                    warn!(path = ?self.path, %error, "cannot save the view; a restart will need the controller");
                }
                // A reboot would take the marker, and leave the old file to be believed.
                self.discard();
                backlog.due.get_or_insert(Instant::now() + RETRY);
            }
            Ok(()) if backlog.due.is_none() => {
                // A marker that stays only makes the next agent wait for the controller.
                let _ = fs::remove_file(&self.marker);
                backlog.marker = Marker::Needless;
            }
            Ok(()) if backlog.marker == Marker::Unsettable => self.discard(),
            Ok(()) => {}
        }
        if was_failing && !backlog.failing {
            info!(path = ?self.path, "the view is saved again");
        }
        self.changed.notify_all();
    }

    fn discard(&self) {
        // It is gone already, or the disk takes no change at all.
        let _ = file::remove(&self.path);
    }

    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use seine_model::{Exit, Family};
    use tempfile::TempDir;

    use super::*;
    use crate::policy::samples::view;

    fn saved_once(folder: &TempDir) -> SavedView {
        let saved = SavedView::new("node1", folder.path(), folder.path());
        saved.outdate(Duration::ZERO);
        saved.save(|| (view(), ()));
        saved
    }

    #[test]
    fn the_view_is_stale_from_a_change_until_a_save_that_holds_it() {
        let folder = TempDir::new().unwrap();
        let saved = saved_once(&folder);
        assert_eq!(saved.read().unwrap(), view());
        assert!(saved.check_current().is_ok());
        let mode = fs::metadata(saved.path()).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600);

        saved.outdate(Duration::ZERO);
        assert!(saved.check_current().is_err());
        saved.save(|| (view(), saved.outdate(Duration::ZERO)));
        assert!(saved.check_current().is_err());
        saved.save(|| (view(), ()));
        assert!(saved.check_current().is_ok());
    }

    #[test]
    fn a_failed_save_removes_the_old_file_and_is_due_again() {
        let folder = TempDir::new().unwrap();
        let saved = saved_once(&folder);
        fs::create_dir(folder.path().join("policy.view.tmp")).unwrap();
        saved.outdate(Duration::ZERO);
        saved.save(|| (view(), ()));
        assert!(matches!(saved.read(), Err(Unusable::Missing)));
        assert!(saved.check_current().is_err());
        assert!(saved.backlog().due.is_some());
    }

    #[test]
    fn a_file_that_is_behind_and_cannot_be_marked_is_removed() {
        let folder = TempDir::new().unwrap();
        saved_once(&folder);
        let saved = SavedView::new("node1", folder.path(), &folder.path().join("absent"));
        saved.outdate(Duration::ZERO);
        assert!(matches!(saved.read(), Err(Unusable::Missing)));
        saved.save(|| (view(), saved.outdate(Duration::ZERO)));
        assert!(matches!(saved.read(), Err(Unusable::Missing)));
        saved.save(|| (view(), ()));
        assert_eq!(saved.read().unwrap(), view());
    }

    #[test]
    fn only_a_change_of_members_alone_may_wait() {
        let after = |change: fn(&mut View)| {
            let mut new = view();
            change(&mut new);
            patience(&view(), &view().changes_to(&new))
        };
        assert_eq!(after(|_| {}), None);
        assert_eq!(after(|view| view.members.clear()), Some(MEMBERS_DELAY));
        assert_eq!(after(|view| view.pods.clear()), Some(Duration::ZERO));
        assert_eq!(after(|view| view.policies.clear()), Some(Duration::ZERO));
        let close = |view: &mut View| {
            let pod = view.pods.values_mut().next().unwrap();
            pod.selection.exits = [Exit::Closed(Family::V6)].into_iter().collect();
        };
        assert_eq!(after(close), Some(Duration::ZERO));
        assert_eq!(after(|view| view.restricted = false), Some(Duration::ZERO));
    }
}
