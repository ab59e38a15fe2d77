//! Remote jobs under `scopetree run`: notices, the hold, rebuilds and crashes.

use std::collections::BTreeSet;

use scopetree_tests::Signal;
use serde_json::json;

use crate::fleet::{Fleet, GATED, QUEUE, TREE};

const ALLOW: [&str; 2] = ["--allow", "all"];

fn shell(command: &str, more: &str) -> String {
    let input = format!("command = '''{command}''', queue = '{QUEUE}', background = true{more}");
    format!("[[step.call]]\ntool = 'shell'\ninput = {{ {input} }}\n")
}

/// Starts one job, and then has nothing more to do.
fn script(command: &str, more: &str) -> String {
    format!("[[step]]\n{}[[step]]\nsay = 'started'\n", shell(command, more))
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn two_hundred_jobs_spread_over_both_workers_and_each_runs_and_is_announced_once() {
    let fleet = Fleet::start().await;
    let agent = fleet.agent();
    let calls: String =
        (0..200).map(|n| shell(&format!("{GATED}; echo {n} | tee -a ran"), "")).collect();
    let script = format!("[[step]]\n{calls}[[step]]\nsay = 'started'");
    let mut run = agent.run_script(&script, &["--allow", "all", "--max-turns", "1000"]);
    assert_eq!(run.until("held").await["jobs"].as_array().unwrap().len(), 200);

    let mut busy = fleet.lines("started", 8).await;
    busy.sort();
    assert_eq!(busy, ["0", "0", "0", "0", "1", "1", "1", "1"], "each runs four at once");
    fleet.site.write("go", "");

    let run = run.finish().await.expect_code(0);
    assert_eq!(run.result()["released"], "settled");
    let notices = run.events_of("notice");
    assert!(notices.iter().all(|notice| notice["state"] == "completed"), "{notices:?}");
    let heard = notices.iter().map(|notice| notice["text"].as_str().unwrap().trim().to_owned());
    for list in [heard.collect(), fleet.lines("ran", 200).await] {
        assert_eq!(list.len(), 200);
        assert_eq!(BTreeSet::from_iter(list), (0..200).map(|n| n.to_string()).collect());
    }
    assert_eq!(fleet.job_processes(), []);
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn removing_the_plugin_in_mid_job_loses_nothing() {
    let fleet = Fleet::start().await;
    let agent = fleet.agent();
    let mut run = agent.run_script(&script(&format!("{GATED}; echo built"), ""), &ALLOW);
    run.until("held").await;
    fleet.lines("started", 1).await;
    agent.write_config("plugin = [{ id = 'jobs' }]");
    assert_eq!(run.until("plugins").await["closed"], json!(["temporal", "jobs", "shell"]));
    fleet.site.write("go", "");

    let run = run.finish().await.expect_code(0);
    let [notice] = &run.events_of("notice")[..] else { panic!("{}", run.stdout) };
    assert_eq!((&notice["state"], &notice["text"]), (&json!("completed"), &json!("built\n")));
    assert!(run.result()["text"].as_str().unwrap().contains("built"));
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_killed_host_finds_its_jobs_again_and_hears_of_each_once() {
    let fleet = Fleet::start().await;
    let agent = fleet.agent();
    let calls = [
        shell("echo >> started; until [ -e early ]; do sleep 0.05; done; echo early; exit 4", ""),
        shell(&format!("{GATED}; echo late"), ""),
    ];
    let script = format!("[[step]]\n{}[[step]]\nsay = 'started'", calls.concat());
    let mut run = agent.run_script(&script, &ALLOW);
    let session = run.until("started").await["session"].as_str().unwrap().to_owned();
    let jobs = run.until("held").await["jobs"].clone();
    fleet.lines("started", 2).await;
    run.signal(Signal::KILL);
    run.exit_code().await;

    fleet.site.write("early", "");
    let early = || fleet.job_processes().iter().any(|(_, command)| command.contains("early"));
    scopetree_tests::eventually("the first job to end", || (!early()).then_some(())).await;
    let mut run = agent.run_script(&script, &["--resume", &session]);
    run.until("held").await;
    fleet.site.write("go", "");

    let run = run.finish().await.expect_code(0);
    let notices = run.events_of("notice");
    assert!(notices.iter().all(|notice| jobs.as_array().unwrap().contains(&notice["job"])));
    let mut heard: Vec<_> =
        notices.iter().map(|n| format!("{} {}", n["exit_code"], n["text"])).collect();
    heard.sort();
    assert_eq!(heard, [r#"0 "late\n""#, r#"4 "early\n""#]);
    assert_eq!(fleet.lines("started", 2).await.len(), 2);

    let again = agent.run_script(&script, &["--resume", &session]).finish().await.expect_code(0);
    assert!(again.events_of("notice").is_empty(), "{}", again.stdout);
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn a_timeout_holds_although_the_host_has_died() {
    let fleet = Fleet::start().await;
    let agent = fleet.agent();
    // Long enough for a slow machine to kill the host first.
    let script = script(TREE, ", timeout = '15s'");
    let mut run = agent.run_script(&script, &ALLOW);
    let session = run.until("started").await["session"].as_str().unwrap().to_owned();
    run.until("held").await;
    run.signal(Signal::KILL);
    run.exit_code().await;
    fleet.lines("started", 1).await;
    fleet.until_no_job_process().await;

    let run = agent.run_script(&script, &["--resume", &session]).finish().await.expect_code(0);
    assert_eq!(run.events_of("notice")[0]["state"], "timed_out");
}

#[tokio::test]
#[ignore = "needs the Temporal CLI"]
async fn the_ceiling_ends_the_remote_tree_but_spares_a_detached_job() {
    let fleet = Fleet::start().await;
    let agent = fleet.agent();
    let detached = shell("echo >> started; exec sleep 601", ", detached = true");
    let (tree, wait) = (shell(TREE, ""), "{ jobs = ['{{tree.job}}'], until = 'up' }");
    let script = format!(
        "[[step]]\n{detached}{tree}name = 'tree'\n\
         [[step]]\n[[step.call]]\ntool = 'job_wait'\ninput = {wait}\n[[step]]\nsay = 'started'"
    );
    let run = agent.run_script(&script, &["--allow", "all", "--ceiling", "100ms"]);
    let run = run.finish().await.expect_code(3);
    assert_eq!(run.result()["released"], "ceiling");
    assert_eq!(run.events_of("tool_result")[2]["output"]["reason"], "matched");
    let alive =
        |name: &str| fleet.job_processes().iter().any(|(_, command)| command.contains(name));
    assert!(!alive("sleep 600"), "{:?}", fleet.job_processes());
    fleet.lines("started", 2).await;
    assert!(alive("sleep 601"));
}
