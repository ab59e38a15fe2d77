//! How long an answer is held, and where that is set.

use scopetree_tests::{Running, sandbox};
use serde_json::json;

use crate::{ENDLESS, GATE, background, has, shell_step};

const OURS: &str = "SCOPETREE_CEILING";
const CLAUDE: &str = "CLAUDE_CODE_PRINT_BG_WAIT_CEILING_MS";

#[tokio::test]
async fn a_ceiling_releases_the_held_answer_and_names_what_it_stopped() {
    for ceiling in ["0", "200MS"] {
        let sandbox = sandbox!();
        let run = sandbox.run_script(&background(ENDLESS), &["--ceiling", ceiling]);
        let done = run.finish().await.expect_code(3);
        let job = &done.events_of("tool_result")[0]["output"]["job"];
        let expected = json!({ "text": "early", "released": "ceiling", "abandoned": [job] });
        has(&done.result(), expected);
        sandbox.assert_nothing_left();
    }
}

#[tokio::test]
async fn without_a_ceiling_only_the_fresh_answer_is_the_result() {
    let sandbox = sandbox!();
    let args = ["--ceiling", "none", "--drain-grace", "1h"];
    let mut run = sandbox.run_script(&background(&format!("{GATE}; echo late")), &args);
    assert_eq!(run.until("text").await["text"], "early");
    run.until("held").await;
    sandbox.write("go", "");
    let done = run.finish().await.expect_code(0);
    has(&done.result(), json!({ "text": "exit 0: late", "released": "settled", "abandoned": [] }));
}

#[tokio::test]
async fn a_service_holds_nothing_and_is_gone_before_the_result() {
    let sandbox = sandbox!();
    let script =
        shell_step(&format!("echo ready; {ENDLESS}"), "background = true, kind = 'service'")
            + "[[step]]\n[[step.call]]\ntool = 'job_wait'\n\
           input = { jobs = ['{{job.job}}'], until = 'ready' }\n[[step]]\nsay = 'serving'\n";
    let mut run = sandbox.run_script(&script, &["--ceiling", "none"]);
    has(&run.until("result").await, json!({ "text": "serving", "released": "settled" }));
    assert!(sandbox.processes().iter().all(|(pid, _)| pid.cast_unsigned() == run.pid()));
    assert!(run.finish().await.expect_code(0).events_of("held").is_empty());
}

/// The line that says how long is left, and stderr, under these settings.
async fn hold_under(
    flag: Option<&str>,
    config: &str,
    variables: &[(&str, &str)],
) -> (String, String) {
    let sandbox = sandbox!();
    sandbox.write_config(config);
    sandbox.write("script.toml", background(GATE));
    let mut command = sandbox.command(["run", "go", "--script", "script.toml"]);
    command.args(flag.map(|ceiling| format!("--ceiling={ceiling}"))).envs(variables.to_vec());
    let mut run = Running::start(&mut command);
    let line = loop {
        let line = run.line().await.unwrap();
        if line.contains("left)") || line.contains("ceiling") {
            break line;
        }
    };
    sandbox.write("go", "");
    (line, run.finish().await.stderr)
}

#[tokio::test]
async fn the_flag_outranks_our_variable_the_config_and_claude_codes_variable_in_turn() {
    // Half an hour past, so that a slow run shows the same hour.
    let (config, both) = ("ceiling = '3h30m'", [(OURS, "2h30m"), (CLAUDE, "16200000")]);
    assert!(hold_under(Some("1h30m"), config, &both).await.0.contains("(1h"));
    assert!(hold_under(None, config, &both).await.0.contains("(2h"));
    assert!(hold_under(None, config, &[(OURS, " "), both[1]]).await.0.contains("(3h"));
    assert!(hold_under(None, "", &both[1..]).await.0.contains("(4h"));
    assert!(hold_under(None, "ceiling = 'None'", &[]).await.0.contains("(no ceiling)"));
}

#[tokio::test]
async fn a_blank_or_invalid_value_of_claude_codes_variable_gives_the_default() {
    for value in ["", "soon", "-5"] {
        let (line, _) = hold_under(None, "", &[(CLAUDE, value)]).await;
        assert!(line.contains("(10m00s") || line.contains("(9m"), "{line}");
    }
}

#[tokio::test]
async fn zero_in_claude_codes_variable_does_not_wait_and_warns() {
    let sandbox = sandbox!();
    sandbox.write("script.toml", background(ENDLESS));
    let mut command = sandbox.command(["run", "go", "--script", "script.toml"]);
    let done = Running::start(command.env(CLAUDE, "0")).finish().await.expect_code(3);
    assert!(done.stderr.contains("reads 0 as no limit"), "{}", done.stderr);
}

#[tokio::test]
async fn the_turn_limit_fails_the_query_and_stops_its_jobs() {
    for (config, args) in [("max_turns = 9", &["--max-turns", "1"][..]), ("max_turns = 1", &[])] {
        let sandbox = sandbox!();
        sandbox.write_config(config);
        let done = sandbox.run_script(&background(ENDLESS), args).finish().await.expect_code(1);
        assert_eq!(done.result()["is_error"], true);
        assert_eq!(done.stderr.matches("limit of 1 turn ").count(), 1, "{}", done.stderr);
        sandbox.assert_nothing_left();
    }
}
