//! The policy benchmark: how soon a write is Realized, and what many rules cost a new connection.

mod latency;
mod rules;
mod scale;

use super::Report;
use super::borrowed::Borrowed;
use crate::site::Lock;
use crate::workload::Workload;
use crate::{Datapath, Error, Result, chart};

const NODES: u8 = 3;

/// Measures the running lab, or else one that it starts and removes.
pub fn run(datapath: Option<Datapath>, progress: impl Fn(&str)) -> Result<Report> {
    let mut borrowed = Borrowed::default();
    let lab = {
        let _lock = Lock::take()?;
        borrowed.lab(NODES, datapath, &progress)?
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
    let note = "After each write, packets showed the policy in force on every Node.";
    Report::new(Some(&lab), vec![delays, rates], note)
}
