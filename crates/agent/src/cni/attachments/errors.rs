//! The CNI code and message for each reason that a step can fail.

use seine_api::cni::{Code, Error};
use seine_model::RowKey;

use crate::cni::ledger::Refusal;
use crate::policy::NotAdmitted;
use crate::reconcile::RowError;

pub fn unwritten(row: RowKey, error: RowError) -> Error {
    let code = match error {
        RowError::Failed(_) => Code::WRITE_FAILED,
        RowError::TimedOut => Code::TRY_AGAIN_LATER,
    };
    Error::new(code, format!("cannot write {row} to the kernel")).because(error)
}

pub fn not_admitted(reason: NotAdmitted) -> Error {
    Error::new(
        Code::TRY_AGAIN_LATER,
        "the Pod's network policies and Egress are not known",
    )
    .because(reason)
}

pub fn refused(refusal: Refusal) -> Error {
    let code = match refusal {
        Refusal::Full(_) | Refusal::Barred(_) => Code::RANGE_FULL,
        Refusal::Taken(_) => Code::ALREADY_ATTACHED,
        Refusal::PortInUse { .. } => Code::PORT_IN_USE,
    };
    Error::new(code, refusal.to_string())
}
