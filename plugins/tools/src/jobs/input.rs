//! The `job_input` tool.

use std::time::Duration;

use schemars::JsonSchema;
use scopetree_host::{DurationArg, Job, Output, Reply, Tool, ToolCall};
use serde::{Deserialize, Serialize};

use super::{
    report::{JobReport, Part, REPLY_BYTES},
    search::{self, Pattern},
    wait::{self, Reason},
};

const DESCRIPTION: &str = "Sends text to a job that was started with `stdin` pipe or pty, and \
    returns the output that follows: once that pauses, or with `until` once it matches, such as a \
    REPL's next prompt. The text is sent as it is, so end a line with \\n. On a pty, \\u0003 is \
    Ctrl-C, and `screen` shows a full-screen program. A running subagent reads the text at \
    its next step.";
/// How long it waits for an answer, and the pause that it takes for the answer's end.
const ANSWER_WAIT: Duration = Duration::from_secs(2);
const ANSWER_PAUSE: Duration = Duration::from_millis(200);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    /// The job's id.
    job: String,
    /// What to send.
    #[serde(default)]
    text: String,
    /// Whether to end the input after the text.
    eof: Option<bool>,
    /// A regex to wait for in the output that follows. A pty's echo of the text counts.
    until: Option<String>,
    /// How long to wait. Default: 2s, or with `until` as long as job_wait does.
    wait: Option<DurationArg>,
    /// Return the pty's screen in place of its output.
    screen: Option<bool>,
}

#[derive(Serialize)]
struct Answer {
    #[serde(flatten)]
    report: JobReport,
    /// What ended the wait for `until`.
    #[serde(skip_serializing_if = "Option::is_none")]
    waited: Option<Reason>,
}

pub(super) fn tool() -> Tool {
    Tool::new("job_input", DESCRIPTION, async |call: ToolCall, arguments: Arguments| {
        let job = call.job(&arguments.job).await?;
        Ok(Reply::later(input(call, job, arguments)))
    })
}

async fn input(call: ToolCall, job: Job, arguments: Arguments) -> anyhow::Result<Reply> {
    let Arguments { text, eof, until, wait, screen, .. } = arguments;
    let pattern = Pattern::optional(call.session(), "until", until.as_deref()).await?;
    let part = if screen == Some(true) { Part::screen_of(&job).await? } else { Part::Latest };
    let (output, eof, wait) = (job.output(), eof == Some(true), wait.map(Duration::from));
    let before = end_of(&*output).await?;
    job.write(&text, eof).await?;
    let (mut waited, mut found) = (None, None);
    if let Some(pattern) = &pattern {
        let limit = wait.unwrap_or_else(|| wait::default_timeout(&call));
        let matched = tokio::time::timeout(limit, search::until(&job, before, pattern)).await;
        let matched = matched.ok().transpose()?;
        waited = Some(Reason::of(matched.as_ref().map(Option::is_some)));
        found = matched.flatten();
    } else if !job.is_subagent() || wait.is_some() {
        // Whoever asks to wait wants more than the terminal's echo.
        let answer = answer(&*output, before, wait.map(|_| &*text));
        tokio::select! {
            () = super::ended(&job) => {}
            // The end of its input usually ends a job, and that is the answer to wait for.
            _ = answer, if !eof => {}
            () = tokio::time::sleep(wait.unwrap_or(ANSWER_WAIT)) => {}
        }
    }
    let report = JobReport::read(&call, &job, part, REPLY_BYTES).await.with_match(found);
    Reply::json(&Answer { report, waited })
}

async fn end_of(output: &dyn Output) -> anyhow::Result<u64> {
    Ok(output.tail(0, 1).await?.next_cursor)
}

/// Waits until output other than `echo` has come after `before`, and has paused.
async fn answer(output: &dyn Output, before: u64, echo: Option<&str>) -> anyhow::Result<()> {
    let mut seen = before;
    loop {
        output.grown(seen).await;
        loop {
            seen = end_of(output).await?;
            if tokio::time::timeout(ANSWER_PAUSE, output.grown(seen)).await.is_err() {
                break;
            }
            tokio::time::sleep(ANSWER_PAUSE / 10).await;
        }
        let Some(echo) = echo else { return Ok(()) };
        let is_echo = output.read(before, REPLY_BYTES).await?.text.trim() == echo.trim();
        if !is_echo || output.screen().await?.is_none() {
            return Ok(());
        }
    }
}
