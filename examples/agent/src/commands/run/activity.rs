//! What a turn is busy with while it prints nothing.

use std::time::Duration;

use scopetree_host::{Event, Job, Session, SessionId};
use tokio::time::{Instant, timeout};

use crate::text::brief;

/// A shorter silence is not worth a flicker.
const NOTICEABLE: Duration = Duration::from_millis(300);
const TAIL_BYTES: usize = 1024;
/// A remote job's output may be slow to read, and the view must go on.
const READ_PATIENCE: Duration = Duration::from_millis(50);

pub(super) struct Activity {
    last_event: Instant,
    /// The session, id and tool of each call that has no result yet, oldest first.
    calls: Vec<(SessionId, String, String)>,
}

impl Activity {
    pub(super) fn new() -> Self {
        Self { last_event: Instant::now(), calls: Vec::new() }
    }

    pub(super) fn observe(&mut self, event: &Event) {
        match event {
            Event::ToolCall { session, call, tool, .. } => {
                self.calls.push((session.clone(), call.clone(), tool.clone()));
            }
            Event::ToolResult { session, call, .. } => {
                self.calls.retain(|open| (&open.0, &open.1) != (session, call));
            }
            Event::Started { .. } | Event::Notice(_) | Event::Woken { .. } => {}
            _ => return,
        }
        self.last_event = Instant::now();
    }

    /// A line for the running turn, if there is one. It is not made printable yet.
    pub(super) async fn describe(&mut self, session: &Session) -> Option<String> {
        let silence = self.last_event.elapsed();
        if silence < NOTICEABLE || !session.is_in_turn() {
            return None;
        }
        // The calls of a subagent that was stopped never get a result.
        self.calls.retain(|(caller, ..)| session.location().session(caller).is_some());
        let time = match silence.as_secs() {
            seconds @ ..60 => format!("{seconds}s"),
            _ => brief(silence),
        };
        let (own, others): (Vec<_>, Vec<_>) =
            self.calls.iter().rev().partition(|(caller, ..)| caller == session.id());
        let Some((_, _, tool)) = own.first() else { return Some(format!("⋯ thinking ({time})")) };
        let subagent = others.first().filter(|_| tool == "subagent");
        for (caller, ..) in own.first().into_iter().chain(subagent) {
            if let Some(job) = session.location().session(caller).and_then(foreground_job)
                && let Some(output) = latest_line(&job).await
            {
                return Some(format!("⋯ {tool} ({time}) {output}"));
            }
        }
        Some(format!("⋯ {tool} ({time})"))
    }
}

fn foreground_job(session: Session) -> Option<Job> {
    let mut jobs = session.live_jobs().into_iter().rev();
    jobs.find(|job| !job.state().has_ended() && job.record().foreground)
}

async fn latest_line(job: &Job) -> Option<String> {
    let tail = timeout(READ_PATIENCE, job.output().tail(0, TAIL_BYTES)).await.ok()?.ok()?;
    tail.text.trim_end().lines().next_back().map(str::to_owned)
}
