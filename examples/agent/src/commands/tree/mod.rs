//! `scopetree tree`: what each running host is doing.

mod view;

use std::path::Path;
use std::time::Duration;

use clap::Args;
use scopetree_control::{Client, RunningHost};
use serde_json::json;
use tokio::time::MissedTickBehavior;

use self::view::{Extent, View};
use crate::console;
use crate::context::Context;
use crate::exit::{Exit, Failure};
use crate::listing::{json_line, write_failure};

const PATIENCE: Duration = Duration::from_secs(3);
/// Also how long a watch waits for a host, so that a stuck one does not slow the others' frames.
const REFRESH: Duration = Duration::from_secs(1);

/// With fewer columns, the tree's indentation leaves no room for a job's label.
const NARROW: usize = 60;

/// The alternate screen, without a cursor.
const ENTER_SCREEN: &str = "\x1b[?1049h\x1b[?25l";
const LEAVE_SCREEN: &str = "\x1b[?25h\x1b[?1049l";

#[derive(Debug, Args)]
pub(crate) struct TreeArgs {
    /// Print one JSON object per host
    #[arg(long)]
    json: bool,
    /// Refresh every second, until Ctrl-C
    #[arg(long)]
    watch: bool,
    /// Also show the host's own fibers, and where each node was created
    #[arg(long, conflicts_with = "json")]
    all: bool,
}

pub(crate) async fn run(args: TreeArgs, context: &Context) -> Result<Exit, Failure> {
    let state = context.state_dir()?;
    let redraws = args.watch && !args.json && console::columns().is_some();
    let shown = context.signals.or_stop(show(&args, &state, redraws)).await;
    if redraws {
        let _ = tokio::time::timeout(REFRESH, console::print(LEAVE_SCREEN.into())).await;
    }
    shown.unwrap_or_else(|signal| Ok(Exit::Signal(signal)))
}

async fn show(args: &TreeArgs, state: &Path, redraws: bool) -> Result<Exit, Failure> {
    let mut ticks = tokio::time::interval(REFRESH);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut before = if redraws { ENTER_SCREEN } else { "" };
    loop {
        ticks.tick().await;
        let hosts = Client::new(state)?.hosts(if args.watch { REFRESH } else { PATIENCE }).await?;
        let lines = || lines(&hosts, state, args.all);
        let text = match () {
            () if args.json => as_json(&hosts)?,
            () if redraws => as_screen(lines()),
            () => lines().join("\n") + "\n",
        };
        if let Err(error) = console::print(format!("{before}{text}")).await {
            return write_failure(error);
        }
        if !args.watch || console::is_closed() {
            return Ok(Exit::Success);
        }
        before = if redraws || args.json { "" } else { "\n" };
    }
}

/// The whole tree, or in a pane that is too small for it, the sessions and their jobs.
fn lines(hosts: &[RunningHost], state: &Path, all: bool) -> Vec<String> {
    let columns = console::columns();
    let whole =
        View::new(columns, if all { Extent::All } else { Extent::Tree }).render(hosts, state);
    match columns {
        Some(columns) if !all && (columns < NARROW || whole.len() >= terminal_rows()) => {
            View::new(Some(columns), Extent::Work).render(hosts, state)
        }
        _ => whole,
    }
}

fn as_json(hosts: &[RunningHost]) -> anyhow::Result<String> {
    let at_ms = jiff::Timestamp::now().as_millisecond();
    let line = |RunningHost { host, pid, snapshot, .. }: &RunningHost| {
        let mut fields = match snapshot {
            Ok(snapshot) => serde_json::to_value(snapshot)?,
            Err(error) => json!({ "host": host, "error": format!("{error:#}") }),
        };
        (fields["pid"], fields["at_ms"]) = (json!(pid), json!(at_ms));
        json_line(&fields)
    };
    hosts.iter().map(line).collect()
}

/// Draws over the last frame, which does not flicker as clearing the screen would.
fn as_screen(mut lines: Vec<String>) -> String {
    let rows = terminal_rows();
    if lines.len() > rows {
        let hidden = lines.drain(rows - 1..).count();
        let note = format!("… {hidden} more lines");
        lines.push(crate::text::clip(&note, console::columns().unwrap_or(usize::MAX)));
    }
    format!("\x1b[H\x1b[2K{}\x1b[J", lines.join("\n\x1b[2K"))
}

fn terminal_rows() -> usize {
    #[cfg(unix)]
    if let Ok(size) = rustix::termios::tcgetwinsize(std::io::stdout())
        && size.ws_row > 0
    {
        return size.ws_row.into();
    }
    24
}
