//! The policy benchmark: how soon a write is Realized, and what many rules cost a new connection.

mod latency;
mod probe;
mod report;
mod rules;
mod scale;
mod writer;

pub use self::report::Report;
use super::borrowed::Borrowed;
use crate::site::Lock;
use crate::workload::Workload;
use crate::{Error, Result, chart};

const NODES: u8 = 3;

/// Measures the running lab, or else one that it starts and removes.
pub fn run(progress: impl Fn(&str)) -> Result<Report> {
    let mut borrowed = Borrowed::default();
    let lab = {
        let _lock = Lock::take()?;
        borrowed.lab(NODES, &progress)?
    };
    if !chart::has_policies(&chart::installed_values(&lab)?) {
        return Err(Error::Invalid(
            "the benchmark needs a lab with the AntreaPolicy gate on".into(),
        ));
    }
    let workload = Workload::new(&lab, "bench")?;
    progress("Timing writes until they are Realized");
    let delays = latency::measure(&lab, &workload)?;
    let rates = scale::measure(&lab, &workload, &progress)?;
    Ok(Report::new(&delays, &rates))
}
