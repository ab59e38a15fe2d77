//! `--resume`.

use std::process::Stdio;

use scopetree_tests::{Running, Signal, sandbox};
use serde_json::json;

use crate::{ENDLESS, has, shell_step};

fn resume(session: &serde_json::Value) -> [&str; 5] {
    ["run", "--script", "script.toml", "--resume", session.as_str().unwrap()]
}

#[tokio::test]
async fn an_interrupted_run_carries_on_in_its_own_directory_and_hears_of_its_job_once() {
    let sandbox = sandbox!();
    sandbox.write("project/here", "found");
    let script = shell_step(ENDLESS, "background = true")
        + "[[step]]\nsay = 'early'\n\
           [[step]]\nafter = ['job']\ncall = [{ name = 'look', tool = 'shell', input.command = 'cat here' }]\n\
           [[step]]\nsay = '{{job.state}}, {{look.text}}'";
    let mut first = sandbox.run_script(&script, &["--cwd", "project"]);
    let session = first.until("started").await["session"].take();
    first.until("held").await;

    let busy = sandbox.run(resume(&session)).await.expect_code(1);
    assert!(busy.stderr.contains(session.as_str().unwrap()), "{}", busy.stderr);
    first.signal(Signal::TERM);
    first.finish().await.expect_code(143);

    for notices in [1, 0] {
        let done = sandbox.run(resume(&session).into_iter().chain(["--json"])).await.expect_code(0);
        has(&done.result(), json!({ "session": session, "text": "stopped, found" }));
        assert_eq!(done.events_of("notice").len(), notices);
    }
    let shown = sandbox.run(resume(&session)).await.expect_code(0).stdout;
    assert!(shown.ends_with("\nstopped, found\n"), "{shown}");
    let elsewhere = sandbox.run(resume(&session).into_iter().chain(["--cwd", "."])).await;
    assert!(elsewhere.expect_code(2).stderr.contains("belongs to"));
}

#[tokio::test]
async fn a_new_prompt_leads_to_the_next_step_and_a_silent_stdin_to_none() {
    let sandbox = sandbox!();
    let first = sandbox.run_script("step = [{ say = 'one' }, { say = 'two' }]", &[]).finish().await;
    let session = &first.result()["session"];
    let mut command = sandbox.command(resume(session));
    command.arg("--json").stdin(Stdio::piped());
    let silent = Running::start(&mut command).finish().await.expect_code(0);
    assert!(silent.result()["text"] == "one" && silent.stderr.contains("stdin is silent"));
    assert_eq!(Running::start(command.arg("more")).finish().await.result()["text"], "two");
}
