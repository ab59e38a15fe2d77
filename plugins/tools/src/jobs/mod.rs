//! The tools that read, await, feed and stop jobs of any kind.

mod follow;
mod input;
mod report;
mod search;
mod wait;

use std::time::Duration;

use schemars::JsonSchema;
use scopetree_host::{
    Activation, DurationArg, Error, ErrorCode, Job, JobStatus, Needs, NoArguments, Plugin, Reply,
    Tool, ToolCall, async_trait, brief,
};
use serde::Deserialize;
use serde_json::json;

pub use self::report::JobReport;
use self::report::{Part, REPLY_BYTES};
pub(crate) use self::{follow::Triggers, search::Pattern};

const LARGEST_REPLY: usize = 4 << 20;
const DEFAULT_GRACE: Duration = Duration::from_secs(3);
/// How long after the grace `job_stop` waits for an end that a failing store may never record.
const STOP_PATIENCE: Duration = Duration::from_secs(30);

/// The `jobs` plugin: the tools `job_output`, `job_wait`, `job_input`, `job_stop` and `job_list`.
///
/// They work on every job of the calling session: processes, subagents and other plugins' jobs.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Jobs {}

impl Jobs {
    /// The plugin. It has no settings.
    pub fn new() -> Self {
        Self::default()
    }
}

#[async_trait]
impl Plugin for Jobs {
    fn id(&self) -> &str {
        "jobs"
    }

    fn needs(&self) -> Option<Needs> {
        Some(Needs::nothing())
    }

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        plugin.tool(Tool::new("job_output", OUTPUT, output).read_only())?;
        plugin.tool(wait::tool().read_only())?;
        plugin.tool(input::tool())?;
        plugin.tool(Tool::new("job_stop", STOP, stop))?;
        plugin.tool(Tool::new("job_list", LIST, list).read_only())?;
        Ok(())
    }
}

/// Unlike [`Job::ended`], it does not return for a job that goes on out of this host's sight.
async fn ended(job: &Job) {
    if !job.ended().await.state.has_ended() {
        std::future::pending().await
    }
}

const OUTPUT: &str = "Reads a job's status and output, without waiting. With no cursor it gives \
    what you have not read yet. Pass `cursor` 0 to read from the start; a reply that leaves \
    something out gives the cursor to go on from. `grep` searches all of it. Reading deletes nothing.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OutputArguments {
    /// The job's id.
    job: String,
    /// The byte offset to read from.
    cursor: Option<u64>,
    /// The most text to return, up to 4 MiB.
    max_bytes: Option<usize>,
    /// A regex. Returns only the lines that match, from the cursor or else from the start.
    grep: Option<String>,
    /// Return the pty's screen as a person would see it, for a full-screen program.
    screen: Option<bool>,
}

async fn output(call: ToolCall, arguments: OutputArguments) -> anyhow::Result<Reply> {
    Ok(Reply::later(async move {
        let OutputArguments { job, cursor, max_bytes, grep, screen } = arguments;
        let asked = max_bytes.map(|max_bytes| max_bytes.min(LARGEST_REPLY));
        if asked == Some(0) {
            return Err(Error::invalid("max_bytes must be at least 1, not 0").into());
        }
        let pattern = Pattern::optional(call.session(), "grep", grep.as_deref()).await?;
        let job = call.job(&job).await?;
        let part = match (pattern, cursor, screen == Some(true)) {
            (None, None, true) => Part::screen_of(&job).await?,
            (_, _, true) => {
                return Err(Error::invalid("screen goes with neither cursor nor grep").into());
            }
            (Some(pattern), cursor, _) => Part::Matching(cursor.unwrap_or(0), pattern),
            (None, Some(cursor), _) => Part::From(cursor),
            (None, None, _) if asked.is_some() => Part::UnreadPiece,
            (None, None, _) => Part::Unread,
        };
        let is_paging = matches!(part, Part::From(_) | Part::Matching(..));
        let is_brief = call.session().brief_wait().is_some();
        let default = if is_paging && is_brief { brief::PAGE_BYTES } else { REPLY_BYTES };
        let report = JobReport::read(&call, &job, part, asked.unwrap_or(default)).await;
        Ok(report.with_asked_size(asked))
    }))
}

const STOP: &str = "Stops a job and everything that it started: politely, then by force after \
    `grace`. Replies with the final status once all is gone, or names the survivors. Of a job that \
    has already ended, it stops what was left running.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StopArguments {
    /// The job's id.
    job: String,
    /// How long it may take to end by itself, such as "10s". Default: 3s.
    grace: Option<DurationArg>,
}

async fn stop(call: ToolCall, arguments: StopArguments) -> anyhow::Result<Reply> {
    let job = call.job(&arguments.job).await?;
    Ok(Reply::later(async move {
        let grace = arguments.grace.map_or(DEFAULT_GRACE, Duration::from);
        let limit = grace.saturating_add(STOP_PATIENCE);
        let Ok(stopped) = tokio::time::timeout(limit, job.stop(grace)).await else {
            return Err(unrecorded(&job.status_async().await, limit).into());
        };
        let mut reply = json!(JobReport::unread(&call, &job).await);
        reply["outcome"] = json!(stopped.outcome);
        reply["survivors"] = json!(stopped.survivors);
        Ok(reply)
    }))
}

fn unrecorded(status: &JobStatus, waited: Duration) -> Error {
    let (id, alive) = (&status.job, status.live_processes);
    let message = format!(
        "the end of job {id} is not recorded after {waited:?}, as happens while the store fails or \
         its disk is full; {alive} of its processes are alive, and the stop goes on"
    );
    Error::new(ErrorCode::Failed, message)
}

const LIST: &str =
    "Lists this session's jobs with their status, also background jobs that have ended.";

async fn list(call: ToolCall, _: NoArguments) -> anyhow::Result<Reply> {
    let jobs = call.session().job_records().await?.into_iter().map(|record| {
        let mut job = json!(record.status);
        if record.foreground {
            job["foreground"] = json!(true);
        }
        job
    });
    Ok(json!({ "jobs": jobs.collect::<Vec<_>>() }).into())
}
