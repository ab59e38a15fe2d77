//! Servers that are missing or go away, and calls that cannot work.

use std::time::Duration;

use scopetree_host::{ErrorCode, JobState};
use scopetree_temporal::{Server, Temporal};
use scopetree_tests::{eventually, sandbox};
use serde_json::json;
use tokio::net::TcpSocket;

use crate::fleet::{Fleet, GATED, QUEUE, TREE, call, close, host, notice, submit};

const SECOND: Duration = Duration::from_secs(1);

/// A port that is ours, and refuses connections.
fn no_server() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    (socket, url)
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_server_restart_loses_neither_a_running_job_nor_one_that_ends_meanwhile() {
    let mut fleet = Fleet::start().await;
    let host = host(fleet.plugin()).await;
    let early = "echo >> started; until [ -e early ]; do sleep 0.05; done; echo early";
    submit(&host, early).await;
    submit(&host, &format!("{GATED}; echo late")).await;
    fleet.lines("started", 2).await;

    fleet.kill_server().await;
    fleet.site.write("early", "");
    let early = || fleet.job_processes().iter().any(|(_, command)| command.contains("early"));
    eventually("the first job to end", || (!early()).then_some(())).await;
    // The outage itself: longer than the SDK keeps a result by default.
    tokio::time::sleep(11 * SECOND).await;
    fleet.start_server().await;

    for text in ["early\n", "late\n"] {
        let notice = notice(&host).await;
        assert_eq!((notice.status.state, &*notice.text), (JobState::Completed, text));
        fleet.site.write("go", "");
    }
    assert_eq!(fleet.lines("started", 2).await.len(), 2);
    submit(&host, "true").await;
    assert_eq!(notice(&host).await.status.state, JobState::Completed);
    close(host).await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_server_that_stays_away_ends_the_job_on_both_sides() {
    let mut fleet = Fleet::start().await;
    let host = host(fleet.plugin().heartbeat_timeout(8 * SECOND).outage_timeout(SECOND)).await;
    submit(&host, TREE).await;
    fleet.lines("started", 1).await;
    fleet.kill_server().await;
    let status = notice(&host).await.status;
    assert_eq!(status.state, JobState::Lost);
    assert!(status.reason.unwrap().contains("out of reach"));
    fleet.until_no_job_process().await;
    close(host).await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_stop_that_cannot_be_confirmed_says_so_and_is_carried_out_later() {
    let mut fleet = Fleet::start().await;
    let host = host(fleet.plugin()).await;
    let job = submit(&host, TREE).await;
    fleet.lines("started", 1).await;
    fleet.kill_server().await;
    let stop = call(&host, "job_stop", json!({ "job": job, "grace": 0 })).await;
    assert_eq!((&stop["state"], &stop["outcome"]), (&json!("failed"), &json!("incomplete")));
    assert!(stop["survivors"][0].as_str().unwrap().contains("cannot reach"), "{stop}");
    fleet.start_server().await;
    fleet.until_no_job_process().await;
    close(host).await;
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn an_unknown_namespace_is_named() {
    let fleet = Fleet::without_workers().await;
    let server = Server::new(fleet.url()).api_key("dummy").namespace("nowhere");
    let host = host(Temporal::new(server).submit_timeout(60 * SECOND)).await;
    let refused = host.call("shell", json!({ "command": "true", "queue": QUEUE })).await;
    assert!(refused.is_error && refused.output.to_string().contains("nowhere is not found"));
    close(host).await;

    let args = ["worker", "--temporal", &fleet.url(), "--queue", QUEUE, "--namespace", "nowhere"];
    assert!(fleet.site.run(args).await.expect_code(1).stderr.contains("nowhere is not found"));
}

#[tokio::test]
async fn without_a_server_a_call_is_refused_and_a_worker_does_not_start() {
    let (_socket, url) = no_server();
    let host = host(Temporal::new(Server::new(&url).api_key("dummy")).submit_timeout(SECOND)).await;
    let refused = host.call("shell", json!({ "command": "true", "queue": QUEUE })).await;
    let message = refused.output["error"]["message"].as_str().unwrap();
    assert!(message.contains(&url) && message.contains("nothing was started"), "{message}");
    assert_eq!(call(&host, "job_list", json!({})).await["jobs"], json!([]));
    close(host).await;

    let worker = sandbox!().run(["worker", "--temporal", &url, "--queue", QUEUE]).await;
    assert!(worker.expect_code(1).stderr.contains("Connection refused"));
}

#[tokio::test]
async fn what_cannot_work_is_refused_before_anything_is_sent() {
    use ErrorCode::{InvalidArgument, LimitReached, Unsupported};

    let (_socket, url) = no_server();
    let host = host(Temporal::new(Server::new(&url).api_key("dummy")).queue(QUEUE)).await;
    for (key, value, code, cause) in [
        ("stdin", json!("pty"), Unsupported, "takes no input"),
        ("queue", json!("other"), InvalidArgument, "use one of: builds"),
        ("queue", json!(""), InvalidArgument, "queue name"),
        ("queue", json!(7), InvalidArgument, "queue must be a string"),
        ("timeout", json!("soon"), InvalidArgument, "timeout"),
        ("colour", json!(true), InvalidArgument, "colour"),
        ("command", json!("#".repeat(2 << 20)), LimitReached, "1 MiB"),
    ] {
        let mut input = json!({ "command": "true", "queue": QUEUE });
        input[key] = value;
        let refused = host.call("shell", input).await;
        assert_eq!(refused.error_code(), Some(code), "{}", refused.output);
        assert!(refused.output.to_string().contains(cause), "{}", refused.output);
    }
    close(host).await;

    for (flag, value) in [("--max-jobs", "0"), ("--heartbeat", "1h"), ("--cwd", "missing")] {
        let args = ["worker", "--temporal", &url, "--queue", QUEUE, flag, value];
        sandbox!().run(args).await.expect_code(2);
    }
}
