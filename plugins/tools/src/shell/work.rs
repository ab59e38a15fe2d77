//! A process tree as the host's kind of job.

use std::{
    io,
    path::Path,
    sync::{Arc, Weak},
    time::Duration,
};

use scopetree_host::{
    Ending, Error, JobContext, Output, ProcessInfo, Progress, Recovered, Runner, Work, async_trait,
    store::JobRecord,
};
use scopetree_process::{InputPipe, Process, Status};
use tokio::{io::AsyncWriteExt, sync::Mutex};

use super::{log::Log, memory::Recording, recovery, terminal::Terminal};

/// How long a job may leave its input unread before a write gives up.
const WRITE_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct ProcessWork {
    process: Process,
    stdin: Option<Arc<Mutex<InputPipe>>>,
    terminal: Weak<Terminal>,
    recording: Option<Arc<Recording>>,
}

impl ProcessWork {
    pub(super) fn new(process: Process, recording: Option<Arc<Recording>>) -> Self {
        let stdin = process.take_stdin().map(|stdin| Arc::new(Mutex::new(stdin)));
        Self { stdin, terminal: Weak::new(), process, recording }
    }

    /// Plays the terminal's part for as long as the job writes to it.
    pub(super) fn emulate_terminal(&mut self, job: &JobContext) {
        let terminal = Arc::new(Terminal::new(self.process.output().clone(), self.stdin.clone()));
        self.terminal = Arc::downgrade(&terminal);
        job.scope().fork("terminal", async move |_| {
            terminal.follow().await;
            Ok(())
        });
    }
}

pub(super) fn ending(status: &Status) -> Ending {
    let mut ending = match (status.exit_code(), status.signal()) {
        _ if status.supervisor_lost && status.duration.is_none() => Ending::lost(
            "its supervisor was killed, so its result is unknown; what could still be found of it \
             was ended, and it was not run again",
        ),
        _ if status.stopped => Ending::stopped(),
        (Some(code), _) => Ending::exited(code),
        (_, Some(signal)) => Ending::signalled(signal),
        (None, None) => Ending::lost("its exit is unknown"),
    };
    if let Some(error) = status.capture_error.as_ref().filter(|_| !status.supervisor_lost) {
        ending = ending.reason(format!("some of its output could not be kept: {error}"));
    }
    match status.duration {
        Some(duration) => ending.duration(duration),
        None => ending,
    }
}

#[async_trait]
impl Work for ProcessWork {
    async fn wait(&self) -> Ending {
        self.process.wait_finished().await;
        if let Some(recording) = &self.recording {
            recording.collect();
        }
        recovery::last_ending(&self.process).await
    }

    async fn stop(&self, grace: Duration) -> Vec<String> {
        match self.process.stop(grace).await {
            Ok(_) => Vec::new(),
            Err(error) if error.survivors.is_empty() => vec![error.to_string()],
            Err(error) => error.survivors.iter().map(ToString::to_string).collect(),
        }
    }

    async fn drained(&self) {
        self.process.wait_empty().await;
    }

    fn progress(&self) -> Progress {
        let (status, mut progress) = (self.process.status(), Progress::default());
        (progress.exit_code, progress.signal) = (status.exit_code(), status.signal());
        progress.live_processes = self.process.members().len();
        progress.containment = Some(self.process.containment().to_string());
        progress
    }

    fn processes(&self) -> Vec<ProcessInfo> {
        let members = self.process.members().into_iter();
        members.map(|member| ProcessInfo::new(member.pid, member.name)).collect()
    }

    fn output(&self) -> Option<Arc<dyn Output>> {
        Some(Arc::new(Log {
            output: self.process.output().clone(),
            terminal: self.terminal.clone(),
        }))
    }

    async fn write(&self, text: &str, eof: bool) -> anyhow::Result<()> {
        let Some(stdin) = &self.stdin else {
            let message =
                "this job's stdin is not open here; start one with stdin \"pipe\" or \"pty\"";
            return Err(Error::invalid(message).into());
        };
        let (mut stdin, mut sent) = (stdin.lock().await, 0);
        let failure = loop {
            let step = async {
                match &text.as_bytes()[sent..] {
                    [] if eof => stdin.shutdown().await.map(|()| 0),
                    [] => Ok(0),
                    rest => stdin.write(rest).await,
                }
            };
            match tokio::time::timeout(WRITE_PATIENCE, step).await {
                Ok(Ok(0)) => return Ok(()),
                Ok(Ok(count)) => sent += count,
                Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => {
                    break error.to_string();
                }
                Ok(Err(_)) => break "the job's stdin is closed".to_owned(),
                Err(_) => break "the job is not reading its stdin".to_owned(),
            }
        };
        Err(Error::invalid(format!("{failure}; {sent} of {} bytes were sent", text.len())).into())
    }
}

/// Finds a shell job again from its directory.
pub(super) struct ProcessRunner;

#[async_trait]
impl Runner for ProcessRunner {
    async fn output(&self, _: &JobRecord, dir: &Path) -> anyhow::Result<Option<Arc<dyn Output>>> {
        let output = scopetree_process::Output::open(std::path::absolute(dir)?);
        let is_kept = tokio::fs::metadata(output.path()).await.is_ok();
        Ok(is_kept.then(|| Arc::new(Log { output, terminal: Weak::new() }) as _))
    }

    async fn recover(&self, _: &JobRecord, job: JobContext) -> anyhow::Result<Recovered> {
        let process = Process::attach(job.scope(), job.dir_async().await?).await?;
        let status = process.status();
        Ok(match status.tree_empty || status.supervisor_lost {
            true => Recovered::Ended(recovery::last_ending(&process).await),
            false => Recovered::Running(Arc::new(ProcessWork::new(process, None))),
        })
    }

    async fn clean_up(
        &self,
        _: &JobRecord,
        dir: &Path,
        scope: &scopetree::Scope,
    ) -> anyhow::Result<Option<Ending>> {
        recovery::clean_up(scope, dir).await
    }

    async fn leftovers(
        &self,
        _: &JobRecord,
        dir: &Path,
        scope: &scopetree::Scope,
    ) -> anyhow::Result<Option<Arc<dyn Work>>> {
        let process = Process::attach(scope, std::path::absolute(dir)?).await?;
        let status = process.status();
        // Without its supervisor no tree is known to be empty, but the attach has ended all it could.
        let is_gone = status.tree_empty || (status.supervisor_lost && process.members().is_empty());
        Ok((!is_gone).then(|| Arc::new(ProcessWork::new(process, None)) as _))
    }
}
