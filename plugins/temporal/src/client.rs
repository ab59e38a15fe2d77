//! The calls that remote jobs make to Temporal. Each is tried once; callers decide on retries.

use std::error::Error as _;
use std::time::Duration;

use scopetree_host::Error;
use temporalio_client::errors::ClientConnectError;
use temporalio_client::grpc::WorkflowService;
use temporalio_client::tonic::{Code, ConnectError, IntoRequest, Status};
use temporalio_client::{Connection, ConnectionOptions};
use temporalio_common::protos::temporal::api::activity::v1::ActivityExecutionOutcome;
use temporalio_common::protos::temporal::api::activity::v1::activity_execution_outcome::Value;
use temporalio_common::protos::temporal::api::common::v1 as common;
use temporalio_common::protos::temporal::api::enums::v1 as enums;
use temporalio_common::protos::temporal::api::failure::v1::failure::FailureInfo;
use temporalio_common::protos::temporal::api::taskqueue::v1::TaskQueue;
use temporalio_common::protos::temporal::api::workflowservice::v1 as service;
use tokio::sync::{OnceCell, Semaphore};

use crate::Server;
use crate::wire::{self, Report, StopRequest};

/// Longer than any call takes but the long poll.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Temporal's timers overflow on durations of a few centuries.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// A server that a burst of starts has swamped can mark a job as started and never hand it over.
const STARTS_AT_ONCE: usize = 4;

/// Connects when it is first used, and again whenever the connection breaks.
pub(crate) struct Client {
    options: ConnectionOptions,
    connection: OnceCell<Connection>,
    starts: Semaphore,
    namespace: String,
    pub(crate) place: String,
}

/// Why a call failed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Fault {
    pub(crate) kind: FaultKind,
    pub(crate) message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FaultKind {
    /// The call had no effect, and may work later.
    Unsent,
    /// It may have had its effect.
    Unanswered,
    NotFound,
    Refused,
}

/// One activity to start.
pub(crate) struct Submission {
    pub(crate) queue: String,
    pub(crate) input: Vec<u8>,
    pub(crate) queue_timeout: Duration,
    pub(crate) run_timeout: Duration,
    pub(crate) heartbeat_timeout: Duration,
}

/// How Temporal says that a job ended.
#[derive(Debug)]
pub(crate) enum Outcome {
    Reported(Box<Report>),
    /// Cancelled before a worker took it.
    Withdrawn,
    /// No worker took it in time.
    Unclaimed,
    /// It failed without a report, as it does on a worker of another kind.
    Rejected(String),
    Lost(String),
}

#[derive(Debug)]
pub(crate) struct Description {
    pub(crate) heartbeat: Option<Report>,
    pub(crate) outcome: Option<Outcome>,
    pub(crate) stop: Option<StopRequest>,
}

impl Client {
    pub(crate) fn new(server: &Server, identity: &str) -> Result<Self, Error> {
        Ok(Self {
            options: server.options(identity)?,
            connection: OnceCell::new(),
            starts: Semaphore::new(STARTS_AT_ONCE),
            namespace: server.namespace.clone(),
            place: server.place(),
        })
    }

    pub(crate) async fn connection(&self) -> Result<Connection, Fault> {
        let connection = self.connection.get_or_try_init(|| connect(self.options.clone()));
        connection.await.cloned()
    }

    pub(crate) async fn find_namespace(&self) -> Result<(), Fault> {
        let namespace = self.namespace.clone();
        let request = service::DescribeNamespaceRequest { namespace, ..Default::default() };
        bounded(self.connection().await?.describe_namespace(request.into_request())).await.map(drop)
    }

    /// Starting an id again, running or ended, starts nothing.
    pub(crate) async fn start(&self, id: &str, job: &Submission) -> Result<(), Fault> {
        let request = service::StartActivityExecutionRequest {
            namespace: self.namespace.clone(),
            identity: self.options.identity.clone(),
            request_id: id.to_owned(),
            activity_id: id.to_owned(),
            activity_type: Some(common::ActivityType { name: wire::ACTIVITY.to_owned() }),
            task_queue: Some(TaskQueue { name: job.queue.clone(), ..Default::default() }),
            schedule_to_start_timeout: job.queue_timeout.min(LONGEST).try_into().ok(),
            start_to_close_timeout: job.run_timeout.min(LONGEST).try_into().ok(),
            heartbeat_timeout: job.heartbeat_timeout.min(LONGEST).try_into().ok(),
            retry_policy: Some(common::RetryPolicy { maximum_attempts: 1, ..Default::default() }),
            input: Some(payloads(job.input.clone())),
            id_reuse_policy: enums::ActivityIdReusePolicy::RejectDuplicate.into(),
            id_conflict_policy: enums::ActivityIdConflictPolicy::UseExisting.into(),
            ..Default::default()
        };
        let mut connection = self.connection().await?;
        let _turn = self.starts.acquire().await;
        let started = async {
            match connection.start_activity_execution(request.into_request()).await {
                Err(status) if status.code() != Code::AlreadyExists => Err(status),
                _ => Ok(()),
            }
        };
        bounded(started).await
    }

    pub(crate) async fn describe(&self, id: &str) -> Result<Description, Fault> {
        let request = service::DescribeActivityExecutionRequest {
            namespace: self.namespace.clone(),
            activity_id: id.to_owned(),
            include_outcome: true,
            include_heartbeat_details: true,
            ..Default::default()
        };
        let mut connection = self.connection().await?;
        let reply = bounded(connection.describe_activity_execution(request.into_request())).await?;
        let reply = reply.into_inner();
        let info = reply.info.unwrap_or_default();
        Ok(Description {
            heartbeat: info.heartbeat_details.and_then(|details| report(&details).ok()),
            outcome: reply.outcome.and_then(outcome),
            stop: wire::decode_bytes(info.canceled_reason.as_bytes()).ok(),
        })
    }

    /// Waits for the end, for as long as the server keeps one call open.
    pub(crate) async fn poll(&self, id: &str) -> Result<Option<Outcome>, Fault> {
        let request = service::PollActivityExecutionRequest {
            namespace: self.namespace.clone(),
            activity_id: id.to_owned(),
            ..Default::default()
        };
        let reply =
            self.connection().await?.poll_activity_execution(request.into_request()).await?;
        Ok(reply.into_inner().outcome.and_then(outcome))
    }

    /// Succeeds too if the job has ended, is unknown, or was already asked to stop.
    pub(crate) async fn cancel(&self, id: &str, grace: Duration) -> Result<(), Fault> {
        let request = service::RequestCancelActivityExecutionRequest {
            namespace: self.namespace.clone(),
            identity: self.options.identity.clone(),
            activity_id: id.to_owned(),
            request_id: id.to_owned(),
            reason: wire::encode(&StopRequest { grace_ms: wire::millis(grace) }).to_string(),
            ..Default::default()
        };
        let mut connection = self.connection().await?;
        let cancelled = async {
            match connection.request_cancel_activity_execution(request.into_request()).await {
                Err(status)
                    if !matches!(status.code(), Code::NotFound | Code::FailedPrecondition) =>
                {
                    Err(status)
                }
                _ => Ok(()),
            }
        };
        bounded(cancelled).await
    }

    /// Ends the activity without a result. Its worker finds out with the next heartbeat.
    pub(crate) async fn terminate(&self, id: &str, reason: &str) -> Result<(), Fault> {
        let request = service::TerminateActivityExecutionRequest {
            namespace: self.namespace.clone(),
            identity: self.options.identity.clone(),
            activity_id: id.to_owned(),
            request_id: id.to_owned(),
            reason: reason.to_owned(),
            ..Default::default()
        };
        let mut connection = self.connection().await?;
        bounded(connection.terminate_activity_execution(request.into_request())).await.map(drop)
    }

    /// Reports on a job that a worker runs, and says whether it is to be stopped.
    pub(crate) async fn heartbeat(&self, token: &[u8], report: &Report) -> Result<bool, Fault> {
        let request = service::RecordActivityTaskHeartbeatRequest {
            namespace: self.namespace.clone(),
            identity: self.options.identity.clone(),
            task_token: token.to_vec(),
            details: Some(payloads(wire::encode_bytes(report))),
            ..Default::default()
        };
        let mut connection = self.connection().await?;
        let reply = connection.record_activity_task_heartbeat(request.into_request());
        Ok(bounded(reply).await?.into_inner().cancel_requested)
    }

    pub(crate) async fn complete(&self, token: &[u8], report: &Report) -> Result<(), Fault> {
        let request = service::RespondActivityTaskCompletedRequest {
            namespace: self.namespace.clone(),
            identity: self.options.identity.clone(),
            task_token: token.to_vec(),
            result: Some(payloads(wire::encode_bytes(report))),
            ..Default::default()
        };
        let mut connection = self.connection().await?;
        bounded(connection.respond_activity_task_completed(request.into_request())).await.map(drop)
    }
}

async fn connect(options: ConnectionOptions) -> Result<Connection, Fault> {
    let message = match tokio::time::timeout(CALL_TIMEOUT, Connection::connect(options)).await {
        Ok(Ok(connection)) => return Ok(connection),
        Ok(Err(ClientConnectError::SystemInfoCallError(status))) => match Fault::from(status) {
            Fault { kind: FaultKind::Unanswered, message } => message,
            fault => return Err(fault),
        },
        Ok(Err(error)) => anyhow::Error::new(error).root_cause().to_string(),
        Err(_) => format!("no answer in {CALL_TIMEOUT:?}"),
    };
    Err(Fault { kind: FaultKind::Unsent, message })
}

async fn bounded<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Fault> {
    let late = |_| Status::deadline_exceeded(format!("no answer in {CALL_TIMEOUT:?}"));
    Ok(tokio::time::timeout(CALL_TIMEOUT, call).await.map_err(late)??)
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        let causes = || std::iter::successors(status.source(), |cause| (*cause).source());
        let kind = match status.code() {
            _ if causes().any(|cause| cause.is::<ConnectError>()) => FaultKind::Unsent,
            Code::ResourceExhausted => FaultKind::Unsent,
            Code::NotFound => FaultKind::NotFound,
            Code::InvalidArgument
            | Code::FailedPrecondition
            | Code::PermissionDenied
            | Code::Unauthenticated
            | Code::Unimplemented => FaultKind::Refused,
            _ => FaultKind::Unanswered,
        };
        let message = causes().last().map_or_else(|| status.message().into(), ToString::to_string);
        Self { kind, message }
    }
}

fn payloads(json: Vec<u8>) -> common::Payloads {
    let metadata = [("encoding".to_owned(), b"json/plain".to_vec())].into();
    let payload = common::Payload { metadata, data: json, ..Default::default() };
    common::Payloads { payloads: vec![payload] }
}

fn report(payloads: &common::Payloads) -> anyhow::Result<Report> {
    wire::decode_bytes(payloads.payloads.first().map_or(&[], |payload| &payload.data))
}

fn outcome(outcome: ActivityExecutionOutcome) -> Option<Outcome> {
    let failure = match outcome.value? {
        Value::Failure(failure) => failure,
        Value::Result(payloads) => {
            return Some(match report(&payloads) {
                Ok(report) => Outcome::Reported(report.into()),
                Err(error) => Outcome::Lost(format!("its result cannot be read: {error}")),
            });
        }
    };
    Some(match failure.failure_info {
        Some(FailureInfo::CanceledFailureInfo(_)) => Outcome::Withdrawn,
        Some(FailureInfo::TimeoutFailureInfo(info)) => match info.timeout_type() {
            enums::TimeoutType::ScheduleToStart => Outcome::Unclaimed,
            _ => Outcome::Lost("its worker died or lost touch with Temporal".to_owned()),
        },
        Some(FailureInfo::TerminatedFailureInfo(_)) => {
            Outcome::Lost(format!("it was terminated in Temporal ({})", failure.message))
        }
        _ => Outcome::Rejected(failure.message),
    })
}
