use schemars::JsonSchema;
use scopetree_host::{
    Activation, Error, Job, JobStatus, Needs, Plugin, Reply, Session, SubagentSpec, Tool, ToolCall,
};
use serde::{Deserialize, Serialize};

const DESCRIPTION: &str = "Hands a self-contained task to another agent, which has none of this \
    conversation and at most your tools. Only its final answer comes back, as `text`. With \
    `background` the call returns at once, and a notice brings the answer. job_input steers one \
    that is running, and `resume` asks a finished one a follow-up.";

/// The `subagent` plugin: a tool that hands a prompt to a new session, which runs as the caller's
/// agent or as a [named](scopetree_host::AgentSpec) one.
///
/// A subagent is a job, so the job tools work on it and a plugin rebuild does not disturb it. The
/// host's [`Limits`](scopetree_host::Limits) bound how many run and how deep they nest.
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

    fn needs(&self) -> Option<Needs> {
        Some(Needs::nothing())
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
    /// The name of the agent to ask, if your instructions list any. Default: one like you.
    agent: Option<String>,
    /// Where it works. Default: where your shell is.
    cwd: Option<String>,
    /// A finished subagent's job id. The prompt is added to its conversation, as a new job.
    resume: Option<String>,
}

#[derive(Serialize)]
struct Answer {
    #[serde(flatten)]
    status: JobStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
}

async fn subagent(call: ToolCall, arguments: Arguments) -> anyhow::Result<Reply> {
    let in_background = arguments.background == Some(true);
    let spec = spec_for(call.session(), arguments).await?;
    if in_background {
        return answer(&call, &call.start_subagent(spec).await?);
    }
    let job = call.start_subagent(spec.foreground()).await?;
    Ok(Reply::later(async move {
        job.ended().await;
        answer(&call, &job)
    }))
}

async fn spec_for(session: &Session, arguments: Arguments) -> Result<SubagentSpec, Error> {
    // Some models fill in every field.
    let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
    let (cwd, resume) = (given(arguments.cwd), given(arguments.resume));
    let mut spec = SubagentSpec::new(arguments.prompt);
    if let Some(agent) = given(arguments.agent) {
        spec = spec.agent(agent.trim());
    }
    spec = match (crate::shell::moved_to(session).await?, cwd) {
        (shell, Some(cwd)) => spec.cwd(shell.unwrap_or_default().join(cwd)),
        (Some(shell), None) if resume.is_none() => spec.cwd(shell),
        _ => spec,
    };
    Ok(resume.into_iter().fold(spec, SubagentSpec::resume))
}

fn answer(call: &ToolCall, job: &Job) -> anyhow::Result<Reply> {
    let status = call.report(job);
    let text = status.state.has_ended().then(|| job.text().unwrap_or_default());
    Reply::json(&Answer { status, text })
}
