//! The host's copy of what a worker last reported.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use scopetree_host::{Chunk, Output, async_trait};
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use crate::client::{Client, Description, Fault};
use crate::outcome::Outcome;
use crate::wire::{self, Report};

const SAVED: &str = "remote.json";
/// Reads that come within this time share one call to the server.
const FRESH_FOR: Duration = Duration::from_millis(50);
const FOLLOW_EVERY: Duration = Duration::from_millis(200);
/// How long a read waits for the server.
const READ_PATIENCE: Duration = Duration::from_secs(3);

/// It asks the server when it is read, until it is sealed.
pub(super) struct Mirror {
    client: Arc<Client>,
    id: String,
    state: watch::Sender<State>,
    refreshed: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct State {
    report: Report,
    sealed: bool,
}

impl Mirror {
    /// Starts from the last report in `dir`, if the job has ended.
    pub(super) async fn open(client: Arc<Client>, id: &str, dir: &Path) -> Self {
        let saved = tokio::fs::read(dir.join(SAVED)).await.ok();
        let saved = saved.and_then(|bytes| wire::decode_bytes(&bytes).ok());
        let state = saved.map_or_else(State::default, |report| State { report, sealed: true });
        let (id, state) = (id.to_owned(), watch::Sender::new(state));
        Self { client, id, state, refreshed: Mutex::default() }
    }

    pub(super) fn look<T>(&self, look: impl FnOnce(&Report) -> T) -> T {
        look(&self.state.borrow().report)
    }

    /// Takes in the latest heartbeat, and gives the rest of what the server says.
    pub(super) async fn refresh(&self) -> Result<Description, Fault> {
        let mut description = self.client.describe(&self.id).await?;
        match (&description.outcome, description.heartbeat.take()) {
            (Some(Outcome::Reported(report)), _) => self.update(Report::clone(report)),
            (_, Some(heartbeat)) => self.update(heartbeat),
            _ => {}
        }
        Ok(description)
    }

    /// Replies can overtake each other, so only a later report counts.
    pub(super) fn update(&self, report: Report) {
        let age = |report: &Report| (report.end.is_some(), report.duration_ms);
        self.state.send_if_modified(|state| {
            let later = !state.sealed && age(&report) >= age(&state.report);
            if later {
                state.report = report;
            }
            later
        });
    }

    /// Keeps the last report in `dir`, since Temporal forgets it. Nothing changes after this.
    pub(super) fn seal(&self, dir: &Path) {
        self.state.send_modify(|state| state.sealed = true);
        let (path, text) = (dir.join(SAVED), self.look(wire::encode_bytes));
        if let Err(error) = std::fs::write(&path, text) {
            tracing::warn!("cannot keep a remote job's output in {}: {error}", path.display());
        }
    }

    /// An outage must not fail a wait for output, so a read then gives what is already here.
    async fn freshen(&self) {
        if self.state.borrow().sealed {
            return;
        }
        let refresh = async {
            let mut refreshed = self.refreshed.lock().await;
            if refreshed.is_none_or(|at| at.elapsed() > FRESH_FOR) {
                let _ = self.refresh().await;
                *refreshed = Some(Instant::now());
            }
        };
        let _ = tokio::time::timeout(READ_PATIENCE, refresh).await;
    }
}

#[async_trait]
impl Output for Mirror {
    async fn read(&self, cursor: u64, max_bytes: usize) -> anyhow::Result<Chunk> {
        self.freshen().await;
        Ok(self.look(|report| report.output.read(cursor, max_bytes)))
    }

    async fn tail(&self, cursor: u64, max_bytes: usize) -> anyhow::Result<Chunk> {
        self.freshen().await;
        Ok(self.look(|report| report.output.last(cursor, max_bytes)))
    }

    async fn grown(&self, cursor: u64) {
        let mut state = self.state.subscribe();
        let follow = async {
            while !self.state.borrow().sealed {
                tokio::time::sleep(FOLLOW_EVERY).await;
                self.freshen().await;
            }
            std::future::pending().await
        };
        tokio::select! {
            _ = state.wait_for(|state| state.report.output.end() > cursor) => {}
            () = follow => {}
        }
    }
}
