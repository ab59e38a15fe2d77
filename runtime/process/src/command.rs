//! Describes a process before it starts.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fmt, fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use scopetree::Scope;

use crate::{Containment, Process, output::Dir, sys};

/// What a process reads from. It is never the host's own stdin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stdin {
    /// Nothing: a read gives the end of the file.
    #[default]
    Null,
    /// A pipe, written through [`Process::take_stdin`].
    Pipe,
    /// A new terminal of 40 rows and 120 columns, which also takes the output and echoes input.
    /// Not on Windows.
    Pty,
}

/// Why a process did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SpawnError {
    /// The command asks for something that cannot be, such as an argument with a NUL byte.
    #[error("{0}")]
    Invalid(String),
    /// The working directory is missing, or is not a directory.
    #[error("cannot work in {}: {error}", .path.display())]
    #[non_exhaustive]
    Directory {
        /// The directory.
        path: PathBuf,
        /// What the OS said.
        error: io::Error,
    },
    /// The log could not be created.
    #[error("cannot create a log in {}: {error}", .path.display())]
    #[non_exhaustive]
    Log {
        /// The log's directory.
        path: PathBuf,
        /// What the OS said.
        error: io::Error,
    },
    /// The program is missing or cannot be run, or the system has no descriptor or process to spare.
    #[error("cannot start {program}: {error}")]
    #[non_exhaustive]
    Launch {
        /// The program.
        program: String,
        /// What the OS said.
        error: io::Error,
    },
    /// This system, or this containment, cannot do it.
    #[error("{0}")]
    Unsupported(String),
    /// The scope is closing, so nothing was left running.
    #[error("cannot start a process in a scope that is closing")]
    Closed,
}

#[derive(Clone, Debug)]
pub(crate) enum Target {
    Program(OsString),
    Script(String),
}

/// A program or shell script to run.
///
/// It gets an OS session of its own, no controlling terminal, default signal handling, and by
/// default this process's environment and working directory.
#[derive(Clone)]
#[must_use = "a command does nothing until it is spawned"]
pub struct Command {
    pub(crate) name: String,
    pub(crate) target: Target,
    pub(crate) args: Vec<OsString>,
    pub(crate) cwd: PathBuf,
    /// Changes to the environment. `None` removes a variable.
    env: BTreeMap<OsString, Option<OsString>>,
    inherit_env: bool,
    pub(crate) stdin: Stdin,
    pub(crate) stdout_piped: bool,
    log_dir: Option<PathBuf>,
    pub(crate) output_limit: u64,
    pub(crate) grace: Duration,
    pub(crate) containment: Option<Containment>,
    pub(crate) detached: bool,
}

/// Leaves out the arguments and the environment, which may hold secrets.
impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Command").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Command {
    /// How much output is kept unless [`output_limit`](Self::output_limit) says otherwise.
    pub const DEFAULT_OUTPUT_LIMIT: u64 = 64 * 1024 * 1024;
    /// The time between TERM and KILL unless [`grace`](Self::grace) says otherwise.
    pub const DEFAULT_GRACE: Duration = Duration::from_secs(3);

    /// Runs a program. A bare name is looked up in the command's `PATH`, or in the system's usual
    /// directories if that is empty.
    pub fn new(program: impl Into<OsString>) -> Self {
        let program = program.into();
        let name = Path::new(&program).file_name().unwrap_or(&program).display().to_string();
        Self::with_target(name, Target::Program(program))
    }

    /// Runs a script of any size, unchanged, in `bash`, or in `sh` where there is none. The shell
    /// is found whatever `PATH` says. Arguments become `$1` and so on.
    ///
    /// On Windows it runs in Git's bash, else in PowerShell, else as a batch file in `cmd`.
    pub fn shell(script: impl Into<String>) -> Self {
        Self::with_target("shell".to_owned(), Target::Script(script.into()))
    }

    /// The shell that [`shell`](Self::shell) uses on this machine: `bash`, `sh`, `powershell` or
    /// `cmd`.
    pub fn shell_name() -> &'static str {
        sys::shell_name()
    }

    fn with_target(name: String, target: Target) -> Self {
        Self {
            name,
            target,
            args: Vec::new(),
            cwd: PathBuf::from("."),
            env: BTreeMap::new(),
            inherit_env: true,
            stdin: Stdin::Null,
            stdout_piped: false,
            log_dir: None,
            output_limit: Self::DEFAULT_OUTPUT_LIMIT,
            grace: Self::DEFAULT_GRACE,
            containment: None,
            detached: false,
        }
    }

    /// Names the process in the scope tree. The default is the program's name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Adds an argument.
    pub fn arg(self, arg: impl Into<OsString>) -> Self {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets the working directory.
    pub fn current_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.cwd = dir.into();
        self
    }

    /// Sets an environment variable.
    pub fn env(self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.envs([(name, value)])
    }

    /// Sets environment variables.
    pub fn envs(
        mut self,
        vars: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Self {
        for (name, value) in vars {
            set_variable(&mut self.env, name.into(), Some(Some(value.into())));
        }
        self
    }

    /// Removes an environment variable, inherited or set.
    pub fn env_remove(mut self, name: impl Into<OsString>) -> Self {
        set_variable(&mut self.env, name.into(), Some(None));
        self
    }

    /// Inherits no environment variables, and forgets those set so far.
    pub fn env_clear(mut self) -> Self {
        self.env.clear();
        self.inherit_env = false;
        self
    }

    /// Chooses what the process reads from.
    pub fn stdin(mut self, stdin: Stdin) -> Self {
        self.stdin = stdin;
        self
    }

    /// Hands stdout to [`Process::take_stdout`], untouched, and captures only stderr. For a child
    /// that speaks a protocol. It waits while its stdout is not read.
    pub fn pipe_stdout(mut self) -> Self {
        self.stdout_piped = true;
        self
    }

    /// Keeps the log in this directory, where [`Output::open`](crate::Output::open) and
    /// [`Process::attach`] find it. It is created if need be, must not hold an earlier log, and is
    /// yours to delete. The default is a temporary directory, deleted with the last handle.
    pub fn log_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.log_dir = Some(dir.into());
        self
    }

    /// Caps the log. Past the cap, half of it keeps the output's start, and between three eighths
    /// and a half keeps its end. A cap below 1 KiB is raised to that.
    pub fn output_limit(mut self, bytes: u64) -> Self {
        self.output_limit = bytes.max(1024);
        self
    }

    /// Sets the time between TERM and KILL when the scope closes.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// Requires a containment: if the system does not allow it, the spawn fails with
    /// [`SpawnError::Unsupported`]. The default is the strongest one that does not restrict the
    /// process.
    pub fn containment(mut self, containment: Containment) -> Self {
        self.containment = Some(containment);
        self
    }

    /// Lets the process outlive its scope and this host: only [`Process::stop`] ends it. It needs
    /// the supervisor and a [`log_dir`](Self::log_dir), from which [`Process::attach`] gets its
    /// output and true exit later.
    pub fn detached(mut self, detached: bool) -> Self {
        self.detached = detached;
        self
    }

    /// Starts the process in a child of `scope`, which goes away once the tree is empty.
    ///
    /// If this future is dropped, a process that has started still belongs to the scope.
    pub async fn spawn(&self, scope: &Scope) -> Result<Process, SpawnError> {
        Process::spawn(self, scope).await
    }

    pub(crate) fn environment(&self) -> Result<BTreeMap<OsString, OsString>, SpawnError> {
        let mut vars = BTreeMap::new();
        if self.inherit_env {
            vars.extend(std::env::vars_os());
        }
        for (name, value) in &self.env {
            // Windows keeps each drive's directory in a variable such as `=C:`.
            let checked = name.as_encoded_bytes().iter().skip(usize::from(cfg!(windows)));
            if value.is_some() && (name.is_empty() || checked.copied().any(|byte| byte == b'=')) {
                let message = format!("{name:?} cannot name an environment variable");
                return Err(SpawnError::Invalid(message));
            }
            set_variable(&mut vars, name.clone(), value.clone());
        }
        Ok(vars)
    }

    pub(crate) fn create_log_dir(&self) -> Result<Dir, SpawnError> {
        let (mut named, mut temporary) = (fs::DirBuilder::new(), tempfile::Builder::new());
        #[cfg(unix)]
        {
            use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
            named.mode(0o700);
            temporary.permissions(fs::Permissions::from_mode(0o700));
        }
        let created = match &self.log_dir {
            Some(dir) => std::path::absolute(dir)
                .and_then(|dir| named.recursive(true).create(&dir).map(|()| Dir::Kept(dir))),
            None if self.detached => {
                return Err(SpawnError::Invalid("a detached process needs a log_dir".to_owned()));
            }
            None => temporary.prefix("scopetree-").tempdir().map(Dir::Temporary),
        };
        let path = || self.log_dir.clone().unwrap_or_else(std::env::temp_dir);
        created.map_err(|error| SpawnError::Log { path: path(), error })
    }

    /// The error for a containment that was asked for and cannot be had.
    pub(crate) fn refusal(&self, reason: impl fmt::Display) -> SpawnError {
        let name = self.containment.map_or("default", |asked| asked.mode().name());
        SpawnError::Unsupported(format!("the {name} containment is not available here: {reason}"))
    }

    pub(crate) fn launch_error(&self, error: impl Into<io::Error>) -> SpawnError {
        let program = match &self.target {
            Target::Program(program) => program.display().to_string(),
            Target::Script(_) => "the shell".to_owned(),
        };
        SpawnError::Launch { program, error: error.into() }
    }
}

/// Sets or removes a variable. Windows ignores the case of their names.
fn set_variable<T>(vars: &mut BTreeMap<OsString, T>, name: OsString, value: Option<T>) {
    if cfg!(windows) {
        vars.retain(|other, _| !other.eq_ignore_ascii_case(&name));
    }
    match value {
        Some(value) => vars.insert(name, value),
        None => vars.remove(&name),
    };
}
