//! Concurrency, progress and cancellation.

use serde_json::json;

use crate::support::{GATE, Setup, collect_notices, is_gone, shell, until};

#[test]
fn calls_run_concurrently() {
    let setup = Setup::new();
    let mut client = setup.start();
    let waiting = client.begin("shell", json!({ "command": format!("{GATE}; echo second") }));
    assert_eq!(shell(&mut client, "touch gate; echo first")["text"], "first\n");
    assert_eq!(client.finish(waiting)["text"], "second\n");
}

#[test]
fn a_long_wait_sends_rising_progress_if_asked() {
    let setup = Setup::new();
    let mut client = setup.start();
    let jobs = json!({ "jobs": [setup.start_gated(&mut client, "true")] });
    let silent = client.begin("job_wait", jobs.clone());
    let params =
        json!({ "name": "job_wait", "arguments": jobs, "_meta": { "progressToken": "p" } });
    let wait = client.send("tools/call", params);
    let [first, second] = [(); 2].map(|()| {
        let progress = client.receive(|message| message["method"] == "notifications/progress");
        assert_eq!(progress["params"]["progressToken"], "p");
        progress["params"]["progress"].as_f64().unwrap()
    });
    assert!(first < second);
    setup.open_gate();
    assert_eq!(client.finish(wait)["reason"], "ended");
    assert_eq!(client.finish(silent)["reason"], "ended");
}

#[test]
fn a_cancelled_foreground_call_stops_its_command() {
    let setup = Setup::new();
    let mut client = setup.start();
    let (call, pid) = setup.begin_sleeper(&mut client, "shell", false);
    client.cancel(call);
    until("the job to stop", || {
        client.call("job_list", json!({}))["jobs"][0]["state"] == "stopped"
    });
    assert!(is_gone(pid));
    assert!(client.unclaimed().is_empty(), "a cancelled call gets no reply");
}

#[test]
fn a_cancelled_wait_stops_nothing_and_loses_no_notice() {
    let setup = Setup::new();
    let mut client = setup.start();
    let job = setup.start_gated(&mut client, "echo done");
    let wait = client.begin("job_wait", json!({ "jobs": [job] }));
    client.call("job_list", json!({}));
    client.cancel(wait);
    assert_eq!(client.call("job_list", json!({}))["jobs"][0]["state"], "running");
    setup.open_gate();
    let notices = collect_notices(&mut client, 1);
    assert_eq!(
        (&notices[0]["state"], &notices[0]["text"]),
        (&json!("completed"), &json!("done\n"))
    );
}

#[test]
fn a_late_or_unknown_cancellation_changes_nothing() {
    let setup = Setup::new();
    let mut client = setup.start();
    let call = client.begin("shell", json!({ "command": GATE, "wait": "1ms" }));
    let job = client.finish(call)["job"].clone();
    client.cancel(call);
    client.cancel(9999);
    client.request("ping", json!({}));
    setup.open_gate();
    assert_eq!(client.call("job_wait", json!({ "jobs": [job] }))["jobs"][0]["state"], "completed");
}

#[test]
fn calls_past_the_limit_are_refused_and_the_rest_go_on() {
    let setup = Setup::new();
    let mut client = setup.start();
    let jobs = json!({ "jobs": [setup.start_gated(&mut client, "true")] });
    let waits: Vec<_> = (0..1025).map(|_| client.begin("job_wait", jobs.clone())).collect();
    let refused = client.receive(|message| message["id"].is_u64());
    assert_eq!(refused["result"]["structuredContent"]["error"]["code"], "limit_reached");
    setup.open_gate();
    for wait in waits.into_iter().filter(|wait| refused["id"] != *wait) {
        assert_eq!(client.finish(wait)["reason"], "ended");
    }
}

#[test]
fn slow_patterns_hold_up_neither_other_calls_nor_their_own_timeout() {
    let setup = Setup::new();
    let mut client = setup.start();
    let job = shell(&mut client, "seq 60000 | tr '0-9\\n' ababbaabbab")["job"].clone();
    let wait = json!({ "jobs": [job], "until": "a.{9000}[cd]", "timeout": "1s" });
    let waits = [(); 2].map(|()| client.begin("job_wait", wait.clone()));
    assert_eq!(shell(&mut client, "echo other")["text"], "other\n");
    waits.into_iter().for_each(|wait| assert_eq!(client.finish(wait)["reason"], "timeout"));
}

#[test]
fn a_call_that_the_client_times_out_goes_on_and_the_next_reply_says_so() {
    let setup = Setup::new();
    let mut client = setup.start();
    let command = format!("echo 1 >started; {GATE}; echo built");
    let call = client.begin("shell", json!({ "command": command }));
    setup.pid_in("started");
    let cancel =
        json!({ "requestId": call, "reason": "McpError: MCP error -32001: Request timed out" });
    client.notify("notifications/cancelled", cancel);
    let next = client.call("job_list", json!({}));
    let (job, update) = (&next["jobs"][0]["job"], &next["updates"][0]);
    assert_eq!((&update["job"], &update["reason"]), (job, &json!("backgrounded")), "{next}");
    setup.open_gate();
    let waited = client.call("job_wait", json!({ "jobs": [job] }));
    assert!(waited["jobs"][0]["text"] == "built\n" && waited["updates"].is_null(), "{waited}");
}
