//! The tools that read, await, feed and stop jobs of any kind.

mod report;
mod search;
mod wait;

use std::time::Duration;

use schemars::JsonSchema;
use scopetree_host::{
    Activation, DurationArg, Error, ErrorCode, Job, NoArguments, Plugin, Reply, Tool, ToolCall,
    async_trait,
};
use serde::Deserialize;
use serde_json::json;

pub use self::report::JobReport;
use self::report::{Part, REPLY_BYTES};

const LARGEST_REPLY: usize = 4 << 20;
const DEFAULT_GRACE: Duration = Duration::from_secs(3);
/// How long after the grace `job_stop` waits for an end that a failing store may never record.
const STOP_PATIENCE: Duration = Duration::from_secs(30);
/// How long `job_input` waits for an answer, and the pause that it takes for the answer's end.
const ANSWER_WAIT: Duration = Duration::from_secs(2);
const ANSWER_PAUSE: Duration = Duration::from_millis(200);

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

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        plugin.tool(Tool::new("job_output", OUTPUT, output))?;
        plugin.tool(wait::tool())?;
        plugin.tool(Tool::new("job_input", INPUT, input))?;
        plugin.tool(Tool::new("job_stop", STOP, stop))?;
        plugin.tool(Tool::new("job_list", LIST, list))?;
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
    what you have not read yet; for a job that has ended, the end of that, and `skipped_from` if \
    there is more before it. Pass `cursor` 0 to read from the start, and `next_cursor` to go on \
    while `more` is true. Reading deletes nothing.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OutputArguments {
    /// The job's id.
    job: String,
    /// The byte offset to read from.
    cursor: Option<u64>,
    /// The most text to return. Default: 32768.
    max_bytes: Option<usize>,
    /// A regex. Returns only the lines that match, from the cursor or else from the start.
    grep: Option<String>,
}

async fn output(call: ToolCall, arguments: OutputArguments) -> anyhow::Result<Reply> {
    let max_bytes = arguments.max_bytes.unwrap_or(REPLY_BYTES).min(LARGEST_REPLY);
    if max_bytes == 0 {
        return Err(Error::invalid("max_bytes must be at least 1, not 0").into());
    }
    let part = match (arguments.grep, arguments.cursor) {
        (Some(grep), cursor) => {
            Part::Matching(cursor.unwrap_or(0), search::pattern("grep", &grep)?)
        }
        (None, Some(cursor)) => Part::From(cursor),
        (None, None) => Part::Unread,
    };
    let job = call.job(&arguments.job).await?;
    Ok(Reply::later(async move { Ok(JobReport::read(&call, &job, part, max_bytes).await) }))
}

const INPUT: &str = "Sends text to a job that was started with `stdin` pipe or pty, and returns \
    its status and the output that follows within 2 seconds. The text is sent as it is, so end a \
    line with \\n. On a pty, \\u0003 is Ctrl-C.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct InputArguments {
    /// The job's id.
    job: String,
    /// What to send.
    #[serde(default)]
    text: String,
    /// Whether to end the input after the text.
    eof: Option<bool>,
}

async fn input(call: ToolCall, arguments: InputArguments) -> anyhow::Result<Reply> {
    let job = call.job(&arguments.job).await?;
    Ok(Reply::later(async move {
        let (output, eof) = (job.output(), arguments.eof.unwrap_or(false));
        let end = async || anyhow::Ok(output.tail(0, 1).await?.next_cursor);
        let before = end().await?;
        job.write(&arguments.text, eof).await?;
        let answered = async {
            // The end of its input usually ends a job, and that is the answer to wait for.
            if eof {
                std::future::pending::<()>().await;
            }
            output.grown(before).await;
            while let Ok(seen) = end().await
                && tokio::time::timeout(ANSWER_PAUSE, output.grown(seen)).await.is_ok()
            {
                tokio::time::sleep(ANSWER_PAUSE / 10).await;
            }
        };
        tokio::select! {
            () = ended(&job) => {}
            _ = tokio::time::timeout(ANSWER_WAIT, answered) => {}
        }
        Ok(JobReport::read(&call, &job, Part::Latest, REPLY_BYTES).await)
    }))
}

const STOP: &str = "Stops a job and everything that it started: politely, then by force after \
    `grace`. Replies once all is gone, with the final status and `outcome`: stopped, already_ended \
    (what it left running is stopped too) or incomplete (see `survivors`).";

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
        let stopped = tokio::time::timeout(limit, job.stop(grace)).await;
        let stopped = stopped.map_err(|_| unrecorded(&job, limit))?;
        let mut reply = json!(JobReport::unread(&call, &job).await);
        reply["outcome"] = json!(stopped.outcome);
        reply["survivors"] = json!(stopped.survivors);
        Ok(reply)
    }))
}

fn unrecorded(job: &Job, waited: Duration) -> Error {
    let (id, alive) = (job.id(), job.status().live_processes);
    let message = format!(
        "the end of job {id} is not recorded after {waited:?}, as happens while the store fails or \
         its disk is full; {alive} of its processes are alive, and the stop goes on"
    );
    Error::new(ErrorCode::Failed, message)
}

const LIST: &str = "Lists this session's jobs with their status, finished ones too.";

async fn list(call: ToolCall, _: NoArguments) -> anyhow::Result<Reply> {
    Ok(json!({ "jobs": call.session().jobs().await? }).into())
}
