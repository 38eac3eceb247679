//! Appends to `np.log` and rotates it. Backups are named as lumberjack, which Antrea uses, names
//! them: `np-2006-01-02T15-04-05.000.log`, in UTC, with `.gz` once compressed.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, SystemTime};

use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use seine_api::config::AuditLogConfig;
use tracing::warn;

const NAME: &str = "np.log";
const BACKUP_NAME: &str = "np-%Y-%m-%dT%H-%M-%S%.3f.log";
/// A backup that is being compressed.
const DRAFT: &str = "np.gz.tmp";

pub struct LogFile {
    folder: PathBuf,
    config: AuditLogConfig,
    /// Wakes the thread that sees to the backups. Compressing one takes too long to do in line.
    tidier: Option<mpsc::SyncSender<()>>,
}

#[derive(Debug)]
pub struct Lost {
    pub lines: usize,
    pub cause: io::Error,
}

impl LogFile {
    /// Touches nothing until there is a line.
    pub fn new(folder: PathBuf, config: AuditLogConfig) -> Self {
        Self {
            folder,
            config,
            tidier: None,
        }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(NAME)
    }

    /// The file is opened for each call, so that an operator may move or delete it.
    pub fn append(&mut self, lines: &[String], now: SystemTime) -> Result<(), Lost> {
        let mut rest = lines;
        let result = append(&self.folder, self.config.max_bytes, &mut rest, now);
        if matches!(result, Ok(true)) || self.tidier.is_none() {
            self.wake_tidier();
        }
        let lines = rest.len();
        result.map(drop).map_err(|cause| Lost { lines, cause })
    }

    fn wake_tidier(&mut self) {
        if self.tidier.is_none() {
            let (wake, woken) = mpsc::sync_channel(1);
            let (folder, config) = (self.folder.clone(), self.config.clone());
            let work = move || {
                for () in woken {
                    if let Err(error) = tidy(&folder, &config, SystemTime::now()) {
                        warn!(?folder, %error, "cannot remove or compress the policy log's backups");
                    }
                }
            };
            let started = thread::Builder::new()
                .name("log-backups".into())
                .spawn(work);
            self.tidier = started.ok().map(|_| wake);
        }
        if let Some(tidier) = &self.tidier {
            // If one wake-up is waiting, that will do.
            let _ = tidier.try_send(());
        }
    }
}

/// Leaves in `lines` those that were not written. Returns whether it rotated the file.
fn append(folder: &Path, limit: u64, lines: &mut &[String], now: SystemTime) -> io::Result<bool> {
    let path = folder.join(NAME);
    let mut options = File::options();
    options.create(true).append(true).mode(0o600);
    let mut rotated = false;
    loop {
        let mut file = options
            .open(&path)
            .or_else(|_| fs::create_dir_all(folder).and_then(|()| options.open(&path)))?;
        let before = file.metadata()?.len();
        let mut size = before;
        let fits = |line: &&String| {
            let empty = size == 0;
            size += line.len() as u64;
            empty || size <= limit
        };
        let (fitting, rest) = lines.split_at(lines.iter().take_while(fits).count());
        if let Err(error) = file.write_all(fitting.concat().as_bytes()) {
            // Half a line would run into the next. The first error is the one to report.
            let _ = file.set_len(before);
            return Err(error);
        }
        *lines = rest;
        if rest.is_empty() {
            return Ok(rotated);
        }
        fs::rename(&path, unused_backup(folder, now))?;
        rotated = true;
    }
}

fn unused_backup(folder: &Path, mut at: SystemTime) -> PathBuf {
    loop {
        let name = Timestamp::try_from(at)
            .unwrap_or_default()
            .strftime(BACKUP_NAME);
        let path = folder.join(name.to_string());
        if !path.exists() && !path.with_added_extension("gz").exists() {
            return path;
        }
        at += Duration::from_millis(1);
    }
}

fn rotated_at(name: &str) -> Option<SystemTime> {
    let time = DateTime::strptime(BACKUP_NAME, name.strip_suffix(".gz").unwrap_or(name)).ok()?;
    Some(Offset::UTC.to_timestamp(time).ok()?.into())
}

/// Removal comes first, since it makes room for compression.
fn tidy(folder: &Path, config: &AuditLogConfig, now: SystemTime) -> io::Result<()> {
    let mut backups = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let at = entry.file_name().to_str().and_then(rotated_at);
        backups.extend(at.map(|at| (at, entry.path())));
    }
    backups.sort_by_key(|(at, _)| Reverse(*at));
    let mut kept = Vec::new();
    // A backup exists twice if an agent stopped just after compressing it.
    for (newer, copies) in backups.chunk_by(|a, b| a.0 == b.0).enumerate() {
        for (at, path) in copies {
            let age = now.duration_since(*at).unwrap_or_default();
            if config
                .max_backups
                .is_some_and(|most| newer >= most as usize)
                || config.max_age.is_some_and(|oldest| age > oldest)
            {
                fs::remove_file(path)?;
            } else if config.compress && path.extension().is_some_and(|end| end == "log") {
                kept.push(path);
            }
        }
    }
    let draft = folder.join(DRAFT);
    let result = kept.into_iter().try_for_each(|path| compress(path, &draft));
    // There is a draft only after a failure, whose error is the one to report.
    let _ = fs::remove_file(draft);
    result
}

fn compress(path: &Path, draft: &Path) -> io::Result<()> {
    let mut options = File::options();
    options.create(true).write(true).truncate(true).mode(0o600);
    let mut compressed = GzEncoder::new(options.open(draft)?, Compression::fast());
    io::copy(&mut File::open(path)?, &mut compressed)?;
    compressed.finish()?.sync_all()?;
    fs::rename(draft, path.with_added_extension("gz"))?;
    fs::remove_file(path)
}

#[cfg(test)]
mod tests {
    use flate2::read::GzDecoder;
    use tempfile::TempDir;

    use super::*;

    const DAY: Duration = Duration::from_hours(24);

    fn day(number: u32) -> SystemTime {
        SystemTime::UNIX_EPOCH + DAY * (number - 1)
    }

    fn write(folder: &Path, lines: &[&str], now: SystemTime) -> io::Result<bool> {
        let lines = Vec::from_iter(lines.iter().map(|line| format!("{line}\n")));
        append(folder, 10, &mut lines.as_slice(), now)
    }

    fn contents(folder: &Path) -> Vec<String> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let path = entry.unwrap().path();
            let name = path.file_name().unwrap().to_str().unwrap();
            let text = match name.ends_with(".gz") {
                true => io::read_to_string(GzDecoder::new(File::open(&path).unwrap())),
                false => fs::read_to_string(&path),
            };
            format!("{name}: {}", text.unwrap().trim().replace('\n', " "))
        };
        let mut all = Vec::from_iter(fs::read_dir(folder).unwrap().map(describe));
        all.sort();
        all
    }

    #[test]
    fn the_file_is_rotated_between_lines_before_it_outgrows_its_limit() {
        let root = TempDir::new().unwrap();
        let folder = root.path().join("networkpolicy");
        assert!(!write(&folder, &["aaaa"], day(1)).unwrap());
        assert!(write(&folder, &["bbbb", "longer-than-the-limit", "c"], day(1)).unwrap());
        let expected = [
            "np-1970-01-01T00-00-00.000.log: aaaa bbbb",
            "np-1970-01-01T00-00-00.001.log: longer-than-the-limit",
            "np.log: c",
        ];
        assert_eq!(contents(&folder), expected);
    }

    #[test]
    fn backups_go_by_count_and_by_age_and_other_files_stay() {
        let root = TempDir::new().unwrap();
        let folder = root.path();
        fs::write(folder.join("np-notes.log"), "mine").unwrap();
        for number in 1..=4 {
            write(folder, &[&format!("day-{number}")], day(number)).unwrap();
        }
        let mut config = AuditLogConfig {
            max_bytes: 10,
            max_backups: Some(2),
            max_age: None,
            compress: true,
        };
        tidy(folder, &config, day(9)).unwrap();
        let expected = [
            "np-1970-01-03T00-00-00.000.log.gz: day-2",
            "np-1970-01-04T00-00-00.000.log.gz: day-3",
            "np-notes.log: mine",
            "np.log: day-4",
        ];
        assert_eq!(contents(folder), expected);

        (config.max_backups, config.max_age) = (None, Some(5 * DAY));
        tidy(folder, &config, day(9)).unwrap();
        assert_eq!(contents(folder), expected[1..]);
    }

    #[test]
    fn lines_that_cannot_be_written_are_left_to_be_counted() {
        let root = TempDir::new().unwrap();
        fs::create_dir(root.path().join(NAME)).unwrap();
        let lines = ["a\n".to_owned(), "b\n".to_owned()];
        let mut rest = lines.as_slice();
        assert!(append(root.path(), 10, &mut rest, day(1)).is_err());
        assert_eq!(rest, lines);
    }
}
