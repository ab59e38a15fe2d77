//! Carrying a query's events to stdout.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use scopetree_host::{Event, Outcome, Query, Rebuild, Session};
use tokio::sync::Mutex;
use tokio::time::MissedTickBehavior;

use super::view::{View, caveat};
use crate::console;
use crate::text::{escape_json, printable};

/// How often the live line is redrawn, and stdout is checked for a reader.
const TICK: Duration = Duration::from_millis(100);
const EVENTS_IN_A_WRITE: usize = 256;

/// Held by whoever may write to the terminal, so that no output runs into a question.
pub(super) type Floor = Arc<Mutex<()>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    View,
    Json,
    /// The answer alone.
    Answer,
}

pub(super) struct Output {
    format: Format,
    floor: Floor,
}

impl Output {
    pub(super) fn new(format: Format) -> Self {
        Self { format, floor: Floor::default() }
    }

    pub(super) fn floor(&self) -> Floor {
        self.floor.clone()
    }

    /// Shows every event. The result waits for `cleaned_up`, so whoever reads it finds nothing left.
    pub(super) async fn show(
        &self,
        query: Query,
        session: &Session,
        first_activation: &Rebuild,
        cleaned_up: impl Future,
    ) -> io::Result<Outcome> {
        let mut view = (self.format == Format::View).then(|| View::new(session.id().clone()));
        let mut batches = query.ready_chunks(EVENTS_IN_A_WRITE);
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let outcome = loop {
            let batch = tokio::select! {
                batch = batches.next() => batch.ok_or_else(|| io::Error::other("no result came"))?,
                _ = ticks.tick() => match console::is_closed() {
                    true => return Err(io::Error::other("it was closed")),
                    false => Vec::new(),
                },
            };
            let (mut text, mut outcome) = (String::new(), None);
            for event in batch {
                match event {
                    Event::Result(result) => outcome = Some(result),
                    Event::Started { .. } => {
                        text += &self.render(&mut view, &event)?;
                        text += &self
                            .render(&mut view, &Event::Plugins(first_activation.clone().into()))?;
                    }
                    _ => text += &self.render(&mut view, &event)?,
                }
            }
            let live = match &mut view {
                Some(view) => view.live_line(session, &mut text).await,
                None => None,
            };
            // JSON that goes elsewhere need not wait for a person.
            let _floor = match console::columns() {
                Some(_) => Some(self.floor.lock().await),
                None => None,
            };
            console::print_with_live_line(text, live).await?;
            if let Some(outcome) = outcome {
                break outcome;
            }
        };
        cleaned_up.await;
        console::print(self.render(&mut view, &Event::Result(outcome.clone()))?).await?;
        Ok(*outcome)
    }

    fn render(&self, view: &mut Option<View>, event: &Event) -> io::Result<String> {
        Ok(match (view, self.format) {
            (Some(view), _) => view.render(event),
            (None, Format::Answer) => answer_alone(event),
            (None, _) => escape_json(&serde_json::to_string(event)?) + "\n",
        })
    }
}

/// What must not be missed goes to stderr.
fn answer_alone(event: &Event) -> String {
    match event {
        Event::Warning { message, .. } => tracing::warn!("{message}"),
        Event::Result(outcome) => {
            caveat(outcome).inspect(|why| tracing::warn!("{why}"));
            for job in &outcome.stopped {
                tracing::warn!("{job} was still running, and was stopped");
            }
            if !outcome.is_error {
                let answer = format!("{}\n", outcome.text.trim_end_matches('\n'));
                return if io::stdout().is_terminal() { printable(&answer) } else { answer };
            }
        }
        _ => {}
    }
    String::new()
}
