//! The calls that remote jobs make to Temporal. Each is tried once; callers decide on retries.

use std::error::Error as _;
use std::time::Duration;

use scopetree_host::Error;
use scopetree_host::util::millis;
use temporalio_client::errors::ClientConnectError;
use temporalio_client::grpc::WorkflowService;
use temporalio_client::tonic::{Code, ConnectError, IntoRequest, Status};
use temporalio_client::{Connection, ConnectionOptions};
use temporalio_common::protos::temporal::api::activity::v1::activity_execution_outcome::Value;
use temporalio_common::protos::temporal::api::common::v1 as common;
use temporalio_common::protos::temporal::api::enums::v1 as enums;
use temporalio_common::protos::temporal::api::failure::v1::failure::FailureInfo;
use temporalio_common::protos::temporal::api::failure::v1::{ApplicationFailureInfo, Failure};
use temporalio_common::protos::temporal::api::taskqueue::v1::TaskQueue;
use temporalio_common::protos::temporal::api::workflowservice::v1 as service;
use tokio::sync::{OnceCell, Semaphore};

use crate::Server;
use crate::outcome::{NOT_BEGUN, OFFER_LAPSED, Outcome, outcome, report, result};
use crate::wire::{self, Report, StopRequest};

/// Longer than any call takes but the long poll.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Temporal's timers overflow on durations of a few centuries.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// A burst of starts can swamp a server, which then loses jobs on their way to a worker.
const STARTS_AT_ONCE: usize = 4;
/// Server 1.31 lets a host fail only the first attempt, so there is no third.
const OFFERS: i32 = 2;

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

#[derive(Debug)]
pub(crate) struct Description {
    pub(crate) heartbeat: Option<Report>,
    pub(crate) outcome: Option<Outcome>,
    pub(crate) stop: Option<StopRequest>,
    pub(crate) offer: Option<Offer>,
}

/// An attempt that Temporal counts as started, and that no worker has claimed with a heartbeat.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Offer {
    run_id: String,
    attempt: i32,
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
            schedule_to_close_timeout: LONGEST.try_into().ok(),
            // No retry fits before that deadline, but one that `take_back` gives its own delay.
            retry_policy: Some(common::RetryPolicy {
                initial_interval: (2 * LONGEST).try_into().ok(),
                maximum_interval: (2 * LONGEST).try_into().ok(),
                backoff_coefficient: 1.0,
                maximum_attempts: OFFERS,
                ..Default::default()
            }),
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
        let is_claimed = info.heartbeat_details.is_some();
        let outcome = reply.outcome.and_then(|ended| outcome(ended, is_claimed));
        let is_offered = outcome.is_none()
            && !is_claimed
            && matches!(
                info.run_state(),
                enums::PendingActivityState::Started | enums::PendingActivityState::CancelRequested
            );
        Ok(Description {
            offer: is_offered.then_some(Offer { run_id: reply.run_id, attempt: info.attempt }),
            heartbeat: info.heartbeat_details.and_then(|details| report(&details).ok()),
            outcome,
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
        match reply.into_inner().outcome.and_then(|ended| ended.value) {
            None => Ok(None),
            Some(Value::Result(payloads)) => Ok(Some(result(&payloads))),
            // What a failure means depends on whether a worker had claimed the job.
            Some(Value::Failure(_)) => Ok(self.describe(id).await?.outcome),
        }
    }

    /// Succeeds too if the job has ended, is unknown, or was already asked to stop.
    pub(crate) async fn cancel(&self, id: &str, grace: Duration) -> Result<(), Fault> {
        let request = service::RequestCancelActivityExecutionRequest {
            namespace: self.namespace.clone(),
            identity: self.options.identity.clone(),
            activity_id: id.to_owned(),
            request_id: id.to_owned(),
            reason: wire::encode(&StopRequest { grace_ms: millis(grace) }).to_string(),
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

    /// Puts the job back on its queue, or ends it after its last offer. The worker that had the
    /// offer can no longer claim it.
    pub(crate) async fn take_back(&self, id: &str, offer: Offer) -> Result<(), Fault> {
        if offer.attempt >= OFFERS {
            return self.terminate(id, NOT_BEGUN).await;
        }
        let lapsed = ApplicationFailureInfo {
            r#type: OFFER_LAPSED.to_owned(),
            next_retry_delay: Duration::from_millis(1).try_into().ok(),
            ..Default::default()
        };
        let request = service::RespondActivityTaskFailedByIdRequest {
            namespace: self.namespace.clone(),
            identity: self.options.identity.clone(),
            activity_id: id.to_owned(),
            run_id: offer.run_id,
            failure: Some(Failure {
                message: NOT_BEGUN.to_owned(),
                failure_info: Some(FailureInfo::ApplicationFailureInfo(lapsed)),
                ..Default::default()
            }),
            ..Default::default()
        };
        let mut connection = self.connection().await?;
        let failed = connection.respond_activity_task_failed_by_id(request.into_request());
        bounded(failed).await.map(drop)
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
