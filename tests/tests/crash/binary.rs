//! Recovery and sharing as a user of the binary sees them.

use scopetree_host::store::{JobQuery, JobRecord, Store};
use scopetree_host::{Agent, Host, JobState, SessionOptions};
use scopetree_sqlite::SqliteStore;
use scopetree_tests::{Finished, Running, Sandbox, Signal, eventually, sandbox};
use serde_json::Value;

/// Runs until the test writes the file `go`.
const GATED: &str = "echo early; echo >>began; until [ -e go ]; do sleep 0.01; done; echo late";

fn script(tool: &str, input: &str) -> String {
    format!(
        "[[step]]\ncall = [{{ tool = '{tool}', input = {{ {input} }} }}]\n[[step]]\nsay = 'ok'\n"
    )
}

fn background(rest: &str, options: &str) -> String {
    script("shell", &format!("command = '{GATED}; {rest}', background = true, {options}"))
}

/// Returns once the script's job has begun and holds the query.
async fn start_held(sandbox: &Sandbox, script: &str) -> (Running, String) {
    let mut run = sandbox.run_script(script, &[]);
    let session = run.until("started").await["session"].as_str().unwrap().to_owned();
    run.until("held").await;
    sandbox.wait_for_file("began").await;
    (run, session)
}

async fn kill(run: Running) {
    run.signal(Signal::KILL);
    assert_eq!(run.finish().await.code, None);
}

fn resume(sandbox: &Sandbox, session: &str) -> Running {
    sandbox.start(["run", "--json", "--script", "script.toml", "--resume", session])
}

async fn stored_jobs(sandbox: &Sandbox) -> Vec<JobRecord> {
    SqliteStore::open(sandbox.state()).await.unwrap().jobs(&JobQuery::default()).await.unwrap()
}

fn only_notice(finished: Finished) -> Value {
    let mut notices = finished.expect_code(0).events_of("notice");
    assert_eq!(notices.len(), 1, "{notices:?}");
    notices.remove(0)
}

#[tokio::test]
async fn a_lost_job_is_announced_once_and_starts_no_turn_however_many_restarts() {
    let sandbox = sandbox!();
    let (run, session) = start_held(&sandbox, &background("true", "")).await;
    kill(run).await;
    sandbox.wait_until_nothing_left().await;

    let (store, id) = (SqliteStore::open(sandbox.state()).await.unwrap(), session.as_str().into());
    let conversation = store.messages(&id, 0).await.unwrap();
    for _ in 0..2 {
        let host = Host::builder().store(store.clone()).state_dir(sandbox.state());
        let host = host.build().await.unwrap();
        let options = SessionOptions::new()
            .backend(Agent::new(scopetree_host::testing::ScriptedModel::new()))
            .idle_limit(std::time::Duration::from_millis(20));
        let resumed = host.location(sandbox.cwd()).unwrap().resume(&id, options).await.unwrap();
        // Only a session that owes no turn is reaped.
        resumed.closed().await;
        host.close().await.unwrap();
        assert_eq!(store.messages(&id, 0).await.unwrap(), conversation);
    }

    let notice = only_notice(resume(&sandbox, &session).finish().await);
    assert_eq!(notice["state"], "lost");
    assert!(
        resume(&sandbox, &session).finish().await.expect_code(0).events_of("notice").is_empty()
    );
    assert_eq!(sandbox.wait_for_file("began").await, "\n", "it is not run again");
}

#[tokio::test]
async fn a_detached_job_is_found_again_with_its_output_and_true_exit() {
    for ends_unwatched in [true, false] {
        let sandbox = sandbox!();
        let (run, session) = start_held(&sandbox, &background("exit 7", "detached = true")).await;
        kill(run).await;
        if ends_unwatched {
            sandbox.write("go", "");
            sandbox.wait_until_nothing_left().await;
        }
        let mut resumed = resume(&sandbox, &session);
        if !ends_unwatched {
            resumed.until("held").await;
            sandbox.write("go", "");
        }
        let notice = only_notice(resumed.finish().await);
        assert_eq!((&notice["state"], &notice["exit_code"]), (&"failed".into(), &7.into()));
        assert_eq!(notice["text"], "early\nlate\n");
    }
}

/// A subagent that runs a command, and then takes `wait` to answer.
fn subagent_script(wait: &str) -> String {
    script("subagent", "prompt = 'think', background = true")
        + "[[subagent]]\nprompt = 'think'\n[[subagent.step]]\n"
        + "call = [{ tool = 'shell', input = { command = 'echo >>began' } }]\n"
        + &format!("[[subagent.step]]\nwait = '{wait}'\nsay = 'thought'\n")
}

#[tokio::test]
async fn a_subagent_is_resumed_under_the_same_notice_up_to_three_times() {
    for (deaths, state, text) in [(3, "completed", "thought"), (4, "lost", "")] {
        let sandbox = sandbox!();
        let (run, session) = start_held(&sandbox, &subagent_script("1h")).await;
        kill(run).await;
        let job = stored_jobs(&sandbox).await.remove(0).status.job;
        for _ in 1..deaths {
            let mut resumed = resume(&sandbox, &session);
            resumed.until("held").await;
            kill(resumed).await;
        }
        sandbox.write("script.toml", subagent_script("0"));
        let notices = resume(&sandbox, &session).finish().await.expect_code(0).events_of("notice");
        let own: Vec<_> = notices.iter().filter(|notice| notice["session"] == session).collect();
        assert_eq!(own.len(), 1, "{notices:?}");
        assert_eq!(
            [&own[0]["job"], &own[0]["state"], &own[0]["text"]],
            [job.as_str(), state, text]
        );
        assert_eq!(sandbox.wait_for_file("began").await, "\n", "it goes on from where it was");
    }
}

#[tokio::test]
async fn a_subagent_that_is_not_carried_on_leaves_no_job_running() {
    let nested = [
        script("subagent", "prompt = 'delegate', background = true").as_str(),
        "[[subagent]]\nprompt = 'delegate'\n[[subagent.step]]\n",
        "call = [{ tool = 'subagent', input = { prompt = 'work' } }]\n",
        "[[subagent]]\nprompt = 'work'\n[[subagent.step]]\n",
        "call = [{ tool = 'shell', input = { command = 'echo >>began; sleep 600' } }]\n",
    ]
    .concat();
    for (stopping, recoveries, state) in [(true, 0, JobState::Stopped), (false, 3, JobState::Lost)]
    {
        let sandbox = sandbox!();
        let (run, session) = start_held(&sandbox, &nested).await;
        kill(run).await;
        let mut outer = stored_jobs(&sandbox).await.remove(0);
        (outer.stopping, outer.recoveries) = (stopping, recoveries);
        let store = SqliteStore::open(sandbox.state()).await.unwrap();
        store.commit(&[scopetree_host::store::Write::PutJob(Box::new(outer))]).await.unwrap();

        resume(&sandbox, &session).finish().await.expect_code(0);
        let jobs = stored_jobs(&sandbox).await;
        assert_eq!((jobs.len(), jobs[0].status.state), (3, state));
        assert!(jobs.iter().all(|job| job.status.state.has_ended()), "{jobs:#?}");
    }
}

#[tokio::test]
async fn hosts_share_a_directory_and_take_no_live_job_for_lost() {
    let sandbox = sandbox!();
    let (run, session) = start_held(&sandbox, &background("true", "")).await;
    // Stopped, it is as silent as a dead host, but it is not one.
    run.signal(Signal::STOP);
    let store = SqliteStore::open(sandbox.state()).await.unwrap();
    let owner = store.session(&session.as_str().into()).await.unwrap().unwrap().owner;
    run.signal(Signal::CONT);
    assert!(owner.is_some());

    let refused = resume(&sandbox, &session).finish().await.expect_code(1);
    assert!(refused.stderr.contains("open in another host"), "{}", refused.stderr);
    let quick = script("shell", "command = 'true'");
    let others: Vec<_> = (0..4).map(|_| sandbox.run_script(&quick, &[])).collect();
    for other in others {
        other.finish().await.expect_code(0);
    }
    let states: Vec<_> = stored_jobs(&sandbox).await.iter().map(|job| job.status.state).collect();
    assert_eq!(states, [[JobState::Running].as_slice(), &[JobState::Completed; 4]].concat());

    sandbox.write("go", "");
    assert_eq!(only_notice(run.finish().await)["state"], "completed");
}

#[tokio::test]
async fn processes_that_create_the_store_at_once_all_succeed() {
    let (sandbox, quick) = (sandbox!(), script("shell", "command = 'true'"));
    let runs: Vec<_> = (0..8).map(|_| sandbox.run_script(&quick, &[])).collect();
    for run in runs {
        run.finish().await.expect_code(0);
    }
    assert_eq!(stored_jobs(&sandbox).await.len(), 8);
}

#[tokio::test]
async fn an_ending_waits_for_a_busy_file() {
    let sandbox = sandbox!();
    let (run, _) = start_held(&sandbox, &background("true", "")).await;
    let hog = rusqlite::Connection::open(sandbox.state().join("store.db")).unwrap();
    hog.execute_batch("BEGIN IMMEDIATE").unwrap();
    sandbox.write("go", "");
    run.until_stderr("database is locked").await;
    drop(hog);
    assert_eq!(only_notice(run.finish().await)["text"], "early\nlate\n");
}

#[tokio::test]
async fn the_configs_retention_drops_records_and_logs_but_no_unread_result() {
    let sandbox = sandbox!();
    let (run, session) = start_held(&sandbox, &background("true", "detached = true")).await;
    kill(run).await;
    sandbox.write("go", "");
    let quick = script("shell", "command = 'echo heard'");
    sandbox.run_script(&quick, &[]).finish().await.expect_code(0);
    let logs = || sandbox.state().join("jobs").read_dir().unwrap().count();
    assert_eq!(logs(), 2);

    sandbox.write_config("[store]\nkeep_sessions = 0\nkeep_jobs = 0\ndurability = 'power'");
    let pruning = sandbox.run_script("[[step]]\nwait = '1h'\nsay = 'ok'", &[]);
    eventually("a log to go", || (logs() == 1).then_some(())).await;
    kill(pruning).await;
    assert_eq!(stored_jobs(&sandbox).await.len(), 1);
    sandbox.write("script.toml", background("true", ""));
    assert_eq!(only_notice(resume(&sandbox, &session).finish().await)["text"], "early\nlate\n");
}

#[tokio::test]
async fn a_damaged_store_is_bad_usage_and_stays_as_it_is() {
    let sandbox = sandbox!();
    let garbage = "not a database\n".repeat(100);
    let path = sandbox.write(sandbox.state().join("store.db"), &garbage);
    let refused = sandbox.run_script("[[step]]\nsay = 'ok'", &[]).finish().await.expect_code(2);
    assert!(refused.stderr.contains("store.db is damaged"), "{}", refused.stderr);
    assert_eq!(std::fs::read_to_string(path).unwrap(), garbage);
}

#[tokio::test]
async fn a_wake_holds_no_run_and_fires_once_on_resume() {
    let sandbox = sandbox!();
    sandbox.write_config("[[plugin]]\nid = 'wake'");
    let schedule = script("wake_schedule", "prompt = 'ring', after = '1h'");
    let first = sandbox.run_script(&schedule, &[]).finish().await.expect_code(0);
    let session = first.result()["session"].as_str().unwrap().to_owned();

    let store = SqliteStore::open(sandbox.state()).await.unwrap();
    let mut wake = store.wakes(&session.as_str().into()).await.unwrap().remove(0);
    wake.due_ms -= 3_600_000;
    store.commit(&[scopetree_host::store::Write::PutWake(wake)]).await.unwrap();
    for firings in [1, 0] {
        let resumed = resume(&sandbox, &session).finish().await.expect_code(0);
        assert_eq!(resumed.events_of("woken").len(), firings, "{}", resumed.stdout);
    }
}
