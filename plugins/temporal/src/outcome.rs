//! What the end of an activity means for its job.

use temporalio_common::protos::temporal::api::activity::v1::ActivityExecutionOutcome;
use temporalio_common::protos::temporal::api::activity::v1::activity_execution_outcome::Value;
use temporalio_common::protos::temporal::api::common::v1 as common;
use temporalio_common::protos::temporal::api::enums::v1 as enums;
use temporalio_common::protos::temporal::api::failure::v1::Failure;
use temporalio_common::protos::temporal::api::failure::v1::failure::FailureInfo;

use crate::wire::{self, Report};

/// The type of the failure with which a host takes back an offer.
pub(crate) const OFFER_LAPSED: &str = "scopetree.offer_lapsed";
pub(crate) const NOT_BEGUN: &str = "it was handed to a worker that did not begin it";
pub(crate) const LATE_CLAIM: &str = "it was taken back from a slow worker that had just begun it";

/// How Temporal says that a job ended.
#[derive(Debug)]
pub(crate) enum Outcome {
    Reported(Box<Report>),
    /// Cancelled before a worker took it.
    Withdrawn,
    /// No worker took it in time.
    Unclaimed,
    /// It ended for this reason before any worker had claimed it, so it never ran.
    Unbegun(String),
    /// It failed without a report, as it does on a worker of another kind.
    Rejected(String),
    Lost(String),
}

pub(crate) fn report(payloads: &common::Payloads) -> anyhow::Result<Report> {
    wire::decode_bytes(payloads.payloads.first().map_or(&[], |payload| &payload.data))
}

pub(crate) fn result(payloads: &common::Payloads) -> Outcome {
    match report(payloads) {
        Ok(report) => Outcome::Reported(report.into()),
        Err(error) => Outcome::Lost(format!("its result cannot be read: {error}")),
    }
}

/// A job that was ever claimed may have run, whatever became of a later attempt.
pub(crate) fn outcome(outcome: ActivityExecutionOutcome, is_claimed: bool) -> Option<Outcome> {
    let Failure { failure_info, message, .. } = match outcome.value? {
        Value::Failure(failure) => failure,
        Value::Result(payloads) => return Some(result(&payloads)),
    };
    let (if_unclaimed, if_claimed) = match failure_info {
        Some(FailureInfo::CanceledFailureInfo(_)) => (Outcome::Withdrawn, LATE_CLAIM.to_owned()),
        Some(FailureInfo::TimeoutFailureInfo(info)) => match info.timeout_type() {
            enums::TimeoutType::ScheduleToStart => (Outcome::Unclaimed, LATE_CLAIM.to_owned()),
            _ => (
                Outcome::Unbegun(NOT_BEGUN.to_owned()),
                "its worker died or lost touch with Temporal".to_owned(),
            ),
        },
        Some(FailureInfo::TerminatedFailureInfo(_)) => {
            let why = format!("it was terminated in Temporal ({message})");
            (Outcome::Unbegun(why.clone()), why)
        }
        Some(FailureInfo::ApplicationFailureInfo(info)) if info.r#type == OFFER_LAPSED => {
            (Outcome::Unbegun(message), LATE_CLAIM.to_owned())
        }
        _ => return Some(Outcome::Rejected(message)),
    };
    Some(if is_claimed { Outcome::Lost(if_claimed) } else { if_unclaimed })
}
