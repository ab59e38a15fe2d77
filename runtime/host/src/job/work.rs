use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::Output;
use crate::base::{Error, ErrorCode, millis, shorten};
use crate::data::{JobState, JobStatus};

const HOST_DIED: &str = "its host died while it ran; it was not run again";

/// A running job that needs more than a future: a process, or work on another machine.
///
/// Start it with [`Session::start_work`](crate::Session::start_work). The host waits for it, stops
/// it when asked, decides the job's state and builds the notice. It can outlive the plugin that
/// started it, so it should own what it needs, in the job's scope.
///
/// ```
/// use std::time::Duration;
///
/// use scopetree_host::scopetree::CancellationToken;
/// use scopetree_host::{Ending, JobSpec, Work, async_trait, testing::TestHost};
///
/// struct Timer(CancellationToken);
///
/// #[async_trait]
/// impl Work for Timer {
///     async fn wait(&self) -> Ending {
///         self.0.run_until_cancelled(tokio::time::sleep(Duration::from_secs(60))).await;
///         // After a stop, the host makes the state `stopped`.
///         Ending::completed("time is up")
///     }
///
///     async fn stop(&self, _grace: Duration) -> Vec<String> {
///         self.0.cancel();
///         Vec::new()
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> anyhow::Result<()> {
/// let test = TestHost::start([]).await;
/// let launch = async |_job| Ok(Timer(CancellationToken::new()));
/// test.session().start_work(JobSpec::new("timer"), launch).await?;
/// assert_eq!(test.next_notice().await.text, "time is up");
/// # Ok(()) }
/// ```
#[async_trait]
pub trait Work: Send + Sync + 'static {
    /// Waits for the end. Called once, and still polled during a stop.
    async fn wait(&self) -> Ending;

    /// Ends the work, by force after `grace`, and names whatever survived.
    ///
    /// Also called after the end, to stop what was left behind. If a later stop has a shorter
    /// grace, this future is dropped and the method is called again.
    async fn stop(&self, grace: Duration) -> Vec<String>;

    /// After the end, waits until nothing is left behind. The job's scope closes then, or with
    /// the session.
    async fn drained(&self) {}

    /// What is known of its processes now. It must not block for long.
    fn progress(&self) -> Progress {
        Progress::default()
    }

    /// Its live processes on this machine, for snapshots. It must not block for long.
    fn processes(&self) -> Vec<ProcessInfo> {
        Vec::new()
    }

    /// Its output, which must stay readable after the job's scope has closed.
    fn output(&self) -> Option<Arc<dyn Output>> {
        None
    }

    /// Sends it input, and then the end of input if `eof` is set.
    async fn write(&self, _text: &str, _eof: bool) -> anyhow::Result<()> {
        Err(takes_no_input().into())
    }
}

pub(super) fn takes_no_input() -> Error {
    Error::new(ErrorCode::Unsupported, "this kind of job takes no input")
}

/// One live process of a job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessInfo {
    /// Its process id.
    pub pid: u32,
    /// Its name, as the OS has it.
    pub name: String,
}

impl ProcessInfo {
    /// A process with this id and name.
    pub fn new(pid: u32, name: impl Into<String>) -> Self {
        Self { pid, name: name.into() }
    }
}

/// What is known of a job's processes. The fields are those of [`JobStatus`](crate::JobStatus).
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The leader's exit code.
    pub exit_code: Option<i32>,
    /// The signal that ended the leader.
    pub signal: Option<i32>,
    /// How many processes are alive.
    pub live_processes: usize,
    /// How they are kept track of.
    pub containment: Option<String>,
}

/// How [`Work`] ended by itself. A stop that was asked for first overrides the state.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Ending {
    pub(crate) state: JobState,
    pub(crate) exit_code: Option<i32>,
    pub(crate) signal: Option<i32>,
    pub(crate) text: Option<String>,
    pub(crate) reason: Option<String>,
    pub(crate) duration: Option<Duration>,
    pub(crate) survivors: Vec<String>,
}

impl Ending {
    pub(crate) fn new(state: JobState) -> Self {
        Self {
            state,
            exit_code: None,
            signal: None,
            text: None,
            reason: None,
            duration: None,
            survivors: Vec::new(),
        }
    }

    /// Makes `status` final. What this does not say stays as it was last seen.
    pub(crate) fn apply_to(&self, status: &mut JobStatus) {
        const REASON_BYTES: usize = 4 << 10;
        status.state = self.state;
        status.survivors = self.survivors.clone();
        status.reason = self.reason.as_ref().map(|why| shorten(why, REASON_BYTES).into_owned());
        status.exit_code = self.exit_code.or(status.exit_code);
        status.signal = self.signal.or(status.signal);
        status.leader_exited = status.exit_code.or(status.signal).is_some();
        status.duration_ms = self.duration.map_or(status.duration_ms, millis);
    }

    /// A success with this answer.
    pub fn completed(text: impl Into<String>) -> Self {
        Self::new(JobState::Completed).text(text)
    }

    /// A failure that has no exit code.
    pub fn failed(reason: impl Into<String>) -> Self {
        Self::new(JobState::Failed).reason(reason)
    }

    /// The result cannot be known.
    pub fn lost(reason: impl Into<String>) -> Self {
        Self::new(JobState::Lost).reason(reason)
    }

    /// The result cannot be known, since its host died while it ran.
    pub fn host_died() -> Self {
        Self::lost(HOST_DIED)
    }

    /// Something other than this host stopped it on purpose.
    pub fn stopped() -> Self {
        Self::new(JobState::Stopped)
    }

    /// Something other than this host stopped it at its time limit.
    pub fn timed_out() -> Self {
        Self::new(JobState::TimedOut)
    }

    /// A process exited: a success if `code` is 0, otherwise a failure.
    pub fn exited(code: i32) -> Self {
        let state = if code == 0 { JobState::Completed } else { JobState::Failed };
        Self { exit_code: Some(code), ..Self::new(state) }
    }

    /// A signal ended a process, which is a failure.
    pub fn signalled(signal: i32) -> Self {
        Self { signal: Some(signal), ..Self::new(JobState::Failed) }
    }

    /// What the notice quotes, in place of the output's tail. The first MiB is kept.
    pub fn text(mut self, text: impl Into<String>) -> Self {
        self.text = Some(text.into());
        self
    }

    /// Why it ended, where the exit does not say.
    pub fn reason(mut self, reason: impl Into<String>) -> Self {
        self.reason = Some(reason.into());
        self
    }

    /// Names what is left of it and could not be ended, such as processes.
    pub fn survivors(mut self, survivors: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.survivors = survivors.into_iter().map(Into::into).collect();
        self
    }

    /// How long it ran, for a job that ended while no host was watching.
    pub fn duration(mut self, duration: Duration) -> Self {
        self.duration = Some(duration);
        self
    }
}
