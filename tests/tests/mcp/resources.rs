//! What jobs cannot take from the server, and what they give back.

use std::fs::File;

use rustix::pty::{self, OpenptFlags};
use scopetree_tests::mcp::McpClient;
use serde_json::json;

use crate::support::{Setup, collect_notices, notices_of, shell, until};

#[test]
fn a_job_never_reads_the_servers_stdin() {
    let setup = Setup::new();
    let mut client = setup.start();
    let cat = client.begin("shell", json!({ "command": "sleep 0.1 & cat" }));
    assert_eq!(shell(&mut client, "echo intact")["text"], "intact\n");
    let cat = client.finish(cat);
    assert_eq!((&cat["exit_code"], &cat["text"]), (&json!(0), &json!("")));
}

#[test]
fn a_job_cannot_take_the_servers_terminal() {
    let terminal =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&terminal).unwrap();
    let path = pty::ptsname(&terminal, Vec::new()).unwrap().into_string().unwrap();
    let setup = Setup::new();
    // A session's leader gets the first terminal that it opens.
    let mut command = setup.command_through(&["setsid", "sh", "-c", r#"exec "$@" 3<>"$0""#, &path]);
    let mut client = McpClient::start(&mut command);
    let terminal = File::from(terminal);
    let in_foreground =
        || rustix::termios::tcgetpgrp(&terminal).unwrap().as_raw_pid().cast_unsigned();
    assert_eq!(in_foreground(), client.pid());

    assert_eq!(shell(&mut client, "bash --norc -ic true")["exit_code"], 0);
    assert_eq!(shell(&mut client, "read x </dev/tty")["state"], "failed");
    assert_eq!(in_foreground(), client.pid());
}

#[test]
fn a_thousand_unread_jobs_fit_in_128_descriptors() {
    let setup = Setup::new();
    let mut command = setup.command_through(&["sh", "-c", r#"ulimit -n 128; exec "$@""#, "sh"]);
    let mut client = McpClient::start(&mut command);
    let idle = idle_descriptors(&mut client);
    for _ in 0..100 {
        let start = json!({ "command": "true", "background": true });
        let calls: Vec<_> = (0..10).map(|_| client.begin("shell", start.clone())).collect();
        let mut notices = Vec::new();
        for call in calls {
            let reply = client.finish(call);
            assert!(reply["job"].is_string(), "{reply}");
            notices.extend(notices_of(&reply));
        }
        notices.extend(collect_notices(&mut client, 10 - notices.len()));
        assert!(notices.iter().all(|notice| notice["state"] == "completed"), "{notices:?}");
    }
    until("the descriptors to be returned", || client.footprint().descriptors <= idle);
}

#[test]
fn two_hundred_jobs_run_at_once_and_give_everything_back() {
    let setup = Setup::new();
    let mut client = setup.start();
    let (idle, threads) = (idle_descriptors(&mut client), client.footprint().threads);
    let start = json!({ "command": "exec cat", "background": true, "stdin": "pipe" });
    let jobs: Vec<_> =
        (0..200).map(|_| client.call("shell", start.clone())["job"].clone()).collect();
    let listed = client.call("job_list", json!({}));
    let running = listed["jobs"].as_array().unwrap().iter().filter(|job| job["state"] == "running");
    assert_eq!(running.count(), 200);
    assert!(client.footprint().threads <= threads + 8);

    let stops: Vec<_> =
        jobs.iter().map(|job| client.begin("job_stop", json!({ "job": job }))).collect();
    stops.into_iter().for_each(|stop| assert_eq!(client.finish(stop)["outcome"], "stopped"));
    until("the descriptors to be returned", || client.footprint().descriptors <= idle);
    assert_eq!(client.call("job_output", json!({ "job": jobs[0] }))["state"], "stopped");
    assert!(collect_notices(&mut client, 0).is_empty());
}

/// The first job opens what all jobs share.
fn idle_descriptors(client: &mut McpClient) -> usize {
    shell(client, "true");
    client.call("job_list", json!({}));
    client.footprint().descriptors
}
