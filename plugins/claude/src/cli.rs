//! The CLI's process: its start, its output and its end.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use scopetree::Scope;
use scopetree_process::{Command, OutputPipe, Process};
use serde_json::json;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::timeout;

use crate::input::Input;
use crate::lines::{Line, Lines};

/// For the CLI to store its transcript and leave, before its tree gets TERM.
const FAREWELL: Duration = Duration::from_secs(1);
/// For an exit and the end of the output, which come in either order, to meet.
const STRAGGLE: Duration = Duration::from_millis(500);
/// For a program whose output has ended to exit.
const EXIT: Duration = Duration::from_secs(3);
const STDERR_BYTES: usize = 2048;

pub(crate) struct Cli {
    pub(crate) input: Input,
    process: Process,
    /// The finalizer takes over when this is dropped.
    lines: OwnedMutexGuard<Lines<OutputPipe>>,
}

impl Cli {
    /// Closing `scope` asks the CLI to end, and then stops whatever is left of its tree.
    pub(crate) async fn start(
        scope: &Scope,
        command: Command,
        line_limit: usize,
    ) -> anyhow::Result<Self> {
        let process = command.spawn(scope).await?;
        let pipes = process.take_stdin().zip(process.take_stdout());
        let (stdin, stdout) = pipes.context("Claude Code was started without its pipes")?;
        let input = Input::open(scope, stdin);
        let lines = Arc::new(Mutex::new(Lines::new(stdout, line_limit)));
        let cli = Self {
            input: input.clone(),
            process: process.clone(),
            lines: lines.clone().lock_owned().await,
        };

        let leader = process.clone();
        scope.fork("sweep", async move |_| {
            // What the CLI leaves behind may hold its stdout, which would then never end.
            let _ = leader.wait().await;
            let _ = timeout(STRAGGLE, leader.wait_empty()).await;
            // Closing the scope reports any survivors.
            let _ = leader.stop(Command::DEFAULT_GRACE).await;
            Ok(())
        });
        scope.defer(async move |_| {
            // A closed stdin alone leaves subagents running, and lets them start turns.
            drop(input.request(json!({ "subtype": "interrupt" })));
            drop(input.request(json!({ "subtype": "end_session" })));
            input.close();
            let discard = async { lines.lock().await.discard().await };
            let _ = timeout(FAREWELL, async { tokio::join!(process.wait(), discard) }).await;
            Ok(())
        })?;
        Ok(cli)
    }

    /// The next line, or `None` when no more can come. Cancel safe.
    pub(crate) async fn next(&mut self) -> anyhow::Result<Option<Line>> {
        // A process outside the tree may hold the pipe, too.
        let gone = async {
            self.process.wait_empty().await;
            tokio::time::sleep(STRAGGLE).await;
        };
        tokio::select! {
            biased;
            line = self.lines.next() => line,
            () = gone => Ok(None),
        }
    }

    /// Once the output has ended: an error that says why, unless all is well.
    pub(crate) async fn ending(&self, in_turn: bool) -> anyhow::Result<()> {
        let how = match timeout(EXIT, self.process.wait()).await {
            Ok(Ok(exit)) if exit.success() && !in_turn => return Ok(()),
            Ok(Ok(exit)) => format!("ended ({exit})"),
            Ok(Err(unknown)) => format!("was lost ({unknown})"),
            Err(_) => "closed its output".to_owned(),
        };
        let when = if in_turn { " before it finished its turn" } else { "" };
        bail!("Claude Code {how}{when}{}", self.last_words())
    }

    /// The end of its stderr, to close an error message with.
    pub(crate) fn last_words(&self) -> String {
        let tail = self.process.output().read_tail(0, STDERR_BYTES).map(|chunk| chunk.data);
        match tail.unwrap_or_default().trim() {
            "" => String::new(),
            tail => format!("; its stderr ends with: {tail}"),
        }
    }
}
