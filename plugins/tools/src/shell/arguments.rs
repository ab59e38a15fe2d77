//! What a `shell` call asks for, wherever its command runs.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use regex::Regex;
use schemars::JsonSchema;
use scopetree_host::{DurationArg, Error, Job, JobKind, JobSpec, Reply, ToolCall};
use serde::Deserialize;

use crate::{
    JobReport,
    jobs::{Pattern, Triggers},
};

const DEFAULT_WAIT: Duration = Duration::from_secs(120);

/// The arguments of the `shell` tool.
///
/// A later plugin can give the tool another argument, and another place to run commands: it wraps
/// [`earlier_tool("shell")`](scopetree_host::Activation::earlier_tool), passes on the calls that
/// are not its own, and for the rest reads these, starts its work with [`job_spec`](Self::job_spec)
/// and answers with [`reply`](Self::reply).
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ShellArguments {
    /// The script to run.
    pub command: String,
    /// The directory to run it in, for this call only.
    pub cwd: Option<String>,
    /// Environment variables to add, for this call only.
    pub env: Option<BTreeMap<String, String>>,
    /// Whether to return at once, while the job runs on.
    pub background: Option<bool>,
    /// A task (the default) will end by itself. A service is a server or watcher that will not.
    pub kind: Option<JobKind>,
    /// What it reads: null (the default), or a pipe or pty that `job_input` writes to.
    pub stdin: Option<ShellStdin>,
    /// How long a foreground call waits before it moves to the background. Default: at most 2m.
    pub wait: Option<DurationArg>,
    /// Stops the job after this long, such as "90s" or "10m". Default: no limit.
    pub timeout: Option<DurationArg>,
    /// Whether it keeps running after this session and this program have ended.
    pub detached: Option<bool>,
    /// A regex. While the job runs on, updates give you the lines of its output that match.
    pub notify_on: Option<String>,
    /// While the job runs on, an update tells you if it is silent for this long, such as "30s".
    pub stall_after: Option<DurationArg>,
}

// Plain comments: documented variants would make the schema a `oneOf`, which models follow less well.
#[allow(missing_docs)]
/// What a shell job reads from: nothing, a pipe or a terminal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ShellStdin {
    #[default]
    Null,
    Pipe,
    Pty,
}

impl ShellArguments {
    /// Checks the arguments, and describes the job that they ask for. It names no runner yet.
    pub fn job_spec(&self) -> Result<JobSpec, Error> {
        if let Some(offset) = self.command.find('\0') {
            return Err(Error::invalid(format!("command has a NUL byte at offset {offset}")));
        }
        self.notify_on()?;
        if self.stall_after.map(Duration::from) == Some(Duration::ZERO) {
            return Err(Error::invalid("stall_after must be longer than 0"));
        }
        let mut spec = JobSpec::new(&self.command).kind(self.kind.unwrap_or_default());
        match self.timeout.map(Duration::from) {
            Some(Duration::ZERO) => {
                return Err(Error::invalid(
                    "a timeout of 0 lets nothing run; omit it for no limit",
                ));
            }
            Some(timeout) => spec = spec.timeout(timeout),
            None => {}
        }
        if self.detached == Some(true) {
            spec = spec.detached();
        }
        Ok(if self.in_background() { spec } else { spec.foreground() })
    }

    /// Answers the call that started `job`: at once in the background, else at its end, at its
    /// first update or after `wait`. It also starts what `notify_on` and `stall_after` ask for.
    pub fn reply(&self, call: ToolCall, job: Job) -> Reply {
        self.reply_or(call, job, std::future::pending(), || None)
    }

    /// Also answers when `sooner` resolves, and runs `leaving` before a foreground answer. That
    /// gives the directory that the call has moved to.
    pub(super) fn reply_or(
        &self,
        call: ToolCall,
        job: Job,
        sooner: impl Future<Output = ()> + Send + 'static,
        leaving: impl FnOnce() -> Option<PathBuf> + Send + 'static,
    ) -> Reply {
        let session = call.session();
        let wait = self.wait.map(Duration::from).or(session.brief_wait()).unwrap_or(DEFAULT_WAIT);
        let triggers = Triggers {
            // `job_spec` has refused a bad one.
            pattern: self.notify_on().ok().flatten().map(|regex| Pattern::new(session, regex)),
            stall_after: self.stall_after.map(Duration::from),
        };
        let in_foreground = if self.in_background() { Duration::ZERO } else { wait };
        let first_update = triggers.follow(session, &job, in_foreground);
        if self.in_background() {
            return Reply::later(async move {
                Ok(JobReport::as_started(&job, job.status_async().await))
            });
        }
        Reply::later(async move {
            tokio::select! {
                _ = job.ended() => {}
                () = first_update => {}
                _ = tokio::time::timeout(wait, sooner) => {}
            }
            let moved_to = leaving();
            Ok(JobReport::unread(&call, &job).await.with_directory(moved_to))
        })
    }

    fn notify_on(&self) -> Result<Option<Regex>, Error> {
        self.notify_on
            .as_deref()
            .map(|source| Pattern::small_regex("notify_on", source))
            .transpose()
    }

    pub(super) fn has_terminal(&self) -> bool {
        self.stdin == Some(ShellStdin::Pty)
    }

    pub(super) fn in_background(&self) -> bool {
        self.background == Some(true)
    }
}
