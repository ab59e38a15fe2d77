//! A server takes up what an earlier one left in its directory.

use rustix::process::Signal;
use scopetree_tests::mcp::McpClient;
use serde_json::json;

use crate::support::{GATE, Setup, collect_notices, shell, until};

#[test]
fn a_killed_server_leaves_no_orphan_and_a_true_record() {
    let setup = Setup::new();
    let mut client = setup.start();
    let failed = shell(&mut client, "echo kept; exit 7")["job"].clone();
    let (call, _) = setup.begin_sleeper(&mut client, "shell", true);
    let lost = client.finish(call)["job"].clone();
    client.signal(Signal::KILL);
    client.wait();
    until("the tree to end", || setup.sandbox.processes().is_empty());

    let mut client = setup.start();
    let mut notices = collect_notices(&mut client, 1);
    // A crash may repeat an ending whose acknowledgement was under way.
    notices.retain(|notice| notice["job"] != failed);
    assert_eq!(notices.len(), 1, "{notices:?}");
    assert_eq!((&notices[0]["job"], &notices[0]["state"]), (&lost, &json!("lost")));
    let old = client.call("job_output", json!({ "job": failed, "cursor": 0 }));
    assert_eq!((&old["exit_code"], &old["text"]), (&json!(7), &json!("kept\n")));

    drop(client);
    assert!(collect_notices(&mut setup.start(), 0).is_empty());
}

#[test]
fn a_detached_job_is_found_with_its_true_exit() {
    let setup = Setup::new();
    let command = format!("{GATE}; echo late; exit 5");
    let start = json!({ "command": command, "background": true, "detached": true });
    let job = setup.start().call("shell", start)["job"].clone();
    let mut client = setup.start();
    assert_eq!(client.call("job_output", json!({ "job": job }))["state"], "running");
    setup.open_gate();
    let notice = collect_notices(&mut client, 1).remove(0);
    assert_eq!((&notice["exit_code"], &notice["text"]), (&json!(5), &json!("late\n")));
}

#[test]
fn an_ending_whose_reply_could_not_be_written_is_announced_later() {
    let setup = Setup::new();
    let mut client = setup.start();
    // The reply is larger than the pipe, which is never emptied.
    let job = setup.start_gated(&mut client, "seq 100000");
    client.begin("job_wait", json!({ "jobs": [job] }));
    setup.open_gate();
    client.wait_readable();
    drop(client);
    let notices = collect_notices(&mut setup.start(), 1);
    assert_eq!((&notices[0]["job"], &notices[0]["state"]), (&job, &json!("completed")));
}

#[test]
fn other_servers_have_jobs_of_their_own() {
    let setup = Setup::new();
    let count = |mut client: McpClient| {
        client.call("job_list", json!({}))["jobs"].as_array().unwrap().len()
    };
    let mut first = setup.start();
    shell(&mut first, "mkdir elsewhere");
    assert_eq!(count(setup.start()), 0, "the first is alive");
    drop(first);
    assert_eq!(count(McpClient::start(setup.command().args(["--cwd", "elsewhere"]))), 0);
    assert_eq!(count(McpClient::start(setup.command().arg("--new-session"))), 0);
    assert_eq!(count(setup.start()), 1);
}

/// Ends a server while a job runs, which leaves an unread ending. Returns that job.
fn leave_unread(mut client: McpClient, setup: &Setup) -> serde_json::Value {
    let (call, _) = setup.begin_sleeper(&mut client, "shell", true);
    client.finish(call)["job"].clone()
}

#[test]
fn every_unread_ending_here_is_delivered_whatever_happened_elsewhere() {
    let setup = Setup::new();
    let servers = [setup.start(), setup.start()];
    let mut jobs = servers.map(|server| leave_unread(server, &setup)).to_vec();
    let mut other = McpClient::start(setup.command().arg("--cwd").arg(setup.sandbox.home()));
    (0..260).for_each(|_| drop(shell(&mut other, "true")));

    let mut client = setup.start();
    for notice in collect_notices(&mut client, 2) {
        jobs.retain(|job| *job != notice["job"]);
        assert_eq!(client.call("job_output", json!({ "job": notice["job"] }))["state"], "stopped");
    }
    assert!(jobs.is_empty());
}

#[test]
fn a_server_that_did_nothing_pushes_no_session_out() {
    let setup = Setup::new();
    setup.configure("[store]\nkeep_sessions = 1");
    let job = shell(&mut setup.start(), "true")["job"].clone();
    for _ in 0..3 {
        McpClient::start(setup.command().arg("--new-session")).call("job_list", json!({}));
    }
    assert_eq!(setup.start().call("job_output", json!({ "job": job }))["state"], "completed");
}

#[test]
fn the_logs_of_killed_servers_count_against_the_limit() {
    let setup = Setup::new();
    setup.configure("[store]\nmax_log_mib = 1");
    let start = || McpClient::start(setup.command().arg("--new-session"));
    for _ in 0..3 {
        let mut client = start();
        let flood =
            json!({ "command": "printf %3000000s; echo done; sleep 300", "background": true });
        let job = client.call("shell", flood)["job"].clone();
        client.call("job_wait", json!({ "jobs": [job], "until": "done" }));
        client.signal(Signal::KILL);
    }
    let _pruner = start();
    until("the logs to go", || {
        let dirs = setup.sandbox.state().join("jobs").read_dir().unwrap().flatten();
        let files = dirs.flat_map(|dir| dir.path().read_dir().into_iter().flatten().flatten());
        files.filter_map(|file| Some(file.metadata().ok()?.len())).sum::<u64>() <= 1 << 20
    });
    assert!(collect_notices(&mut setup.start(), 3).iter().all(|notice| notice["state"] == "lost"));
}
