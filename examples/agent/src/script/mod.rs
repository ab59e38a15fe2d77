//! A model that follows a file. Its tools and jobs are real.

mod file;
mod progress;
mod template;

use std::sync::Arc;

use anyhow::Context;
use scopetree_host::{Message, Model, ModelReply, ModelRequest, async_trait};

pub(crate) use self::file::Script;
use self::file::Step;
use self::progress::Progress;
use crate::config::Plugins;
use crate::text::one_line;

/// It keeps no state: each reply follows from the conversation alone, so a session can be resumed.
pub(crate) struct ScriptModel {
    script: Arc<Script>,
    plugins: Plugins,
}

impl ScriptModel {
    pub(crate) fn new(script: Arc<Script>, plugins: Plugins) -> Self {
        Self { script, plugins }
    }

    fn steps_for(&self, request: &ModelRequest<'_>) -> anyhow::Result<&[toml::Spanned<Step>]> {
        if request.session().parent().is_none() {
            return Ok(self.script.steps());
        }
        let prompt = request.messages().first().and_then(Message::text).unwrap_or_default();
        self.script.subagent_steps(prompt).with_context(|| {
            format!("the script has no [[subagent]] for the prompt {:?}", one_line(prompt, 80))
        })
    }

    async fn perform(&self, step: &Step, progress: &Progress<'_>) -> anyhow::Result<ModelReply> {
        if let Some(wait) = step.wait {
            tokio::time::sleep(wait.0).await;
        }
        if let Some(plugin) = &step.rebuild {
            self.plugins.restart_from(plugin.get_ref().trim()).await?;
        }
        let lookup = |reference: &str| progress.lookup(reference);
        let say = step.say.as_ref().map_or("", |say| say.get_ref().trim());
        let mut reply = ModelReply::text(template::fill_text(say, &lookup)?);
        for call in &step.calls {
            reply = reply.and_call(call.tool.trim(), template::fill_value(&call.input(), &lookup)?);
        }
        Ok(reply)
    }
}

#[async_trait]
impl Model for ScriptModel {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        let progress = Progress::replay(self.steps_for(request)?, request.messages());
        let awaited = progress.awaited();
        if !awaited.is_empty() {
            return Ok(ModelReply::text(format!("Waiting for {}.", awaited.join(" and "))));
        }
        let mut reply = ModelReply::text(progress.closing_words());
        for (step, number) in progress.due_steps().iter().zip(progress.steps_done() + 1..) {
            let performed = self.perform(step.get_ref(), &progress).await;
            reply = performed.with_context(|| format!("step {number} of the script failed"))?;
        }
        Ok(reply)
    }
}
