//! The hooks that a server serves, and the messages that it sends to sessions.
//!
//! An answer with an unknown field is an error, so that a misspelt `deny` lets nothing through.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use anyhow::{Context, bail, ensure};
use scopetree_host::{
    Activation, Decision, Finish, JobId, ModelCall, Prompt, Session, SessionId, ToolCall,
    ToolResult, ToolUse, parse_arguments,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{connection::Connection, inbound::OnNotify};
use crate::clip;

const NAMES: &str = "on_input, before_model, before_call, map_result, map_notice and before_finish";
const WARNINGS: usize = 20;

/// One hook of one server.
#[derive(Clone)]
struct Hook {
    connection: Arc<Connection>,
    name: String,
}

/// Registers the hooks that the server lists in its capabilities.
pub(super) fn register(plugin: &Activation, connection: &Arc<Connection>) -> anyhow::Result<()> {
    let experimental = json!(connection.info.capabilities.experimental);
    let names = Vec::<String>::deserialize(&experimental["scopetree"]["hooks"]).ok().context(
        "`hooks` is on, but its capabilities have no list of names at experimental.scopetree.hooks",
    )?;
    for name in std::collections::BTreeSet::from_iter(names) {
        let hook = Hook { connection: connection.clone(), name: name.clone() };
        match &*name {
            "on_input" => plugin.on_input(|session, text| hook.on_input(session, text)),
            "before_model" => plugin.before_model(|session, call| hook.before_model(session, call)),
            "before_call" => plugin.before_call(|call, request| hook.before_call(call, request)),
            "map_result" => {
                plugin.map_result(|call, request, result| hook.map_result(call, request, result))
            }
            "map_notice" => {
                plugin.map_notice(|session, job, text| hook.map_notice(session, job, text))
            }
            "before_finish" => {
                plugin.before_finish(|session, text| hook.before_finish(session, text))
            }
            other => bail!("it lists the hook {:?}, but the hooks are {NAMES}", clip(other, 64)),
        }?;
    }
    Ok(plugin.check_rewrites()?)
}

/// A server that does not start cannot say whether it redacts. The hooks of a failed plugin count as
/// failing, so this one withholds notices until it has started.
pub(super) fn assume_redaction(plugin: &Activation) {
    let _ = plugin.map_notice(async |_, _, _| bail!("the server has not started"));
}

impl Hook {
    async fn ask<T: DeserializeOwned>(
        &self,
        session: &Session,
        mut params: Value,
    ) -> anyhow::Result<T> {
        params["session"] = json!(session.id());
        let mut answer =
            self.connection.request(format!("scopetree/{}", self.name), params).await?;
        if let Value::Object(fields) = &mut answer {
            fields.retain(|key, value| {
                key != "_meta" && (key != "resultType" || value != "complete")
            });
        }
        parse_arguments(answer).with_context(|| format!("its answer to {} is wrong", self.name))
    }

    async fn on_input(self, session: Session, text: String) -> anyhow::Result<Prompt> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Answer {
            text: Option<String>,
            refuse: Option<String>,
        }
        let answer: Answer = self.ask(&session, json!({ "text": text })).await?;
        Ok(answer
            .refuse
            .map_or_else(|| Prompt::Accept(answer.text.unwrap_or(text)), Prompt::Refuse))
    }

    async fn before_model(
        self,
        session: Session,
        mut call: ModelCall,
    ) -> anyhow::Result<ModelCall> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Answer {
            system: Option<String>,
            tools: Option<Vec<String>>,
        }
        let tools: Vec<_> = call.tools.iter().map(|tool| &tool.name).collect();
        let params = json!({ "system": call.system, "tools": tools });
        let answer: Answer = self.ask(&session, params).await?;
        call.system = answer.system.unwrap_or(call.system);
        if let Some(kept) = answer.tools {
            call.tools.retain(|tool| kept.contains(&tool.name));
        }
        Ok(call)
    }

    async fn before_call(self, call: ToolCall, request: ToolUse) -> anyhow::Result<Decision> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Answer {
            deny: Option<String>,
            ask: Option<String>,
            input: Option<Value>,
        }
        let params = json!({ "tool": request.tool, "input": request.input });
        Ok(match self.ask(call.session(), params).await? {
            Answer { deny: Some(reason), .. } => Decision::Deny(reason),
            Answer { ask: Some(reason), input, .. } => {
                ensure!(input.is_none(), "its answer to before_call has both `ask` and `input`");
                Decision::Ask(reason)
            }
            Answer { input, .. } => input.map_or(Decision::Allow, Decision::Rewrite),
        })
    }

    async fn map_result(
        self,
        call: ToolCall,
        request: ToolUse,
        result: ToolResult,
    ) -> anyhow::Result<ToolResult> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Answer {
            output: Option<Value>,
        }
        let ToolResult { output, is_error, .. } = result;
        let params = json!({
            "tool": request.tool, "input": request.input, "output": output, "is_error": is_error,
        });
        let answer: Answer = self.ask(call.session(), params).await?;
        Ok(ToolResult::new(answer.output.unwrap_or(output), is_error))
    }

    async fn map_notice(
        self,
        session: Session,
        job: JobId,
        text: String,
    ) -> anyhow::Result<String> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Answer {
            text: Option<String>,
        }
        let answer: Answer = self.ask(&session, json!({ "job": job, "text": text })).await?;
        Ok(answer.text.unwrap_or(text))
    }

    async fn before_finish(self, session: Session, text: String) -> anyhow::Result<Finish> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Answer {
            r#continue: Option<String>,
        }
        let answer: Answer = self.ask(&session, json!({ "text": text })).await?;
        Ok(answer.r#continue.map_or(Finish::Accept, Finish::Continue))
    }
}

/// Passes on `scopetree/notify`. A notification gets no answer, so a bad one is logged.
pub(super) fn on_notify(plugin: &Activation, name: &str) -> OnNotify {
    let (plugin, name, failures) = (plugin.clone(), name.to_owned(), AtomicUsize::new(0));
    Arc::new(move |params| {
        if let Err(error) = notify(&plugin, params)
            && failures.fetch_add(1, Ordering::Relaxed) < WARNINGS
        {
            tracing::warn!("a message from the MCP server {name:?} was not delivered: {error}");
        }
    })
}

fn notify(plugin: &Activation, params: Value) -> anyhow::Result<()> {
    #[derive(Deserialize)]
    struct Message {
        session: Option<SessionId>,
        text: String,
        #[serde(default)]
        wake: bool,
    }
    let Message { session, text, wake } = parse_arguments(params)?;
    let location = plugin.location();
    let sessions = match session {
        Some(id) => vec![location.session(&id).context("its session is not open")?],
        None => location.sessions().into_iter().filter(|it| it.parent().is_none()).collect(),
    };
    let send = if wake { Activation::wake } else { Activation::notify };
    // One session's refusal must not keep the message from the others.
    let sent: Vec<_> = sessions.iter().map(|session| send(plugin, session, &text)).collect();
    Ok(sent.into_iter().collect::<Result<(), _>>()?)
}
