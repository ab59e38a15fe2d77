use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::Value;

use crate::agent::{Model, ModelReply, ModelRequest};
use crate::base::SessionId;
use crate::data::{Message, ToolSpec};
use crate::plugin::PluginEntry;

const RECORDED_CALLS: usize = 256;

type Step =
    Arc<dyn Fn(Vec<Message>) -> BoxFuture<'static, anyhow::Result<ModelReply>> + Send + Sync>;

/// A model that follows a script.
///
/// It picks the step by counting the replies in the conversation, so sessions
/// can share it, and a resumed one goes on where it was.
#[derive(Clone, Default)]
#[must_use]
pub struct ScriptedModel {
    steps: Vec<Step>,
    otherwise: Option<Step>,
    rebuilds: Vec<(usize, Vec<PluginEntry>)>,
    branches: Vec<(String, ScriptedModel)>,
    shown: Arc<Mutex<VecDeque<Shown>>>,
}

/// What a [`ScriptedModel`] was given in one call, apart from the conversation.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Shown {
    /// The session that called.
    pub session: SessionId,
    /// The system prompt.
    pub system: String,
    /// The tools on offer.
    pub tools: Vec<ToolSpec>,
}

impl Shown {
    /// The names of the tools on offer.
    pub fn tool_names(&self) -> Vec<&str> {
        self.tools.iter().map(|tool| tool.name.as_str()).collect()
    }
}

impl ScriptedModel {
    /// An empty script. A call past its end is an error.
    pub fn new() -> Self {
        Self::default()
    }

    /// Next, ends the turn with `text`.
    pub fn say(self, text: impl Into<String>) -> Self {
        self.reply(ModelReply::text(text))
    }

    /// Next, calls one tool.
    pub fn call(self, tool: impl Into<String>, input: Value) -> Self {
        self.reply(ModelReply::call(tool, input))
    }

    /// Next, gives `reply`.
    pub fn reply(self, reply: ModelReply) -> Self {
        self.then(async move |_| Ok(reply))
    }

    /// Next, takes `delay` to give `reply`.
    pub fn slow_reply(self, delay: Duration, reply: ModelReply) -> Self {
        self.then(async move |_| {
            tokio::time::sleep(delay).await;
            Ok(reply)
        })
    }

    /// Next, runs `step` on the conversation.
    pub fn then<F, Fut>(mut self, step: F) -> Self
    where
        F: FnOnce(Vec<Message>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<ModelReply>> + Send + 'static,
    {
        self.steps.push(Arc::new(move |messages| step.clone()(messages).boxed()));
        self
    }

    /// Rebuilds the session's plugins to `list` in the middle of the next step's model call.
    pub fn rebuild(mut self, list: impl IntoIterator<Item = PluginEntry>) -> Self {
        self.rebuilds.push((self.steps.len(), list.into_iter().collect()));
        self
    }

    /// Answers every call past the last step.
    pub fn otherwise(
        mut self,
        answer: impl Fn(&[Message]) -> ModelReply + Send + Sync + 'static,
    ) -> Self {
        self.otherwise =
            Some(Arc::new(move |messages| std::future::ready(Ok(answer(&messages))).boxed()));
        self
    }

    /// Follows `script` in a conversation whose first message is `prompt`, such as a subagent's.
    pub fn on_prompt(mut self, prompt: impl Into<String>, script: Self) -> Self {
        self.branches.push((prompt.into(), script));
        self
    }

    /// What this model and its clones were shown in their last 256 calls, oldest first.
    pub fn shown(&self) -> Vec<Shown> {
        self.shown.lock().iter().cloned().collect()
    }

    fn record(&self, request: &ModelRequest<'_>) {
        let mut shown = self.shown.lock();
        if shown.len() == RECORDED_CALLS {
            shown.pop_front();
        }
        shown.push_back(Shown {
            session: request.session().id().clone(),
            system: request.system().to_owned(),
            tools: request.tools().to_vec(),
        });
    }
}

#[async_trait]
impl Model for ScriptedModel {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        self.record(request);
        let messages = request.messages();
        let first = messages.first().and_then(Message::text);
        let branch = self.branches.iter().find(|(prompt, _)| Some(prompt.as_str()) == first);
        let script = branch.map_or(self, |(_, script)| script);
        let done =
            messages.iter().filter(|message| matches!(message, Message::Assistant { .. })).count();
        for (_, list) in script.rebuilds.iter().filter(|(step, _)| *step == done) {
            request.session().location().activate(list.clone()).await?;
        }
        match script.steps.get(done).or(script.otherwise.as_ref()) {
            Some(step) => step(messages.to_vec()).await,
            None => anyhow::bail!("the script has no step {}", done + 1),
        }
    }
}

impl std::fmt::Debug for ScriptedModel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ScriptedModel").field("steps", &self.steps.len()).finish_non_exhaustive()
    }
}

/// The text of the last user message, which is where notices arrive.
pub fn last_user_text(messages: &[Message]) -> &str {
    let last = messages.iter().rfind(|message| matches!(message, Message::User { .. }));
    last.and_then(Message::text).unwrap_or_default()
}
