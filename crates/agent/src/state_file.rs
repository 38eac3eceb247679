//! A JSON file in the state folder that carries its format, and whose contents the kernel can
//! restore: damage loses nothing for good.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::file::{self, Durability};
use crate::seal;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}", path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
    #[error(
        "{} has format {found}, and this release reads format {known}: run the newer release, or \
         move the file away to have it rebuilt from the running Pods",
        path.display()
    )]
    NewerFormat {
        path: PathBuf,
        found: u64,
        known: u64,
    },
}

#[derive(Clone, Debug)]
pub struct StateFile {
    pub path: PathBuf,
    pub format: u64,
    pub durability: Durability,
}

impl StateFile {
    /// A missing or damaged file gives the default, for the caller to fill from the kernel.
    pub fn load<T: Default + DeserializeOwned>(&self) -> Result<T, Error> {
        #[derive(Deserialize)]
        struct Header {
            format: u64,
        }
        let (path, known) = (&self.path, self.format);
        let (bytes, intact) = match file::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(T::default()),
            Err(error) if error.kind() == ErrorKind::FileTooLarge => {
                (Vec::new(), Err(serde_json::Error::io(error)))
            }
            bytes => (bytes.map_err(failed("read", path))?, Ok(())),
        };
        let intact = intact.and_then(|()| seal::check(&bytes));
        let contents = match intact.and_then(|()| serde_json::from_slice(&bytes)) {
            Ok(Header { format: found }) if found > known => {
                let path = path.clone();
                return Err(Error::NewerFormat { path, found, known });
            }
            header => header.and_then(|_| serde_json::from_slice(&bytes)),
        };
        Ok(contents.unwrap_or_else(|error| {
            let aside = path.with_added_extension("damaged");
            warn!(?path, ?aside, %error, "the file is damaged; rebuilding it from the kernel");
            if let Err(error) = fs::rename(path, &aside) {
                warn!(?path, %error, "cannot move the damaged file aside");
            }
            T::default()
        }))
    }

    pub fn save(&self, contents: &impl Serialize) -> Result<(), Error> {
        #[derive(Serialize)]
        struct Saved<T> {
            format: u64,
            #[serde(flatten)]
            contents: T,
        }
        let format = self.format;
        seal::seal(&Saved { format, contents })
            .map_err(io::Error::from)
            .and_then(|bytes| file::replace(&self.path, &bytes, 0o600, self.durability))
            .map_err(failed("write", &self.path))
    }

    pub fn remove(&self) -> Result<(), Error> {
        match file::remove(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(failed("remove", &self.path)),
        }
    }
}

pub fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io {
        action,
        path: path.to_owned(),
        source,
    }
}
