//! Jobs that Temporal counts as started, although no worker has begun them.

use std::time::Duration;

use scopetree_host::JobState;
use scopetree_tests::{PATIENCE, Signal};
use serde_json::{Value, json};
use temporalio_client::grpc::WorkflowService;
use temporalio_client::tonic::IntoRequest;
use temporalio_client::{Connection, ConnectionOptions, Url};
use temporalio_common::protos::temporal::api::failure::v1::failure::FailureInfo;
use temporalio_common::protos::temporal::api::failure::v1::{ApplicationFailureInfo, Failure};
use temporalio_common::protos::temporal::api::workflowservice::v1::RespondActivityTaskFailedByIdRequest;

use crate::fleet::{Fleet, GATED, QUEUE, call, close, host, notice, submit};

/// Asks the server until the JSON of its answer holds `wanted`.
async fn until_server_says(fleet: &Fleet, question: &[&str], wanted: &str) {
    let said = async { while !fleet.ask(question).await.to_string().contains(wanted) {} };
    tokio::time::timeout(PATIENCE, said).await.expect(wanted);
}

async fn until_started(fleet: &Fleet, job: &Value) {
    let question = ["activity", "describe", "--activity-id", job.as_str().unwrap()];
    until_server_says(fleet, &question, "PENDING_ACTIVITY_STATE_STARTED").await;
}

/// What a host does when its call arrives just after the worker's claim.
async fn take_back(fleet: &Fleet, job: &Value) {
    let next_retry_delay = Duration::from_millis(1).try_into().ok();
    let retry = ApplicationFailureInfo { next_retry_delay, ..Default::default() };
    let failure_info = Some(FailureInfo::ApplicationFailureInfo(retry));
    let request = RespondActivityTaskFailedByIdRequest {
        namespace: "default".to_owned(),
        activity_id: job.as_str().unwrap().to_owned(),
        failure: Some(Failure { failure_info, ..Default::default() }),
        ..Default::default()
    };
    let options = ConnectionOptions::new(Url::parse(&fleet.url()).unwrap()).build();
    let mut server = Connection::connect(options).await.unwrap();
    server.respond_activity_task_failed_by_id(request.into_request()).await.unwrap();
}

/// It has asked for a job, and will not read the answer.
async fn add_frozen_worker(fleet: &mut Fleet, index: usize) {
    fleet.add_worker(&[]).await;
    let question = ["task-queue", "describe", "--task-queue", QUEUE];
    until_server_says(fleet, &question, &format!(r#""identity":"{index}""#)).await;
    fleet.worker(index).signal(Signal::STOP);
}

async fn fleet_with_a_frozen_worker() -> Fleet {
    let mut fleet = Fleet::without_workers().await;
    add_frozen_worker(&mut fleet, 0).await;
    fleet
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_job_that_never_reaches_its_worker_runs_once_on_another() {
    let mut fleet = fleet_with_a_frozen_worker().await;
    let host = host(fleet.plugin()).await;
    let job = submit(&host, GATED).await;
    until_started(&fleet, &job).await;
    fleet.add_worker(&[]).await;
    assert_eq!(fleet.lines("started", 1).await, ["1"]);

    fleet.worker(0).signal(Signal::CONT);
    fleet.worker(0).until_stderr("was not delivered").await;
    fleet.site.write("go", "");
    assert_eq!(notice(&host).await.status.state, JobState::Completed);
    assert_eq!(fleet.lines("started", 1).await, ["1"]);
    close(host).await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_job_that_never_reached_its_worker_can_be_stopped_and_never_runs() {
    let fleet = fleet_with_a_frozen_worker().await;
    let host = host(fleet.plugin()).await;
    let job = submit(&host, GATED).await;
    until_started(&fleet, &job).await;
    let stopped = call(&host, "job_stop", json!({ "job": job, "grace": "30s" })).await;
    assert_eq!((&stopped["outcome"], &stopped["state"]), (&json!("stopped"), &json!("stopped")));

    fleet.worker(0).signal(Signal::CONT);
    fleet.worker(0).until_stderr("was not delivered").await;
    assert!(!fleet.site.cwd().join("started").exists());
    close(host).await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_job_that_is_taken_back_after_its_claim_is_lost_and_not_run_again() {
    let fleet = Fleet::start().await;
    let host = host(fleet.plugin()).await;
    let job = submit(&host, GATED).await;
    fleet.lines("started", 1).await;
    take_back(&fleet, &job).await;

    let lost = notice(&host).await.status;
    assert_eq!(lost.state, JobState::Lost);
    assert!(lost.reason.unwrap().contains("not run again"));
    fleet.until_no_job_process().await;
    assert_eq!(fleet.lines("started", 1).await.len(), 1);
    close(host).await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_job_that_was_begun_is_not_said_never_to_have_run_when_its_next_offer_finds_no_worker() {
    let mut fleet = Fleet::without_workers().await;
    fleet.add_worker(&[]).await;
    let host = host(fleet.plugin().queue_timeout(Duration::from_secs(10))).await;
    let job = submit(&host, GATED).await;
    let mut worker = fleet.take_busy_worker().await;
    worker.signal(Signal::KILL);
    worker.exit_code().await;
    take_back(&fleet, &job).await;

    let lost = notice(&host).await.status;
    assert_eq!(lost.state, JobState::Lost, "{lost:?}");
    close(host).await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_job_that_reaches_no_worker_twice_fails_and_never_runs() {
    let mut fleet = fleet_with_a_frozen_worker().await;
    add_frozen_worker(&mut fleet, 1).await;
    let host = host(fleet.plugin()).await;
    submit(&host, GATED).await;
    let failed = notice(&host).await.status;
    assert_eq!(failed.state, JobState::Failed, "{failed:?}");
    assert!(failed.reason.unwrap().contains("did not begin it"));

    assert!(!fleet.site.cwd().join("started").exists());
    close(host).await;
}
