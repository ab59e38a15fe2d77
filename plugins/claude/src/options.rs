//! The backend's settings, and the command line that they make.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use scopetree_host::{Backend, Link, async_trait};
use scopetree_process::{Command, Stdin};
use serde_json::{Map, Value, json};

const PROTOCOL: [&str; 6] =
    ["-p", "--input-format", "stream-json", "--output-format", "stream-json", "--verbose"];

/// A [`Backend`] that runs the Claude Code CLI: one process per session, in the session's
/// directory.
///
/// The process starts with the first prompt, and inherits this process's environment, including
/// keys. After it has been stopped, or when the session is resumed, a new one continues the same
/// conversation.
#[derive(Clone)]
#[must_use]
pub struct ClaudeCode {
    program: PathBuf,
    args: Vec<OsString>,
    flags: Vec<(&'static str, String)>,
    mcp_servers: Map<String, Value>,
    env: Vec<(OsString, OsString)>,
    inherit_env: bool,
    resume: Option<String>,
    pub(crate) all_messages: bool,
    pub(crate) allows_bare_mode: bool,
    pub(crate) shares_tools: bool,
    pub(crate) quiet_time: Duration,
    pub(crate) startup_limit: Duration,
    pub(crate) line_limit: usize,
}

impl ClaudeCode {
    /// Runs `program`. A bare name is looked up in `PATH`; a relative path starts from this
    /// process's working directory, not from the session's.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        Self {
            program: program.into(),
            args: Vec::new(),
            flags: Vec::new(),
            mcp_servers: Map::new(),
            env: Vec::new(),
            inherit_env: true,
            resume: None,
            all_messages: false,
            allows_bare_mode: false,
            shares_tools: false,
            quiet_time: Duration::from_secs(2),
            startup_limit: Duration::from_secs(60),
            line_limit: 64 << 20,
        }
    }

    /// Chooses the model, by alias or full name.
    pub fn model(self, model: impl Into<String>) -> Self {
        self.flag("--model", model.into())
    }

    /// Tools or rules, such as `Bash(git log *)`, that need no approval. Hooks still see the calls.
    /// Replaces an earlier list.
    pub fn allowed_tools(self, tools: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.flag("--allowedTools", comma_separated(tools))
    }

    /// Tools or rules that the CLI refuses. Replaces an earlier list.
    pub fn disallowed_tools(self, tools: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.flag("--disallowedTools", comma_separated(tools))
    }

    /// One of the CLI's permission modes, such as `acceptEdits` or `plan`. Default: `default`, in
    /// which what is not allowed goes to the session's approver.
    pub fn permission_mode(self, mode: impl Into<String>) -> Self {
        self.flag("--permission-mode", mode.into())
    }

    /// The model calls in one turn, after which the CLI ends that turn with an error.
    pub fn max_turns(self, max_turns: u32) -> Self {
        self.flag("--max-turns", max_turns.to_string())
    }

    /// Replaces the CLI's system prompt.
    pub fn system_prompt(self, text: impl Into<String>) -> Self {
        self.flag("--system-prompt", text.into())
    }

    /// Adds to the CLI's system prompt. The plugins' instructions follow it.
    pub fn append_system_prompt(self, text: impl Into<String>) -> Self {
        self.flag("--append-system-prompt", text.into())
    }

    /// Adds an MCP server. `config` is an entry of `mcpServers`, as in an `.mcp.json` file.
    ///
    /// It goes on the command line, which other users can read: write `${NAME}` for a secret, and
    /// set that with [`env`](Self::env).
    pub fn mcp_server(mut self, name: impl Into<String>, config: Value) -> Self {
        self.mcp_servers.insert(name.into(), config);
        self
    }

    /// Starts from a conversation that the CLI has stored, by the CLI's own session id.
    ///
    /// A session that is [resumed](scopetree_host::Location::resume) does not need this.
    pub fn resume(mut self, claude_session: impl Into<String>) -> Self {
        self.resume = Some(claude_session.into());
        self
    }

    /// Adds arguments. They come first, so the program may be a launcher such as `npx`.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Inherits no environment variables, and forgets those set so far.
    pub fn env_clear(mut self) -> Self {
        self.env.clear();
        self.inherit_env = false;
        self
    }

    /// Also shows as an [`Event::Backend`](scopetree_host::Event::Backend) each message that
    /// has become text and tool events, for the fields that those leave out.
    pub fn all_messages(mut self) -> Self {
        self.all_messages = true;
        self
    }

    /// Offers the CLI the host's tools too, as `mcp__scopetree__NAME`.
    ///
    /// Hooks and the approver see such a call once, under the tool's own name. Its jobs are the
    /// session's: they hold a query, and their notices go to the main agent.
    pub fn share_tools(mut self) -> Self {
        self.shares_tools = true;
        self
    }

    /// In the CLI's bare mode (`--bare`, `CLAUDE_CODE_SIMPLE`), lets its own rules allow calls that
    /// the plugins' hooks then never see. This lasts until a plugin next starts. Pass whatever the
    /// current hooks deny to [`disallowed_tools`](Self::disallowed_tools).
    ///
    /// In bare mode the CLI calls no hooks. So by default, if a plugin has a `before_call` hook,
    /// the CLI is made to ask about every call. A call that it would have allowed by a pattern,
    /// such as `Bash(git log *)`, then needs the approver.
    pub fn allow_bare_mode(mut self) -> Self {
        self.allows_bare_mode = true;
        self
    }

    /// With a CLI that sends no state events, how long no turn must begin for an answer to be
    /// final. Default: 2 seconds.
    pub fn quiet_time(mut self, quiet_time: Duration) -> Self {
        self.quiet_time = quiet_time;
        self
    }

    /// How long the program may take to send its first message. Default: 60 seconds.
    pub fn startup_limit(mut self, limit: Duration) -> Self {
        self.startup_limit = limit;
        self
    }

    /// The longest line to accept. A longer one ends the backend with an error. Default: 64 MiB.
    pub fn line_limit(mut self, bytes: usize) -> Self {
        self.line_limit = bytes;
        self
    }

    fn flag(mut self, name: &'static str, value: String) -> Self {
        self.flags.retain(|(earlier, _)| *earlier != name);
        self.flags.push((name, value));
        self
    }

    /// Whether the arguments or the environment ask for bare mode. Its settings may do so too.
    pub(crate) fn asks_for_bare_mode(&self) -> bool {
        const VARIABLE: &str = "CLAUDE_CODE_SIMPLE";
        let set =
            self.env.iter().rfind(|(name, _)| name == VARIABLE).map(|(_, value)| value.clone());
        let value = set.or_else(|| std::env::var_os(VARIABLE).filter(|_| self.inherit_env));
        let is_on = |value: OsString| {
            ["1", "true", "yes", "on"].iter().any(|on| value.eq_ignore_ascii_case(on))
        };
        has(&self.args, "--bare") || value.is_some_and(is_on)
    }

    /// What the command line adds to the system prompt.
    pub(crate) async fn appended_prompt(&self, cwd: &Path) -> anyhow::Result<Option<String>> {
        let args = self.arguments(None);
        let Some(file) = value_of(&args, "--append-system-prompt-file") else {
            return Ok(value_of(&args, "--append-system-prompt"));
        };
        let path = cwd.join(&file);
        let read = tokio::task::spawn_blocking(|| std::fs::read(path)).await?;
        let bytes = read.with_context(|| format!("cannot read {file}"))?;
        Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// The command for a session that has got as far as the CLI's session `stored`, if any.
    pub(crate) fn command(&self, cwd: &Path, stored: Option<&str>) -> std::io::Result<Command> {
        let program = match self.program.components().count() {
            0 | 1 => self.program.clone(),
            _ => std::path::absolute(&self.program)?,
        };
        let mut command = Command::new(program).name("claude").current_dir(cwd);
        if !self.inherit_env {
            command = command.env_clear();
        }
        Ok(command
            .args(self.arguments(stored))
            .envs(self.env.clone())
            .env("CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS", "1")
            .stdin(Stdin::Pipe)
            .pipe_stdout()
            .output_limit(1 << 20))
    }

    fn arguments(&self, stored: Option<&str>) -> Vec<OsString> {
        let mut args = self.args.clone();
        if stored.is_some() {
            drop_session_id(&mut args);
        }
        args.extend(PROTOCOL.map(OsString::from));
        let servers = json!({ "mcpServers": self.mcp_servers }).to_string();
        let flags = (self.flags.iter().map(|(name, value)| (*name, value.as_str())))
            .chain((!self.mcp_servers.is_empty()).then_some(("--mcp-config", &*servers)))
            .chain(stored.or(self.resume.as_deref()).map(|id| ("--resume", id)));
        for (name, value) in flags {
            push_flag(&mut args, name, value);
        }
        if !has(&args, "--permission-mode") && !has(&args, "--dangerously-skip-permissions") {
            push_flag(&mut args, "--permission-mode", "default");
        }
        if !has(&args, "--permission-prompt-tool") {
            push_flag(&mut args, "--permission-prompt-tool", "stdio");
        }
        args
    }
}

#[async_trait]
impl Backend for ClaudeCode {
    async fn run(&self, link: Link) -> anyhow::Result<()> {
        crate::translate::serve(self, link).await
    }

    fn reads_images(&self) -> bool {
        true
    }
}

/// Leaves out the arguments and the environment, which may hold secrets.
impl std::fmt::Debug for ClaudeCode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ClaudeCode").field("program", &self.program).finish_non_exhaustive()
    }
}

fn comma_separated(items: impl IntoIterator<Item = impl Into<String>>) -> String {
    items.into_iter().map(Into::into).collect::<Vec<_>>().join(",")
}

fn push_flag(args: &mut Vec<OsString>, name: &str, value: &str) {
    if value.starts_with('-') {
        // On its own, it would be read as another flag.
        args.push(format!("{name}={value}").into());
    } else {
        args.extend([name.into(), value.into()]);
    }
}

fn is_flag(arg: &OsString, name: &str) -> bool {
    arg.to_str().is_some_and(|arg| arg.split('=').next() == Some(name))
}

fn has(args: &[OsString], name: &str) -> bool {
    args.iter().any(|arg| is_flag(arg, name))
}

/// The value that a flag was last given.
fn value_of(args: &[OsString], name: &str) -> Option<String> {
    let at = args.iter().rposition(|arg| is_flag(arg, name))?;
    match args[at].to_str()?.split_once('=') {
        Some((_, value)) => Some(value.to_owned()),
        None => Some(args.get(at + 1)?.to_string_lossy().into_owned()),
    }
}

/// The CLI refuses to resume a conversation while it is told to give a new one that id.
fn drop_session_id(args: &mut Vec<OsString>) {
    if let Some(at) = args.iter().position(|arg| is_flag(arg, "--session-id")) {
        let length = if args[at] == "--session-id" { 2 } else { 1 };
        args.drain(at..args.len().min(at + length));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(claude: &ClaudeCode, stored: Option<&str>) -> String {
        let args = claude.arguments(stored).join(" ".as_ref());
        args.to_string_lossy().replace(&PROTOCOL.join(" "), "PROTOCOL")
    }

    #[test]
    fn a_value_is_never_read_as_a_flag() {
        let claude = ClaudeCode::new("claude").resume("--dangerously-skip-permissions");
        assert_eq!(
            line(&claude, None),
            "PROTOCOL --resume=--dangerously-skip-permissions --permission-mode default \
             --permission-prompt-tool stdio"
        );
    }

    #[test]
    fn the_callers_permission_flags_replace_the_defaults() {
        let args = ["--permission-mode=plan", "--permission-prompt-tool", "mcp__gate__ask"];
        assert_eq!(line(&ClaudeCode::new("claude").args(args), None), args.join(" ") + " PROTOCOL");
    }

    #[test]
    fn the_stored_conversation_wins_over_the_first_one() {
        let claude = ClaudeCode::new("claude").args(["--session-id", "a", "--bare"]).resume("b");
        assert!(line(&claude, Some("c")).starts_with("--bare PROTOCOL --resume c --permission"));
    }
}
