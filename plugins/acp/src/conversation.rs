//! One open session: the client's requests, in order, and the events that they lead to.

use std::time::Duration;

use agent_client_protocol::v1::Responder;
use agent_client_protocol::v1::schema::{ContentBlock, PromptResponse, SessionId, StopReason};
use agent_client_protocol::{Error as RpcError, ErrorCode as RpcCode};
use scopetree_host::{Error, ErrorCode, Event, Outcome, QueryOptions, Released, Session};
use serde_json::{Map, json};
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;

use crate::approver::{Question, Questions};
use crate::client::{Client, refusal};
use crate::content::read_prompt;
use crate::updates::Updates;

/// How often a foreground command's output is sent.
const OUTPUT_EVERY: Duration = Duration::from_millis(500);

/// Answers a request that is about a whole session.
pub(crate) type Done = Box<dyn FnOnce(Result<SessionId, Error>) + Send>;

pub(crate) enum Command {
    /// The client asks for the session although it is open.
    Greet {
        replay: bool,
        done: Done,
    },
    Prompt {
        content: Vec<ContentBlock>,
        cancel: CancellationToken,
        responder: Box<Responder<PromptResponse>>,
    },
    /// Ends a turn that no prompt started.
    Interrupt,
    Close(Done),
}

pub(crate) struct Conversation {
    session: Session,
    client: Client,
    updates: Updates,
    query_options: QueryOptions,
    questions: Questions,
    /// Whether the session's log still has events that a query has shown.
    is_log_behind: bool,
}

impl Conversation {
    pub(crate) fn new(
        session: Session,
        client: Client,
        query_options: QueryOptions,
        questions: mpsc::Receiver<Question>,
    ) -> Self {
        let updates = Updates::new(session.clone(), client.clone());
        let questions = Questions::new(questions);
        Self { session, client, updates, query_options, questions, is_log_behind: false }
    }

    /// Answers the request that `opened` the session, and serves it until it ends. If the client
    /// has asked for that end, this returns what answers it.
    pub(crate) async fn run(
        mut self,
        replay: bool,
        opened: Done,
        mut commands: mpsc::Receiver<Command>,
    ) -> Option<Done> {
        // A wake or the end of a service starts a turn between prompts.
        let mut log = self.session.events(self.session.cursor());
        self.greet(replay, opened).await;
        loop {
            tokio::select! {
                biased;
                event = self.client.when_ready(log.next()) => match event?.1 {
                    Event::Result(_) => self.is_log_behind = false,
                    _ if self.is_log_behind => {}
                    event => self.updates.show(&event).await,
                },
                Some(question) = self.client.when_ready(self.questions.next(&self.updates)) => {
                    self.updates.describe(question);
                }
                command = commands.recv() => match command? {
                    Command::Greet { replay, done } => self.greet(replay, done).await,
                    Command::Prompt { content, cancel, responder } => {
                        let response = self.prompt(content, &cancel, responder.cancellation()).await;
                        // First, so that the client's next prompt is not refused as a second one.
                        cancel.cancel();
                        let _ = responder.respond_with_result(response);
                    }
                    Command::Interrupt => self.session.interrupt().await,
                    Command::Close(done) => return Some(done),
                },
            }
        }
    }

    async fn greet(&mut self, replay: bool, done: Done) {
        let replayed = if replay { self.updates.replay().await } else { Ok(()) };
        done(replayed.map(|()| self.updates.id().clone()));
    }

    async fn prompt(
        &mut self,
        content: Vec<ContentBlock>,
        cancel: &CancellationToken,
        request: agent_client_protocol::RequestCancellation,
    ) -> Result<PromptResponse, RpcError> {
        let (text, images) = read_prompt(&self.session, content).await.map_err(refusal)?;
        let options = images.into_iter().fold(self.query_options.clone(), QueryOptions::image);
        let mut query = self.session.query_with(text, options).await.map_err(refusal)?;
        self.is_log_behind = true;
        let mut ticks = tokio::time::interval(OUTPUT_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut is_cancelled = false;
        loop {
            tokio::select! {
                biased;
                () = cancel.cancelled(), if !is_cancelled => {
                    is_cancelled = true;
                    query.request_cancel();
                }
                () = request.cancelled(), if !is_cancelled => cancel.cancel(),
                event = self.client.when_ready(query.next()) => {
                    let event = event.ok_or_else(RpcError::internal_error)?;
                    self.updates.show(&event).await;
                    if let Event::Result(outcome) = event {
                        return response(&outcome, is_cancelled);
                    }
                }
                Some(question) = self.client.when_ready(self.questions.next(&self.updates)) => {
                    self.updates.describe(question);
                }
                _ = self.client.when_ready(ticks.tick()) => self.updates.show_new_output().await,
            }
        }
    }
}

/// No stop reason means "cut off by the ceiling", so the message and `_meta` say that.
fn response(outcome: &Outcome, is_cancelled: bool) -> Result<PromptResponse, RpcError> {
    let meta = Map::from_iter([("scopetree".to_owned(), json!(outcome))]);
    let reason = if is_cancelled || outcome.released == Released::Interrupted {
        StopReason::Cancelled
    } else if outcome.code == Some(ErrorCode::LimitReached) {
        StopReason::MaxTurnRequests
    } else if outcome.is_error {
        return Err(RpcError::new(RpcCode::INTERNAL_ERROR, &outcome.text).data(json!(meta)));
    } else {
        StopReason::EndTurn
    };
    Ok(PromptResponse::new(reason).meta(meta))
}
