//! The `shell` tool.

mod arguments;
pub(crate) mod dialect;
mod environment;
mod exports;
mod keys;
mod log;
mod memory;
mod recovery;
mod terminal;
mod work;
mod wrapper;

use std::{
    collections::BTreeMap, ffi::OsString, io::ErrorKind, path::PathBuf, sync::Arc, time::Duration,
};

use scopetree_host::{
    Activation, Error, ErrorCode, Job, JobContext, Needs, Plugin, Reply, Session, Tool, ToolCall,
    async_trait,
};
use scopetree_process::{Command, Containment, Process, SpawnError, Stdin};
use serde::Deserialize;
use tokio::sync::oneshot;

pub use self::arguments::{ShellArguments, ShellStdin};
use self::{
    environment::Environment,
    memory::{Foreground, Memory, Recording, Start},
    work::{ProcessRunner, ProcessWork},
};

const ID: &str = "shell";
const USAGE: &str = "Calls made together run concurrently, so put steps that depend on each other \
    in one script. For slow work set `background`: the call returns a job id at once. A \
    foreground call that outlasts `wait` goes on in the background too. Call job_wait to wait for \
    such a job's result; do not poll or sleep. Start a server or watcher with `background` and \
    `kind` service, and use job_wait with `until` to see it ready. For prompts, REPLs, editors \
    and pagers, set `stdin` and `background`, and use job_input. Everything that a job starts is \
    stopped with it, and when the session ends.";
/// How long output may stay open after the shell's exit before the job counts as a server.
const BRIEF_WAIT: Duration = Duration::from_millis(250);

/// The `shell` plugin: a tool that runs scripts as jobs, each a supervised process tree.
///
/// Jobs outlive the plugin's activation, and end with their session unless they are detached.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Shell {
    output_limit: Option<u64>,
    env: BTreeMap<String, String>,
    hide_env: Vec<String>,
    pass_env: Vec<String>,
    process_groups: bool,
    #[serde(deserialize_with = "containment_by_name")]
    containment: Option<Containment>,
}

impl Shell {
    /// The plugin with its defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many bytes of a job's output are kept. Default: 64 MiB.
    pub fn output_limit(mut self, bytes: u64) -> Self {
        self.output_limit = Some(bytes);
        self
    }

    /// Sets a variable for every job. A session's `export` and a call's `env` win over it.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Keeps one of the host's variables from jobs, as is done with model providers' keys.
    pub fn hide_env(mut self, name: impl Into<String>) -> Self {
        self.hide_env.push(name.into());
        self
    }

    /// Lets jobs inherit a variable that would be hidden.
    pub fn pass_env(mut self, name: impl Into<String>) -> Self {
        self.pass_env.push(name.into());
        self
    }

    /// Uses [process groups](Containment::ProcessGroup) even where the supervisor could run.
    pub fn process_groups(mut self, process_groups: bool) -> Self {
        self.process_groups = process_groups;
        self
    }

    /// Requires a containment, overriding [`process_groups`](Self::process_groups). If the system
    /// does not allow it, every call fails.
    pub fn containment(mut self, containment: Containment) -> Self {
        self.containment = Some(containment);
        self
    }

    /// The variables of this process that a job starts with: all that are not hidden.
    pub fn inherited_env(&self) -> impl Iterator<Item = (OsString, OsString)> {
        let hidden = move |name: &str| {
            let listed = |names: &[String]| names.iter().any(|listed| listed == name);
            (keys::is_host_key(name) || listed(&self.hide_env)) && !listed(&self.pass_env)
        };
        std::env::vars_os().filter(move |(name, _)| !name.to_str().is_some_and(hidden))
    }

    /// The variables of a job that has no terminal and no session: the inherited ones, defaults
    /// that keep editors and pagers from waiting, and those set with [`env`](Self::env).
    pub fn job_env(&self) -> impl Iterator<Item = (OsString, OsString)> {
        environment::layered(self.inherited_env(), false, as_chosen(&self.env).collect())
            .into_iter()
    }

    fn environment(&self, memory: &Memory, arguments: &ShellArguments) -> Environment {
        let mut chosen: BTreeMap<_, _> = as_chosen(&self.env).collect();
        chosen.extend(memory.lock().env.clone());
        chosen.extend(arguments.env.iter().flat_map(as_chosen));
        environment::layered(self.inherited_env(), arguments.has_terminal(), chosen)
    }

    async fn call(
        self: Arc<Self>,
        call: ToolCall,
        arguments: ShellArguments,
    ) -> anyhow::Result<Reply> {
        let spec = arguments.job_spec()?.runner(ID);
        let memory = call.session().extension::<Memory>();
        memory.restore(call.session()).await?;
        let cwd = directory(call.session(), &memory, arguments.cwd.as_deref())?;
        let start = Start { environment: self.environment(&memory, &arguments), cwd, memory };
        let (arguments, (launched, on_launch)) = (Arc::new(arguments), oneshot::channel());
        let asked = arguments.clone();
        let job = call.start_work(spec, async move |job| {
            let (process, recording) = self.launch(&job, &asked, start).await?;
            let _ = launched.send((process.clone(), recording.clone()));
            let mut work = ProcessWork::new(process, recording);
            if asked.has_terminal() {
                log::mark_as_terminal(&job.dir()?);
                work.emulate_terminal(&job);
            }
            Ok(work)
        });
        let job = job.await?;
        let (process, recording) = on_launch.await?;
        let serving = becomes_a_server(call.session().clone(), job.clone(), process);
        let foreground = Foreground(recording);
        Ok(arguments.reply_or(call, job, serving, move || foreground.end()))
    }

    async fn launch(
        &self,
        job: &JobContext,
        arguments: &ShellArguments,
        start: Start,
    ) -> anyhow::Result<(Process, Option<Arc<Recording>>)> {
        let (dir, script) = (std::path::absolute(job.dir_async().await?)?, &arguments.command);
        let (cwd, environment) = (start.cwd.clone(), start.environment.clone());
        let recorded = dialect::HAS_WRAPPER
            && !arguments.in_background()
            && wrapper::may_change_the_shell(script);
        let recording = recorded.then(|| Arc::new(Recording::new(&dir, start)));
        let mut command = wrapper::command(script, recording.as_deref().map(Recording::file))
            .envs(environment)
            .env("PWD", &cwd)
            .current_dir(cwd)
            .log_dir(dir)
            .output_limit(self.output_limit.unwrap_or(Command::DEFAULT_OUTPUT_LIMIT))
            .detached(arguments.detached == Some(true))
            .stdin(match arguments.stdin.unwrap_or_default() {
                ShellStdin::Null => Stdin::Null,
                ShellStdin::Pipe => Stdin::Pipe,
                ShellStdin::Pty => Stdin::Pty,
            });
        let in_groups = self.process_groups.then_some(Containment::ProcessGroup);
        if let Some(containment) = self.containment.or(in_groups) {
            command = command.containment(containment);
        }
        Ok((command.spawn(job.scope()).await.map_err(refusal)?, recording))
    }
}

#[async_trait]
impl Plugin for Shell {
    fn id(&self) -> &str {
        ID
    }

    fn revision(&self) -> String {
        format!("{self:?}")
    }

    fn needs(&self) -> Option<Needs> {
        Some(Needs::nothing())
    }

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        let shell = Arc::new(self.clone());
        let description = format!("{} {USAGE}", dialect::introduction());
        plugin
            .tool(Tool::new(ID, description, move |call, arguments| shell.call(call, arguments)))?;
        plugin.runner(ID, ProcessRunner)?;
        Ok(())
    }
}

fn as_chosen(env: &BTreeMap<String, String>) -> impl Iterator<Item = (OsString, Option<OsString>)> {
    env.iter().map(|(name, value)| (name.into(), Some(value.into())))
}

/// Where the session's last `cd` went, if it has made one and that is still there.
pub(crate) async fn moved_to(session: &Session) -> Result<Option<PathBuf>, Error> {
    let memory = session.extension::<Memory>();
    memory.restore(session).await?;
    Ok(memory.lock().cwd.clone().filter(|cwd| cwd.is_dir()))
}

/// Where a call runs: its `cwd`, taken from where the session's last `cd` went.
fn directory(session: &Session, memory: &Memory, asked: Option<&str>) -> Result<PathBuf, Error> {
    let mut changes = memory.lock();
    let current = changes.cwd.as_deref().unwrap_or(session.cwd());
    let asked = asked.filter(|asked| !asked.is_empty());
    let cwd = asked.map_or_else(|| current.to_owned(), |asked| current.join(asked));
    // No `cd` could ever run again. Running elsewhere unasked would be worse than one refusal.
    if asked.is_none() && !cwd.is_dir() && changes.cwd.take().is_some() {
        let (gone, home) = (cwd.display(), session.cwd().display());
        let message = format!("the current directory {gone} is gone; later calls run in {home}");
        return Err(Error::new(ErrorCode::CwdNotFound, message));
    }
    Ok(cwd)
}

/// Resolves if the shell exits and something that it started keeps the output open.
async fn becomes_a_server(session: Session, job: Job, process: Process) {
    let _ = process.wait().await;
    if tokio::time::timeout(BRIEF_WAIT, process.wait_finished()).await.is_ok()
        || process.status().stopped
    {
        return std::future::pending().await;
    }
    session.make_service(&job).await;
}

fn containment_by_name<'de, D: serde::Deserializer<'de>>(
    name: D,
) -> Result<Option<Containment>, D::Error> {
    String::deserialize(name)?.parse().map(Some).map_err(serde::de::Error::custom)
}

fn refusal(error: SpawnError) -> Error {
    // ENFILE and EMFILE have no kind of their own, and the same numbers on every Unix.
    let is_shortage = |error: &std::io::Error| {
        matches!(error.raw_os_error(), Some(23 | 24))
            || matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::WouldBlock)
    };
    let code = match &error {
        SpawnError::Invalid(_) => ErrorCode::InvalidArgument,
        SpawnError::Directory { .. } => ErrorCode::CwdNotFound,
        SpawnError::Unsupported(_) => ErrorCode::Unsupported,
        SpawnError::Closed => ErrorCode::Closed,
        SpawnError::Launch { error, .. } | SpawnError::Log { error, .. } if is_shortage(error) => {
            ErrorCode::LimitReached
        }
        SpawnError::Launch { error, .. } if error.kind() == ErrorKind::ArgumentListTooLong => {
            ErrorCode::InvalidArgument
        }
        _ => ErrorCode::Failed,
    };
    Error::new(code, error)
}
