//! Lets one piece of code both compare the Node row with the kernel and write it, so that the two
//! cannot disagree about what is right.

use std::fmt::Display;

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Compare,
    Write,
}

impl Mode {
    /// Comes before every change. A comparison ends here, with [`Error::Drifted`].
    pub fn change(self, what: impl Display) -> Result<(), Error> {
        match self {
            Self::Compare => Err(Error::Drifted(what.to_string())),
            Self::Write => Ok(()),
        }
    }
}
