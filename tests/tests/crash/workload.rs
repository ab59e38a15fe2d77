//! One conversation in which an ending takes each of its ways to the agent: a notice, a foreground
//! result, a stop, and a subagent's answer.

use std::path::Path;
use std::time::Duration;

use scopetree_host::store::Store;
use scopetree_host::testing::ScriptedModel;
use scopetree_host::{
    Agent, Host, Message, ModelReply, PluginEntry, SessionId, SessionOptions, WakeSpec,
};
use scopetree_tools::{Jobs, Shell, Subagents};
use serde_json::{Value, json};

/// In the working directory: the names of the commands that began, and the session's id.
pub(crate) const LEDGER: &str = "ledger";
const SESSION: &str = "session";

pub(crate) const SUBAGENT_ANSWER: &str = "delegated";
pub(crate) const WAKE_PROMPT: &str = "the alarm rings";

/// A command that notes its start in the ledger, prints its name, and then does `rest`.
///
/// The comma ends the entry, since a bash that is stopped may write the word without its newline.
fn shell(name: &str, rest: &str, mut options: Value) -> Value {
    options["command"] = format!("echo {name}, >>{LEDGER}; echo {name}; {rest}").into();
    options
}

fn model() -> ScriptedModel {
    let background = || json!({ "background": true });
    let service = json!({ "background": true, "kind": "service" });
    let detached = json!({ "background": true, "detached": true });
    let subagent = ScriptedModel::new()
        .call("shell", shell("nested", "exit 0", background()))
        .otherwise(|_| ModelReply::text(SUBAGENT_ANSWER));
    ScriptedModel::new()
        .call("shell", shell("service", "exec sleep 300", service))
        .reply(
            ModelReply::call("shell", shell("background", "exit 3", background()))
                .and_call("shell", shell("detached", "sleep 0.01; exit 7", detached))
                .and_call("shell", shell("foreground", "exit 0", json!({}))),
        )
        .then(async |messages| {
            let service = messages.iter().find_map(|message| match message {
                Message::ToolResult { output, .. } => Some(&output["job"]),
                _ => None,
            });
            Ok(ModelReply::call("job_stop", json!({ "job": service }))
                .and_call("subagent", json!({ "prompt": "delegate", "background": true })))
        })
        .otherwise(|_| ModelReply::text("done"))
        .on_prompt("delegate", subagent)
}

pub(crate) fn session_in(cwd: &Path) -> Option<SessionId> {
    Some(cwd.join(SESSION).read_link().ok()?.to_str()?.into())
}

/// Starts the conversation, or carries it on from wherever the last host died.
pub(crate) async fn run(store: impl Store, state: &Path, cwd: &Path) {
    let host = Host::builder().store(store).state_dir(state).build().await.unwrap();
    let location = host.location(cwd).unwrap();
    let plugins: [PluginEntry; 3] =
        [Shell::new().into(), Jobs::new().into(), Subagents::new().into()];
    location.activate(plugins).await.unwrap();
    let options = SessionOptions::new().backend(Agent::new(model())).paused();
    let session = match session_in(cwd) {
        Some(id) => location.resume(&id, options).await.unwrap(),
        None => {
            let session = location.open(options).await.unwrap();
            session.schedule(WakeSpec::after(Duration::ZERO, WAKE_PROMPT)).await.unwrap();
            // A link appears whole or not at all.
            std::os::unix::fs::symlink(session.id().as_str(), cwd.join(SESSION)).unwrap();
            session
        }
    };
    let outcome = session.query("go on").await.unwrap().outcome().await;
    assert!(outcome.is_success(), "{outcome:?}");
    host.close().await.unwrap();
}
