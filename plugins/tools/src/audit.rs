use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use scopetree_host::util::escape_json;
use scopetree_host::{
    Activation, Decision, Needs, Plugin, ToolCall, ToolResult, ToolUse, async_trait,
};
use serde::Deserialize;
use serde_json::json;

/// The `audit` plugin: appends every tool call to a JSON Lines file, which only its owner can read.
///
/// A line has `time`, `session`, `call`, `tool` and `input`. It is written before the tool runs, so
/// a crash hides no call, and a call that cannot be recorded is refused. For the same reason the
/// plugin is a guard. A line shows that a call was asked for: a later plugin or the approver may
/// still refuse it. One that an earlier plugin refuses is recorded too, with its `error`. One
/// that a later plugin rewrites gets a second line, with the final `input`.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Audit {
    path: PathBuf,
}

impl Audit {
    /// Appends to `path`, which is made if need be. A relative one starts at the location.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    /// The file, as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

#[async_trait]
impl Plugin for Audit {
    fn id(&self) -> &str {
        "audit"
    }

    fn is_guard(&self) -> bool {
        true
    }

    fn revision(&self) -> String {
        format!("{self:?}")
    }

    fn needs(&self) -> Option<Needs> {
        Some(Needs::nothing())
    }

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        let log = Log(plugin.location().cwd().join(&self.path).into());
        log.append(String::new()).await?;
        let late = log.clone();
        plugin.before_call(async move |call: ToolCall, request: ToolUse| {
            if !Recorded::has(&call, &request) {
                log.append(line(&call, &request, None)).await?;
                Recorded::mark(&call, request);
            }
            Ok(Decision::Allow)
        })?;
        plugin.check_rewrites()?;
        plugin.after_call(async move |call: ToolCall, request: ToolUse, result: ToolResult| {
            if Recorded::unmark(&call) {
                return Ok(());
            }
            late.append(line(&call, &request, Some(&result))).await
        })?;
        Ok(())
    }
}

/// A session's calls that have their line and have not ended. A call may span a rebuild.
#[derive(Default)]
struct Recorded(Mutex<HashMap<String, ToolUse>>);

impl Recorded {
    fn with<T>(call: &ToolCall, act: impl FnOnce(&mut HashMap<String, ToolUse>) -> T) -> T {
        let recorded = call.session().extension::<Self>();
        act(&mut recorded.0.lock())
    }

    fn has(call: &ToolCall, request: &ToolUse) -> bool {
        Self::with(call, |calls| calls.get(call.id()) == Some(request))
    }

    fn mark(call: &ToolCall, request: ToolUse) {
        Self::with(call, |calls| calls.insert(call.id().into(), request));
    }

    fn unmark(call: &ToolCall) -> bool {
        Self::with(call, |calls| calls.remove(call.id()).is_some())
    }
}

fn line(call: &ToolCall, request: &ToolUse, result: Option<&ToolResult>) -> String {
    let mut line = json!({
        "time": jiff::Timestamp::now(),
        "session": call.session().id(),
        "call": request.id,
        "tool": request.tool,
        "input": request.input,
    });
    if let Some(result) = result.filter(|result| result.is_error) {
        line["error"] = result.output["error"].clone();
    }
    escape_json(&line.to_string()) + "\n"
}

/// Opened for each line, so that the file can be rotated.
#[derive(Clone)]
struct Log(Arc<Path>);

impl Log {
    async fn append(&self, line: String) -> anyhow::Result<()> {
        let log = self.clone();
        let written = tokio::task::spawn_blocking(move || log.write(line));
        written.await?.with_context(|| format!("cannot write to {}", self.0.display()))
    }

    fn write(&self, mut line: String) -> io::Result<()> {
        let mut file = self.open()?;
        // Another writer's unfinished line would look torn. Some file systems have no locks.
        let _ = file.lock();
        if !line.is_empty() && self.is_torn().unwrap_or(false) {
            line.insert(0, '\n');
        }
        // One write, so that the lines of parallel calls and other hosts do not mix.
        file.write_all(line.as_bytes())
    }

    /// Whether the last line was cut short, as by a full disk.
    fn is_torn(&self) -> io::Result<bool> {
        // Opening a pipe to read would take its reader's place.
        if !self.0.is_file() {
            return Ok(false);
        }
        let (mut file, mut last) = (File::open(&self.0)?, [0]);
        file.seek(SeekFrom::End(-1))?;
        file.read_exact(&mut last)?;
        Ok(last != *b"\n")
    }

    fn open(&self) -> io::Result<File> {
        if let Some(dir) = self.0.parent() {
            std::fs::create_dir_all(dir)?;
        }
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options.create(true).append(true).open(&self.0)
    }
}
