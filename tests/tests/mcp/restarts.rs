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
