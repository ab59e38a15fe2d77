//! A state directory that an earlier build wrote. See `fixtures/README.md`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use scopetree_host::JobState::{Completed, Failed, Running, TimedOut};
use scopetree_host::store::{JobQuery, Retention, SessionQuery, Store};
use scopetree_host::testing::ScriptedModel;
use scopetree_host::*;
use scopetree_sqlite::SqliteStore;
use scopetree_tests::{Sandbox, Signal, sandbox};
use scopetree_tools::{Permissions, Shell};
use serde_json::json;

const CURRENT: &str = "format-2";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

fn run(sandbox: &Sandbox, fixture: &Path, more: &[&str]) -> scopetree_tests::Running {
    // The one working directory that every machine has.
    let mut command = sandbox.command(["run", "--json", "--cwd", "/"].iter().chain(more));
    command.arg("--script").arg(fixture.join("script.toml"));
    command.arg("--config").arg(fixture.join("config.toml"));
    scopetree_tests::Running::start(&mut command)
}

fn copy(from: &Path, to: &Path) {
    if from.is_dir() {
        std::fs::create_dir_all(to).unwrap();
        for entry in from.read_dir().unwrap().map(Result::unwrap) {
            copy(&entry.path(), &to.join(entry.file_name()));
        }
    } else if from.is_file() {
        std::fs::copy(from, to).unwrap();
    }
}

/// A host whose `lead` asks to run a command, and whose `helper` gives `help`.
async fn orchestrator(sandbox: &Sandbox, help: ScriptedModel) -> (Host, Location) {
    let mut ask = ModelReply::call("shell", json!({ "command": "echo approved" }));
    ask.usage = Usage::new(100, 10);
    let lead = ScriptedModel::new().reply(ask).otherwise(|_| ModelReply::text("done"));
    let host = Host::builder()
        .store(SqliteStore::open(sandbox.state()).await.unwrap())
        .state_dir(sandbox.state())
        .retention(Retention::new().age(Duration::MAX))
        .agent(AgentSpec::new("lead").backend(Agent::new(lead)))
        .agent(AgentSpec::new("helper").backend(Agent::new(help)));
    let host = host.build().await.unwrap();
    let location = host.location("/usr").unwrap();
    location.activate([Permissions::new().into(), Shell::new().into()]).await.unwrap();
    (host, location)
}

/// Leaves what only the library stores.
async fn suspend_a_session(sandbox: &Sandbox) {
    let (host, location) =
        orchestrator(sandbox, ScriptedModel::new().then(|_| std::future::pending())).await;
    let options = SessionOptions::new().agent("lead").metadata(json!({ "tenant": 7 }));
    let session =
        location.open(options.budget(Budget::new().tokens(500)).approvals_by_id()).await.unwrap();
    let mut events = session.events(Cursor::START);
    session.enqueue("Ask first.").await.unwrap();
    while !matches!(events.next().await.unwrap().1, Event::Approval(_)) {}
    let spec = SubagentSpec::new("Help.").agent("helper").cwd("/").budget(Budget::new().tokens(50));
    session.start_subagent(spec).await.unwrap().write("Hurry.", false).await.unwrap();
    session.enqueue("A queued prompt.").await.unwrap();
    host.suspend().await.unwrap();
}

#[tokio::test]
#[ignore = "not a test: writes the fixture of a new format"]
async fn write() {
    let (sandbox, fixture) = (sandbox!(), fixture(CURRENT));
    if fixture.join("state").exists() {
        return;
    }
    let mut host = run(&sandbox, &fixture, &[]);
    host.until("held").await;
    host.signal(Signal::KILL);
    host.finish().await;
    sandbox.write(sandbox.home().join("go"), "");
    sandbox.wait_until_nothing_left().await;
    suspend_a_session(&sandbox).await;
    // Closing the last connection folds the log into the database.
    drop(SqliteStore::open(sandbox.state()).await.unwrap());
    copy(&sandbox.state(), &fixture.join("state"));
}

#[tokio::test]
async fn format_1_is_read_whole_and_resumed() {
    read_and_resume_the_binarys_session(&sandbox!(), "format-1").await;
}

#[tokio::test]
async fn format_2_is_read_whole_and_taken_over() {
    let sandbox = sandbox!();
    read_and_resume_the_binarys_session(&sandbox, "format-2").await;
    let (host, location) = orchestrator(
        &sandbox,
        ScriptedModel::new().otherwise(|all| ModelReply::text(json!(all).to_string())),
    )
    .await;
    let [info] = &host.sessions_left_open().await.unwrap()[..] else { panic!() };
    assert_eq!((info.agent.as_deref(), info.title.as_deref()), (Some("lead"), Some("Ask first.")));
    assert_eq!((info.usage, info.budget), (Usage::new(100, 10), Budget::new().tokens(500)));
    assert_eq!(info.metadata, json!({ "tenant": 7 }));

    let mut taken = location.take_over(SessionOptions::new().approvals_by_id()).await.unwrap();
    let session = taken.remove(0).1.unwrap();
    session.answer_approval(&session.approvals()[0].id, Approval::Allow).await.unwrap();
    assert!(session.query("").await.unwrap().outcome().await.is_success());
    let heard = json!(session.messages().await.unwrap()).to_string();
    for part in [r#""text":"approved\n""#, "A queued prompt.", "Hurry."] {
        assert_eq!(heard.matches(part).count(), 1, "{part}: {heard}");
    }
    host.close().await.unwrap();
}

async fn read_and_resume_the_binarys_session(sandbox: &Sandbox, name: &str) {
    let fixture = fixture(name);
    copy(&fixture.join("state"), &sandbox.state());
    let store = SqliteStore::open(sandbox.state()).await.unwrap();

    let mut jobs = store.jobs(&JobQuery::default()).await.unwrap();
    jobs.retain(|job| job.status.label != "subagent: Help.");
    let states: Vec<_> = jobs.iter().map(|job| (job.status.state, job.acknowledged)).collect();
    let heard = [Completed, Failed, TimedOut, Completed].map(|state| (state, true));
    assert_eq!(states, [heard.as_slice(), &[(Running, false); 2]].concat());
    assert_eq!(jobs[1].status.signal, Some(Signal::TERM.as_raw()));
    assert_eq!(jobs[3].text, "A thought.");

    let (id, subagent) =
        (&jobs[0].session, jobs[3].runner_state["session"].as_str().unwrap().into());
    let messages = store.messages(id, 0).await.unwrap();
    assert_eq!((messages.len(), &messages[0]), (16, &Message::user("Leave one of everything.")));
    assert_eq!(messages.iter().flat_map(Message::ended_jobs).count(), heard.len());
    assert_eq!(store.session(id).await.unwrap().unwrap().owner, None);
    assert_eq!(store.session(&subagent).await.unwrap().unwrap().parent.as_ref(), Some(id));
    assert_eq!(store.messages(&subagent, 1).await.unwrap()[0].text(), Some("A thought."));
    assert_eq!(store.wakes(id).await.unwrap()[0].cron.as_deref(), Some("0 0 1 1 *"));

    let resumed = run(sandbox, &fixture, &["--resume", id.as_str()]).finish().await.expect_code(0);
    let mut notices = resumed.events_of("notice");
    notices.sort_by_key(|notice| notice["state"].to_string());
    assert_eq!(
        notices.iter().map(|notice| &notice["state"]).collect::<Vec<_>>(),
        ["failed", "lost"]
    );
    assert_eq!((&notices[0]["exit_code"], &notices[0]["text"]), (&7.into(), &"unwatched\n".into()));

    let forever = Retention::new().age(Duration::MAX);
    let host = Host::builder().store(store).retention(forever).state_dir(sandbox.state());
    let host = host.build().await.unwrap();
    let listed = host.sessions(&SessionQuery::new().cwd("/")).await.unwrap();
    assert_eq!(listed.iter().map(|info| &info.session).collect::<Vec<_>>(), [id]);
    let location = host.location("/").unwrap();
    location.activate([Shell::new().into()]).await.unwrap();
    let log = location.job(jobs[0].status.job.as_str()).await.unwrap().output();
    assert!(log.log_path().is_some(), "it is read from the job's file");
    assert_eq!(log.read(0, 100).await.unwrap().text, "héllo, wörld\n");
    host.close().await.unwrap();
}
