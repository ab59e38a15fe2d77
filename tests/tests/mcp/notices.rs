//! Each ending is heard of once.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::{Setup, collect_notices, notices_of, shell, until};

#[test]
fn any_reply_carries_a_notice_even_a_refusal() {
    let setup = Setup::new();
    let mut client = setup.start();
    let job = setup.start_gated(&mut client, "echo oops; exit 3");
    setup.open_gate();
    let notice = collect_notices(&mut client, 1).remove(0);
    let expected = json!({ "type": "notice", "job": job, "state": "failed", "exit_code": 3, "text": "oops\n" });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(notice[key], *value));
    assert!(notice["id"].is_string() && notice["session"].is_string());
    assert_eq!(client.call("job_list", json!({}))["notices"], json!([]));
}

#[test]
fn a_result_that_carries_the_ending_stands_in_for_the_notice() {
    let setup = Setup::new();
    let mut client = setup.start();
    let (waited, stopped) =
        (setup.start_gated(&mut client, "true"), setup.start_gated(&mut client, "true"));
    let replies = [
        client.call("job_stop", json!({ "job": stopped })),
        client.call("job_output", json!({ "job": waited })),
        shell(&mut client, "true"),
    ];
    setup.open_gate();
    let ending = client.call("job_wait", json!({ "jobs": [waited] }));
    for reply in replies.iter().chain([&ending, &client.call("job_list", json!({}))]) {
        assert_eq!(reply["notices"], json!([]));
    }
}

#[test]
fn concurrent_and_cancelled_calls_neither_lose_nor_repeat_a_notice() {
    const JOBS: usize = 100;
    let setup = Setup::new();
    let mut client = setup.start();
    let (mut jobs, mut notices) = (BTreeSet::new(), Vec::new());
    for _ in 0..JOBS {
        let start = client.begin("shell", json!({ "command": "true", "background": true }));
        for _ in 0..4 {
            let call = client.begin("job_list", json!({}));
            client.cancel(call);
        }
        let reply = client.finish(start);
        jobs.insert(reply["job"].to_string());
        notices.extend(notices_of(&reply));
    }
    until("every notice", || {
        notices.extend(notices_of(&client.call("job_list", json!({}))));
        // A reply can overtake its cancellation.
        for late in client.unclaimed() {
            notices.extend(notices_of(&late["result"]["structuredContent"]));
        }
        notices.len() >= JOBS
    });
    assert_eq!(notices.len(), JOBS);
    assert_eq!(
        notices.iter().map(|notice| notice["job"].to_string()).collect::<BTreeSet<_>>(),
        jobs
    );
    assert!(collect_notices(&mut client, 0).is_empty());
}
