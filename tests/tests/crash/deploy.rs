//! A deploy: 100 sessions are in the middle of everything when another process takes over.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use scopetree_host::testing::ScriptedModel;
use scopetree_host::*;
use scopetree_sqlite::SqliteStore;
use scopetree_tests::{PATIENCE, Running, Sandbox, Signal, eventually, sandbox};
use scopetree_tools::{Shell, Subagents};
use serde_json::{Value, json};

const SESSIONS: usize = 100;
const CALL_TOKENS: u64 = 10;
const BUDGET_TOKENS: u64 = 120;
const STATE: &str = "DEPLOY_STATE";

fn billed(mut reply: ModelReply) -> ModelReply {
    reply.usage = Usage::new(CALL_TOKENS, 0);
    reply
}

/// Starts a reviewer and a detached job, and then asks to release.
fn lead() -> ScriptedModel {
    let build = |messages: &[Message]| {
        let name = messages[0].text().unwrap();
        let command = format!("echo {name} build >>ledger; flock -s gate echo built");
        json!({ "command": command, "background": true, "detached": true })
    };
    let review = json!({ "prompt": "Review.", "agent": "reviewer", "background": true });
    ScriptedModel::new()
        .then(async move |all| {
            Ok(billed(ModelReply::call("subagent", review).and_call("shell", build(&all))))
        })
        .reply(billed(ModelReply::call("release", json!({}))))
        .otherwise(|_| billed(ModelReply::text("the lead is done")))
}

/// Under the old host, its second reply never comes.
struct Reviewer {
    is_old: bool,
}

#[async_trait]
impl Model for Reviewer {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        if request.messages().len() == 1 {
            return Ok(billed(ModelReply::call("read", json!({}))));
        }
        if self.is_old {
            note(request.session(), "stalls");
            std::future::pending::<()>().await;
        }
        let tools: Vec<_> = request.tools().iter().map(|tool| tool.name.as_str()).collect();
        let who = request.system().lines().next().unwrap();
        Ok(billed(ModelReply::text(format!("{who} with {}", tools.join(" ")))))
    }
}

fn note(session: &Session, what: &str) {
    let ledger = File::options().append(true).create(true).open(session.cwd().join("ledger"));
    let line = format!("{} {what}\n", session.metadata().as_str().unwrap());
    ledger.unwrap().write_all(line.as_bytes()).unwrap();
}

fn noted(cwd: &Path, what: &str) -> Vec<String> {
    let ledger = std::fs::read_to_string(cwd.join("ledger")).unwrap_or_default();
    let mut names: Vec<_> =
        ledger.lines().filter_map(|it| Some(it.strip_suffix(what)?.trim().to_owned())).collect();
    names.sort();
    names
}

async fn open(state: &Path, cwd: &Path, is_old: bool) -> (Host, Location) {
    let reviewer = AgentSpec::new("reviewer").backend(Agent::new(Reviewer { is_old }));
    let host = Host::builder()
        .store(SqliteStore::open(state).await.unwrap())
        .state_dir(state)
        .deadlines(Deadlines::new().grace(Duration::from_millis(200)))
        .agent(AgentSpec::new("lead").backend(Agent::new(lead())))
        .agent(reviewer.system("The reviewer").tools(["read"]));
    let own = PluginEntry::from_fn("own", async |plugin: Activation| {
        for name in ["read", "release"] {
            plugin.tool(Tool::new(name, "", async move |call, _: NoArguments| {
                note(call.session(), name);
                Ok(())
            }))?;
        }
        let ask =
            |tool| if tool == "release" { Decision::Ask("sure?".into()) } else { Decision::Allow };
        Ok(plugin.before_call(async move |_, call: ToolUse| Ok(ask(call.tool)))?)
    });
    let host = host.build().await.unwrap();
    let location = host.location(cwd).unwrap();
    location.activate([own, Shell::new().into(), Subagents::new().into()]).await.unwrap();
    (host, location)
}

fn names() -> Vec<String> {
    (0..SESSIONS).map(|number| format!("s{number:03}")).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "not a test: the process that is replaced"]
async fn old_host() {
    let Some(state) = std::env::var_os(STATE) else { return };
    let (host, location) = open(state.as_ref(), ".".as_ref(), true).await;
    let mut approvals = serde_json::Map::new();
    for name in names() {
        let options = SessionOptions::new().agent("lead").approvals_by_id().metadata(json!(name));
        let session =
            location.open(options.budget(Budget::new().tokens(BUDGET_TOKENS))).await.unwrap();
        let mut events = session.events(Cursor::START);
        session.enqueue(&name).await.unwrap();
        while let Some((_, event)) = events.next().await {
            if let Event::Approval(approval) = event {
                approvals.insert(name, json!(approval.id));
                break;
            }
        }
        session.enqueue("a queued prompt").await.unwrap();
    }
    let all_have = |what| noted(".".as_ref(), what).len() == SESSIONS;
    eventually("all are at work", || (all_have("stalls") && all_have("build")).then_some(())).await;
    std::fs::write("approvals.new", json!(approvals).to_string() + "\n").unwrap();
    std::fs::rename("approvals.new", "approvals").unwrap();
    tokio::task::spawn_blocking(|| std::io::stdin().lines().count()).await.unwrap();
    host.suspend().await.unwrap();
}

async fn deploy(sandbox: &Sandbox, is_killed: bool) {
    let gate = File::create(sandbox.cwd().join("gate")).unwrap();
    gate.lock().unwrap();
    let mut command = sandbox.program(std::env::current_exe().unwrap());
    command.args(["--exact", "deploy::old_host", "--ignored"]).env(STATE, sandbox.state());
    let mut old = Running::start(command.stdin(Stdio::piped()));
    let approvals: Value = serde_json::from_str(&sandbox.wait_for_file("approvals").await).unwrap();
    if is_killed {
        old.signal(Signal::KILL);
    } else {
        old.close_stdin();
    }
    assert_eq!(old.finish().await.code, (!is_killed).then_some(0));

    let (host, location) = open(&sandbox.state(), &sandbox.cwd(), false).await;
    assert_eq!(host.sessions_left_open().await.unwrap().len(), SESSIONS);
    let taken = location.take_over(SessionOptions::new().approvals_by_id()).await.unwrap();
    assert_eq!(taken.len(), SESSIONS);
    gate.unlock().unwrap();
    let finish = async |session: Session| {
        let id = approvals[session.metadata().as_str().unwrap()].as_str().unwrap();
        session.answer_approval(id, Approval::Allow).await.unwrap();
        check(&session).await;
    };
    let all =
        futures::future::join_all(taken.into_iter().map(|(_, session)| finish(session.unwrap())));
    tokio::time::timeout(PATIENCE, all).await.unwrap();
    for what in ["build", "read", "release"] {
        assert_eq!(noted(&sandbox.cwd(), what), names(), "each did its {what} once");
    }
    host.close().await.unwrap();
    sandbox.wait_until_nothing_left().await;
}

async fn check(session: &Session) {
    let settled = session.query("").await.unwrap().outcome().await;
    assert!(settled.is_success() && settled.text == "the lead is done", "{settled:?}");
    let mut results = session.job_records().await.unwrap();
    results.sort_by_key(|job| job.text.clone());
    let results: Vec<_> = results.iter().map(|job| (job.status.state, job.text.as_str())).collect();
    assert_eq!(
        results,
        ["The reviewer with read", "built\n"].map(|text| (JobState::Completed, text))
    );

    let messages = session.messages().await.unwrap();
    assert_eq!(messages.iter().flat_map(Message::ended_jobs).count(), 2);
    assert_eq!(messages.iter().filter(|it| it.prompt() == Some("a queued prompt")).count(), 1);
    assert!(!messages.iter().any(|it| matches!(it, Message::ToolResult { is_error: true, .. })));
    let replies =
        messages.iter().filter(|it| matches!(it, Message::Assistant { .. })).count() as u64;
    assert_eq!(session.usage().input_tokens, (replies + 2) * CALL_TOKENS);

    while session.query("more").await.unwrap().outcome().await.code != Some(ErrorCode::LimitReached)
    {
    }
    assert_eq!((session.agent(), session.usage().input_tokens), (Some("lead"), BUDGET_TOKENS));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_new_process_takes_over_from_a_suspended_host() {
    deploy(&sandbox!(), false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_new_process_takes_over_from_a_killed_host() {
    deploy(&sandbox!(), true).await;
}
