//! The shipped script, and what a script can do.

use std::process::Stdio;

use scopetree_tests::{Running, sandbox};
use serde_json::json;

use crate::{GATE, background, has, shell_step};

#[tokio::test]
async fn the_demo_uses_both_results_across_a_rebuild_and_leaves_stdin_alone() {
    let sandbox = sandbox!();
    let mut command = sandbox.command(["demo", "--json"]);
    let done = Running::start(command.stdin(Stdio::piped())).finish().await.expect_code(0);
    let events = done.events();
    assert_eq!(events[0]["type"], "started");
    has(
        &events[1],
        json!({ "type": "plugins", "started": ["permissions", "shell", "jobs", "subagent", "project"] }),
    );
    has(
        &done.events_of("plugins")[1],
        json!({ "kept": ["permissions"], "closed": ["project", "subagent", "jobs", "shell"] }),
    );
    assert_eq!(done.events_of("notice").len(), 2);
    let text = "The numbers add up to 5050. There are 25 primes below 100.";
    has(
        &done.result(),
        json!({ "text": text, "released": "settled", "session": events[0]["session"] }),
    );
    assert_eq!(done.stderr, "");
    sandbox.assert_nothing_left();
}

#[tokio::test]
async fn the_calls_of_a_step_run_in_parallel() {
    let script = format!(
        "[[step]]\ncall = [\
           {{ name = 'a', tool = 'shell', input.command = '{GATE}; echo first' }},\
           {{ name = 'b', tool = 'shell', input.command = 'touch go; echo second' }}]\n\
         [[step]]\nsay = '{{{{a.text}}}} {{{{b.text}}}}'"
    );
    let sandbox = sandbox!();
    let done = sandbox.run_script(&script, &[]).finish().await.expect_code(0);
    assert_eq!(done.result()["text"], "first second");
}

#[tokio::test]
async fn an_ending_that_a_wait_carries_counts_like_a_notice() {
    let script = shell_step(&format!("{GATE}; echo out; exit 3"), "background = true")
        + "[[step]]\ncall = [\
             { name = 'wait', tool = 'job_wait', input.jobs = ['{{job.job}}'] },\
             { tool = 'shell', input.command = 'touch go' }]\n\
           [[step]]\nafter = ['job']\n\
           say = '{{wait.reason}} {{wait.jobs.0.exit_code}} {{job.state}} {{job.text}}'";
    let sandbox = sandbox!();
    let done = sandbox.run_script(&script, &[]).finish().await.expect_code(0);
    assert_eq!(done.result()["text"], "ended 3 failed out");
    assert!(done.events_of("notice").is_empty());
}

#[tokio::test]
async fn a_job_that_ends_before_the_turn_does_still_leads_to_the_step_after_it() {
    let script = shell_step("echo quick", "background = true")
        + "[[step]]\ncall = [{ tool = 'job_wait', input.jobs = ['{{job.job}}'] }]\n\
           [[step]]\nrebuild = 'jobs'\nsay = 'early'\n\
           [[step]]\nafter = ['job']\nsay = '{{job.text}}'";
    let sandbox = sandbox!();
    let done = sandbox.run_script(&script, &[]).finish().await.expect_code(0);
    assert_eq!(done.result()["text"], "quick");
    assert_eq!(done.events_of("plugins")[1]["started"], json!(["jobs", "subagent", "project"]));
}

#[tokio::test]
async fn a_script_that_has_run_out_still_reports_a_late_ending() {
    let sandbox = sandbox!();
    let script =
        shell_step(&format!("{GATE}; echo late"), "background = true") + "[[step]]\nsay = 'bye'";
    let mut run = sandbox.run_script(&script, &[]);
    let held = run.until("held").await;
    sandbox.write("go", "");
    let text = format!("bye\n{} completed: late", held["jobs"][0].as_str().unwrap());
    assert_eq!(run.finish().await.expect_code(0).result()["text"], text);
}

#[tokio::test]
async fn nested_subagents_hold_their_own_answers() {
    let ask = |table: &str, prompt: &str| {
        format!(
            "[[{table}]]\ncall = [{{ name = 'it', tool = 'subagent', \
               input = {{ prompt = '{prompt}', background = true }} }}]\n\
             [[{table}]]\nafter = ['it']\nsay = '({{{{it.text}}}})'\n"
        )
    };
    let script = ask("step", "dig")
        + "[[subagent]]\nprompt = 'dig'\n"
        + &ask("subagent.step", "dig deeper")
        + "[[subagent]]\nprompt = 'dig deeper'\n"
        + &background("echo gold").replace("[[step", "[[subagent.step");
    let sandbox = sandbox!();
    let done = sandbox.run_script(&script, &[]).finish().await.expect_code(0);
    assert_eq!(done.result()["text"], "((exit 0: gold))");
}

#[tokio::test]
async fn a_step_that_cannot_be_done_fails_the_query() {
    let cases = [
        ("say = '{{job.txet}}'", "step 2 of the script failed: there is no `job.txet`"),
        ("say = 'x'\nrebuild = 'audit'", "plugin `audit` is not in the config's list"),
    ];
    for (step, message) in cases {
        let sandbox = sandbox!();
        let script = shell_step("true", "wait = 60") + "[[step]]\n" + step;
        let done = sandbox.run_script(&script, &[]).finish().await.expect_code(1);
        assert!(done.result()["is_error"] == true && done.stderr.contains(message), "{done:?}");
    }
}

#[tokio::test]
async fn the_prompt_comes_from_the_argument_the_script_or_stdin() {
    let say = "[[step]]\nsay = '<{{prompt}}>'";
    let own = &format!("prompt = 'own'\n{say}");
    let cases = [
        (say, None, "<piped é>"),
        (own, None, "<own>"),
        (own, Some("-"), "<piped é>"),
        (own, Some("given"), "<given>"),
    ];
    for (script, argument, expected) in cases {
        let sandbox = sandbox!();
        sandbox.write("script.toml", script);
        let stdin = std::fs::File::open(sandbox.write("stdin", "\u{feff}piped é\r\n")).unwrap();
        let mut command = sandbox.command(["run", "--json", "--script", "script.toml"]);
        let done = Running::start(command.args(argument).stdin(stdin)).finish().await;
        assert_eq!(done.expect_code(0).result()["text"], expected);
    }
}

#[tokio::test]
async fn jobs_get_the_environment_without_provider_keys() {
    let sandbox = sandbox!();
    sandbox.write("script.toml", background("echo \"$ANTHROPIC_API_KEY|$OPENAI_API_KEY|$MINE\""));
    let mut command = sandbox.command(["run", "go", "--json", "--script", "script.toml"]);
    command.envs([("ANTHROPIC_API_KEY", "dummy"), ("OPENAI_API_KEY", "dummy"), ("MINE", "kept")]);
    assert_eq!(Running::start(&mut command).finish().await.result()["text"], "exit 0: ||kept");
}
