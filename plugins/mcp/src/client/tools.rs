//! A server's tools as the host's, kept up to date.

use std::{collections::HashSet, convert::Infallible, sync::Arc, time::Duration};

use anyhow::ensure;
use rmcp::model::Tool as Listed;
use scopetree_host::{Activation, JobSpec, Reply, Tool, ToolCall, ToolResult, ToolSpec};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use super::{connection::Connection, names, results, server::PATIENCE, settings::Settings};
use crate::clip;

const MAX_TOOLS: usize = 512;
const MAX_DESCRIPTION_CHARS: usize = 4096;
/// Between two listings, however often the server says that its tools have changed.
const LISTING_PAUSE: Duration = Duration::from_millis(100);
/// How long a call that has changed the tools waits for the new list.
const LISTING_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Tools {
    plugin: Activation,
    settings: Settings,
    connection: Arc<Connection>,
    /// How many of the server's changes the tools on offer include.
    changes_listed: watch::Sender<u64>,
    /// Those that have become jobs too.
    calls: TaskTracker,
}

impl Tools {
    pub(super) fn offer(
        plugin: &Activation,
        settings: &Settings,
        connection: &Arc<Connection>,
        listed: Vec<Listed>,
    ) -> anyhow::Result<Arc<Self>> {
        let offered = || listed.iter().map(|tool| &*tool.name);
        let mut wanted = settings.tools.iter().flatten();
        if let Some(name) = wanted.find(|name| offered().all(|offered| offered != *name)) {
            let hint = scopetree_host::util::nearest(name, offered());
            let hint = hint.map(|near| format!("; did you mean {near:?}?"));
            anyhow::bail!("it has no tool {name:?}{}", hint.unwrap_or_default());
        }
        let tools = Arc::new(Self {
            plugin: plugin.clone(),
            settings: settings.clone(),
            connection: connection.clone(),
            changes_listed: watch::Sender::new(0),
            calls: TaskTracker::new(),
        });
        tools.set(listed)?;
        Ok(tools)
    }

    /// Lists the tools again after each change. If that fails, the old ones stay.
    pub(super) async fn follow(self: &Arc<Self>, mut listed: Vec<Listed>) -> Infallible {
        let mut changes = self.connection.server.news.tool_changes.subscribe();
        let mut has_warned = false;
        loop {
            let known = *self.changes_listed.borrow();
            let count = changes.wait_for(|count| *count > known).await.map_or(known, |it| *it);
            let updated = async {
                let fresh = self.connection.tools().await?;
                if fresh != listed {
                    self.set(fresh.clone())?;
                    listed = fresh;
                }
                anyhow::Ok(())
            };
            match updated.await {
                Err(error) if !std::mem::replace(&mut has_warned, true) => {
                    let name = &self.settings.name;
                    tracing::warn!(
                        "the tools of the MCP server {name:?} stay as they were: {error}"
                    );
                }
                result => has_warned = result.is_err(),
            }
            self.changes_listed.send_replace(count);
            tokio::time::sleep(LISTING_PAUSE).await;
        }
    }

    /// Once the server has gone, lets its calls fail for that reason before the host stops them.
    pub(super) async fn let_calls_end(&self) {
        self.calls.close();
        let _ = tokio::time::timeout(PATIENCE, self.calls.wait()).await;
    }

    fn set(self: &Arc<Self>, mut listed: Vec<Listed>) -> anyhow::Result<()> {
        if let Some(wanted) = &self.settings.tools {
            listed.retain(|tool| wanted.iter().any(|name| *name == tool.name));
        }
        let count = listed.len();
        ensure!(count <= MAX_TOOLS, "it has {count} tools; choose up to {MAX_TOOLS} with `tools`");
        let mut own = HashSet::new();
        let tools = listed.into_iter().map(|tool| {
            let is_taken = |name: &str| own.contains(name) || self.plugin.is_tool_name_taken(name);
            let name = names::tool_name(&self.settings.name, &tool.name, is_taken);
            own.insert(name.clone());
            let (spec, this) = (spec(name.clone(), &tool), self.clone());
            Tool::from_spec(spec, async move |call, input| {
                this.call(call, &name, tool.name.into_owned(), input).await
            })
        });
        Ok(self.plugin.set_tools(tools.collect::<Vec<_>>())?)
    }

    async fn call(
        &self,
        call: ToolCall,
        label: &str,
        tool: String,
        input: Value,
    ) -> anyhow::Result<Reply> {
        let (connection, in_flight) = (self.connection.clone(), self.calls.token());
        let mut answer = Box::pin(async move { connection.call(&tool, input).await });
        let wait = self.settings.background_after.map_or(Duration::MAX, Duration::from);
        if let Ok(result) = tokio::time::timeout(wait, &mut answer).await {
            let result = results::convert(result?, Some(call.session())).await;
            self.wait_for_listing().await;
            return Ok(result.into());
        }
        let spec = JobSpec::new(label).stop_with(&self.plugin);
        let job =
            call.start_job(spec, async |_| job_text(results::convert(answer.await?, None).await));
        let job = job.await?;
        let mut status = json!(job.status());
        call.session().follow_job(&job.clone(), async move {
            job.ended().await;
            drop(in_flight);
        });
        status["text"] = "The call is slow, so it goes on as this job. Do not repeat it: the \
            job's notice has its result."
            .into();
        Ok(status.into())
    }

    /// So that a model sees the tools that its call has just added.
    async fn wait_for_listing(&self) {
        let count = *self.connection.server.news.tool_changes.borrow();
        let mut listed = self.changes_listed.subscribe();
        let _ = tokio::time::timeout(LISTING_WAIT, listed.wait_for(|it| *it >= count)).await;
    }
}

fn spec(name: String, tool: &Listed) -> ToolSpec {
    let mut schema = (*tool.input_schema).clone();
    schema.insert("type".into(), json!("object"));
    schema.entry("properties").or_insert_with(|| json!({}));
    let hints = tool.annotations.clone().unwrap_or_default();
    let description = tool.description.as_deref().or(tool.title.as_deref());
    let description = description.or(hints.title.as_deref()).unwrap_or(&tool.name);
    let mut spec = ToolSpec::new(name, clip(description, MAX_DESCRIPTION_CHARS), schema.into());
    spec.read_only = hints.read_only_hint == Some(true);
    spec
}

/// The whole result, since the job's output is all that is kept of it.
fn job_text(result: ToolResult) -> anyhow::Result<String> {
    let (text, key) = match result.is_error {
        true => (&result.output["error"]["message"], "error"),
        false => (&result.output["text"], "text"),
    };
    let mut fields = result.output.as_object().into_iter().flatten();
    let is_all = fields.all(|(name, value)| name == key || value == text);
    let text =
        text.as_str().filter(|_| is_all).map_or_else(|| result.output.to_string(), str::to_owned);
    if result.is_error { Err(anyhow::Error::msg(text)) } else { Ok(text) }
}
