//! `mcp --brief`.

use scopetree_tests::mcp::McpClient;
use serde_json::{Value, json};

use crate::support::{GATE, Setup, until};

fn start(setup: &Setup) -> McpClient {
    McpClient::start(setup.command().arg("--brief"))
}

/// The reply's one text.
fn call(client: &mut McpClient, tool: &str, arguments: Value) -> String {
    let reply = client.request("tools/call", json!({ "name": tool, "arguments": arguments }));
    let (result, content) = (&reply["result"], reply["result"]["content"].as_array().unwrap());
    let text = content[0]["text"].as_str().unwrap();
    assert!(content.len() == 1 && result["structuredContent"].is_null() && text.len() <= 16 << 10);
    assert_eq!(result["isError"], text.starts_with("[error"), "{reply}");
    text.to_owned()
}

fn start_job(client: &mut McpClient, command: &str) -> String {
    let reply = call(client, "shell", json!({ "command": command, "background": true }));
    reply.strip_prefix('[').unwrap().split(' ').next().unwrap().to_owned()
}

#[test]
fn a_reply_is_short_text_with_the_notices_after_it() {
    let setup = Setup::new();
    let mut client = start(&setup);
    assert_eq!(call(&mut client, "shell", json!({ "command": "echo hi" })), "hi\n");
    assert!(
        call(&mut client, "job_stop", json!({ "job": "x" })).starts_with("[error: unknown_job]")
    );
    let job = start_job(&mut client, &format!("{GATE}; seq 9000; exit 4"));
    setup.open_gate();
    let mut reply = String::new();
    until("the notice", || {
        reply = call(&mut client, "shell", json!({ "command": "seq 20000" }));
        reply.contains("[notice: ")
    });
    assert!(reply.contains(&format!("\n20000\n[notice: {job} failed, exit 4: \"until")), "{reply}");
    assert!(reply.starts_with("1\n2\n") && reply.ends_with("\n9000\n"));
}

#[test]
fn pages_are_whole_and_output_that_was_passed_over_is_not_offered_again() {
    let setup = Setup::new();
    let mut client = start(&setup);
    let job = start_job(&mut client, "seq 50000; echo 1 >written; sleep 300");
    setup.pid_in("written");
    let first = call(&mut client, "job_wait", json!({ "jobs": [job], "until": "^50000\n" }));
    assert!(first.contains("\n1\n2\n") && first.ends_with("\n50000\n"), "{first}");
    assert_eq!(call(&mut client, "job_output", json!({ "job": job })), "[running]");
    let page = call(&mut client, "job_output", json!({ "job": job, "cursor": 0 }));
    assert!(!page.contains("left out") && page.contains(" cursor=15000 "), "{page}");
}

#[test]
fn the_list_leaves_out_calls_that_ended_in_the_foreground_also_after_a_restart() {
    let setup = Setup::new();
    let mut client = start(&setup);
    call(&mut client, "shell", json!({ "command": "echo quick" }));
    let moved = call(&mut client, "shell", json!({ "command": GATE, "wait": 0 }));
    let job = moved[1..].split(' ').next().unwrap();
    setup.open_gate();
    assert_eq!(call(&mut client, "job_wait", json!({ "jobs": [job] })), "[completed]");
    drop(client);
    let list = call(&mut start(&setup), "job_list", json!({}));
    assert!(list.starts_with(&format!("{job} completed")) && list.lines().count() == 1, "{list}");
}

#[test]
fn an_update_comes_with_the_next_reply() {
    let setup = Setup::new();
    let mut client = start(&setup);
    let watch = json!({ "command": "echo ready; sleep 300", "notify_on": "ready" });
    let reply = call(&mut client, "shell", watch);
    let job = reply[1..].split(' ').next().unwrap();
    assert_eq!(reply, format!("[{job} running]\nready\n[update: {job} matched]\nready\n"));
}
