use schemars::JsonSchema;
use scopetree_host::{Activation, Job, JobStatus, Plugin, Reply, SubagentSpec, Tool, ToolCall};
use serde::{Deserialize, Serialize};

const DESCRIPTION: &str = "Hands a self-contained task to another agent, which has the same tools \
    but none of this conversation. Only its final answer comes back, as `text`. With `background` \
    the call returns at once, and a notice brings the answer.";

/// The `subagent` plugin: a tool that asks a session of its own, on the caller's backend.
///
/// A subagent is a job, so the job tools work on it and no rebuild disturbs it. The host's
/// [`Limits`](scopetree_host::Limits) bound how many run and how deep they nest.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Subagents {}

impl Subagents {
    /// The plugin, which has no settings.
    pub fn new() -> Self {
        Self::default()
    }
}

#[scopetree_host::async_trait]
impl Plugin for Subagents {
    fn id(&self) -> &str {
        "subagent"
    }

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        Ok(plugin.tool(Tool::new("subagent", DESCRIPTION, subagent))?)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    /// The task, with everything needed to do it.
    prompt: String,
    /// Return at once instead of waiting for the answer.
    background: Option<bool>,
}

#[derive(Serialize)]
struct Answer {
    #[serde(flatten)]
    status: JobStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
}

async fn subagent(call: ToolCall, arguments: Arguments) -> anyhow::Result<Reply> {
    let spec = SubagentSpec::new(arguments.prompt);
    if arguments.background == Some(true) {
        return answer(&call, &call.start_subagent(spec).await?);
    }
    let job = call.start_subagent(spec.foreground()).await?;
    Ok(Reply::later(async move {
        job.ended().await;
        answer(&call, &job)
    }))
}

fn answer(call: &ToolCall, job: &Job) -> anyhow::Result<Reply> {
    let status = call.report(job);
    let text = status.state.has_ended().then(|| job.text().unwrap_or_default());
    Reply::json(&Answer { status, text })
}
