//! The policy log, `np.log`, in Antrea's format.

mod file;
mod line;
mod merge;
mod names;

use std::convert::Infallible;
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime};

use seine_api::config::AuditLogConfig;
use seine_datapath::{Event, Events, Sighting};
use tracing::{info, warn};

use super::{FALLBACK_AFTER, Feature};
use file::LogFile;
use line::Line;
use merge::Merger;
pub use names::Names;

/// How long to wait for an event while no line is held back.
const IDLE: Duration = Duration::from_secs(3600);
/// A datapath may round a shorter wait down to none, and the thread would spin.
const SHORTEST_WAIT: Duration = Duration::from_millis(10);
const READ_RETRY: Duration = Duration::from_secs(1);

/// Writes a line for each logged packet, and hands the other events to `seen`. It blocks.
pub fn run(
    policy: &Feature,
    mut events: Box<dyn Events>,
    log_dir: &Path,
    config: AuditLogConfig,
    seen: impl Fn(Sighting),
) -> Infallible {
    // Events keep in the datapath until there is a view to name them by, if one comes soon.
    let unnamed = |state: &mut super::State| !state.index.has_view();
    drop(policy.wait_while(policy.state(), FALLBACK_AFTER, unnamed));

    let mut file = LogFile::new(log_dir.join("networkpolicy"), config);
    let mut merger = Merger::default();
    let (mut unreadable, mut unwritable) = (false, false);
    loop {
        let patience = merger.patience(SystemTime::now());
        let received = events.receive(patience.map_or(IDLE, |left| left.max(SHORTEST_WAIT)));
        let was_unreadable = std::mem::replace(&mut unreadable, received.is_err());
        let received = received.unwrap_or_else(|error| {
            if !was_unreadable {
                warn!(%error, "cannot read the datapath's events; will retry");
            }
            thread::sleep(READ_RETRY);
            Vec::new()
        });

        let mut lines = Vec::new();
        for event in received {
            let packet = match event {
                Event::Logged(packet) => packet,
                Event::Seen(sighting) => {
                    seen(sighting);
                    continue;
                }
            };
            let (rule, pod) = policy.state().names.of(&packet);
            let line = Line::new(&packet, rule.as_deref(), pod.as_deref());
            merger.push(line, &mut lines);
        }
        let now = SystemTime::now();
        merger.release(now, &mut lines);
        if lines.is_empty() {
            continue;
        }

        let written = file.append(&lines, now);
        let was_unwritable = std::mem::replace(&mut unwritable, written.is_err());
        match written {
            Ok(()) if was_unwritable => info!("the policy log is written again"),
            Ok(()) => {}
            Err(lost) => {
                policy.count_unlogged(lost.lines);
                if !was_unwritable {
                    let (path, error) = (file.path(), lost.cause);
                    warn!(?path, %error, "cannot write the policy log; its lines are lost until it can");
                }
            }
        }
    }
}
