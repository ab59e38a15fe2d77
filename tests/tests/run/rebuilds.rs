//! The config is edited while a real job runs.

use scopetree_tests::{Running, Sandbox, sandbox};
use serde_json::json;

use crate::{GATE, background, has, plugins};

async fn held_on(sandbox: &Sandbox, args: &[&str]) -> Running {
    let mut run = sandbox.run_script(&background(&format!("{GATE}; echo built; exit 7")), args);
    run.until("held").await;
    run
}

/// Lets the job end, and checks that the agent hears of it once. Returns the count of rebuilds.
async fn finish_with_one_notice(sandbox: &Sandbox, run: Running) -> usize {
    sandbox.write("go", "");
    let done = run.finish().await.expect_code(0);
    let notices = done.events_of("notice");
    assert_eq!(notices.len(), 1);
    has(&notices[0], json!({ "state": "failed", "exit_code": 7, "text": "built\n" }));
    has(&done.result(), json!({ "text": "exit 7: built", "released": "settled" }));
    sandbox.assert_nothing_left();
    done.events_of("plugins").len() - 1
}

#[tokio::test]
async fn a_job_is_announced_once_with_no_rebuild() {
    let sandbox = sandbox!();
    let config = sandbox.write_config(plugins(&["audit", "shell"]));
    let run = held_on(&sandbox, &[]).await;
    assert_eq!(finish_with_one_notice(&sandbox, run).await, 0);
    // A relative path starts at the config's directory.
    let audit = std::fs::read_to_string(config.with_file_name("audit.jsonl")).unwrap();
    assert!(audit.lines().count() == 1 && audit.contains("echo built"), "{audit}");
}

#[tokio::test]
async fn a_job_outlives_the_rebuild_of_the_plugin_that_started_it() {
    let sandbox = sandbox!();
    sandbox.write_config(plugins(&["audit", "shell"]));
    let mut run = held_on(&sandbox, &[]).await;
    sandbox.write_config(plugins(&["shell"]));
    has(
        &run.until("plugins").await,
        json!({ "kept": ["permissions"], "closed": ["shell", "audit"], "started": ["shell"], "failed": [] }),
    );
    assert_eq!(finish_with_one_notice(&sandbox, run).await, 1);
}

#[tokio::test]
async fn with_reload_affected_the_later_plugins_are_kept() {
    let sandbox = sandbox!();
    let config = |ids: &[&str]| format!("reload = 'affected'\n{}", plugins(ids));
    sandbox.write_config(config(&["audit", "shell"]));
    let mut run = held_on(&sandbox, &[]).await;
    sandbox.write_config(config(&["shell"]));
    let expected = json!({ "kept": ["permissions", "shell"], "closed": ["audit"], "started": [] });
    has(&run.until("plugins").await, expected);
    finish_with_one_notice(&sandbox, run).await;
}

#[tokio::test]
async fn a_job_outlives_the_removal_of_its_plugin() {
    let sandbox = sandbox!();
    sandbox.write_config(plugins(&["audit", "shell"]));
    let mut run = held_on(&sandbox, &[]).await;
    sandbox.write_config(plugins(&["audit"]));
    let expected = json!({ "kept": ["permissions", "audit"], "closed": ["shell"], "started": [] });
    has(&run.until("plugins").await, expected);
    finish_with_one_notice(&sandbox, run).await;
}

#[tokio::test]
async fn a_broken_file_is_reported_with_its_line_and_changes_nothing() {
    let sandbox = sandbox!();
    sandbox.write_config(plugins(&["shell", "jobs"]));
    let mut run = held_on(&sandbox, &[]).await;
    sandbox.write_config(plugins(&["shell", "jbos"]));
    run.until_stderr("config.toml: line 4: unknown plugin `jbos`; did you mean `jobs`?").await;
    sandbox.write_config(plugins(&["shell"]) + "[[plugin\n");
    run.until_stderr("config.toml: line 3: ").await;

    sandbox.write_config(plugins(&["shell", "jobs", "subagent"]));
    let expected = json!({ "kept": ["permissions", "shell", "jobs"], "started": ["subagent"] });
    has(&run.until("plugins").await, expected);
    assert_eq!(finish_with_one_notice(&sandbox, run).await, 1);
}

#[tokio::test]
async fn a_changed_value_is_a_new_revision_and_a_changed_layout_is_not() {
    let sandbox = sandbox!();
    let shell = "[[plugin]]\nid = 'shell'\nhide_env = ['A']\noutput_limit = 100000\n";
    sandbox.write_config(shell.to_owned() + &plugins(&["jobs"]));
    let mut run = held_on(&sandbox, &[]).await;
    let same =
        "# tidied\r\n[[plugin]]\r\noutput_limit=100_000\r\nhide_env=[\"A\"]\r\nid=\"shell\"\r\n";
    sandbox.write_config(same.to_owned() + &plugins(&["jobs"]));
    has(&run.until("plugins").await, json!({ "closed": [], "started": [] }));
    sandbox.write_config(shell.replace("'A'", "'B'") + &plugins(&["jobs"]));
    has(
        &run.until("plugins").await,
        json!({ "closed": ["jobs", "shell"], "started": ["shell", "jobs"] }),
    );
    finish_with_one_notice(&sandbox, run).await;
}

#[tokio::test]
async fn every_way_of_saving_is_noticed() {
    let sandbox = sandbox!();
    let mut run = held_on(&sandbox, &[]).await;
    let mut closed = async || run.until("plugins").await["closed"].take();

    // The file and its directory appear.
    let config = sandbox.write_config(plugins(&["shell", "jobs"]));
    assert_eq!(closed().await, json!(["project", "subagent"]));
    // It is rewritten in place.
    std::fs::write(&config, plugins(&["shell"])).unwrap();
    assert_eq!(closed().await, json!(["jobs"]));
    // It becomes a link, whose target is then replaced.
    let link = sandbox.cwd().join("link");
    std::os::unix::fs::symlink(sandbox.write("real.toml", plugins(&["jobs"])), &link).unwrap();
    std::fs::rename(link, &config).unwrap();
    assert_eq!(closed().await, json!(["shell"]));
    sandbox.write("real.toml", plugins(&["subagent"]));
    assert_eq!(closed().await, json!(["jobs"]));
    finish_with_one_notice(&sandbox, run).await;
}

#[tokio::test]
async fn a_named_file_that_vanishes_changes_nothing() {
    let sandbox = sandbox!();
    let config = sandbox.write("mine.toml", plugins(&["shell"]));
    let run = held_on(&sandbox, &["--config", "mine.toml"]).await;
    std::fs::remove_file(config).unwrap();
    run.until_stderr("mine.toml: cannot read it").await;
    assert_eq!(finish_with_one_notice(&sandbox, run).await, 0);
}

#[tokio::test]
async fn permissions_come_first_and_a_new_deny_holds_during_the_hold() {
    let sandbox = sandbox!();
    sandbox.write_config(plugins(&["shell"]));
    let script = background(GATE) + "[[step.call]]\ntool = 'shell'\ninput.command = 'touch ran'\n";
    let mut run = sandbox.run_script(&script, &["--allow", "shell"]);
    run.until("held").await;
    sandbox.write_config(plugins(&["shell", "permissions"]) + "deny = ['shell']\n");
    has(&run.until("plugins").await, json!({ "kept": [], "started": ["permissions", "shell"] }));
    sandbox.write("go", "");
    assert_eq!(run.until("tool_result").await["output"]["error"]["code"], "denied");
    run.finish().await.expect_code(0);
    assert!(!sandbox.cwd().join("ran").exists());
}

#[tokio::test]
async fn a_plugin_that_fails_is_named_and_the_others_run() {
    let sandbox = sandbox!();
    let config = sandbox.write_config(plugins(&["audit", "shell"]));
    std::fs::create_dir(config.with_file_name("audit.jsonl")).unwrap();
    let done = sandbox.run_script("[[step]]\nsay = 'hi'", &[]).finish().await.expect_code(0);
    has(&done.events()[1], json!({ "started": ["permissions", "shell"], "failed": ["audit"] }));
    assert!(done.stderr.contains("audit.jsonl"), "{}", done.stderr);
}
