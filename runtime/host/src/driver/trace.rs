//! The spans of a session's queries, calls and jobs, under OpenTelemetry's GenAI names.
//!
//! Each names its parent, since the fiber that makes it was seldom started by that parent.

use parking_lot::Mutex;
use serde_json::json;
use tracing::field::{Empty, display};
use tracing::{Dispatch, Span, info_span};

use crate::base::{Error, SessionId};
use crate::data::{JobState, Outcome, Terminal, ToolResult, ToolUse};
use crate::job::Job;

const TARGET: &str = "scopetree_host::trace";

pub(crate) struct Trace {
    session: SessionId,
    has_content: bool,
    open: Mutex<Open>,
}

#[derive(Default)]
struct Open {
    query: Option<Span>,
    /// A turn that no query is waiting for has a trace of its own.
    turn: Option<Span>,
}

impl Trace {
    pub(crate) fn new(session: SessionId, has_content: bool) -> Self {
        Self { session, has_content, open: Mutex::default() }
    }

    pub(crate) fn has_content(&self) -> bool {
        self.has_content
    }

    /// The span of the running query, or else of the running turn.
    pub(crate) fn current(&self) -> Option<Span> {
        let open = self.open.lock();
        open.query.as_ref().or(open.turn.as_ref()).cloned()
    }

    pub(crate) fn agent_span(&self, agent: Option<&str>, parent: Parent<'_>) -> Span {
        macro_rules! span {
            ($($parent:tt)*) => {
                info_span!(
                    target: TARGET,
                    $($parent)*
                    "invoke_agent",
                    otel.name = named("invoke_agent", agent),
                    otel.status_code = Empty,
                    "error.type" = Empty,
                    gen_ai.operation.name = "invoke_agent",
                    gen_ai.agent.name = agent,
                    gen_ai.conversation.id = self.session.as_str(),
                    gen_ai.usage.input_tokens = Empty,
                    gen_ai.usage.output_tokens = Empty,
                    gen_ai.input.messages = Empty,
                    gen_ai.output.messages = Empty,
                    scopetree.released = Empty,
                )
            };
        }
        match parent {
            Parent::Caller => span!(),
            Parent::Span(parent) => span!(parent: parent.and_then(Span::id),),
        }
    }

    pub(crate) fn query_began(&self, span: &Span) {
        self.open.lock().query = Some(span.clone());
    }

    pub(crate) fn record_prompt(&self, span: &Span, prompt: &str) {
        self.record_text(span, "gen_ai.input.messages", "user", prompt);
    }

    pub(crate) fn query_ended(&self, span: &Span, outcome: Option<&Outcome>) {
        // The next query may have begun already.
        let _closed_after_the_lock = self.open.lock().query.take_if(|open| open == span);
        let Some(outcome) = outcome.filter(|_| !span.is_disabled()) else { return };
        let released = json!(outcome.released);
        span.record("scopetree.released", released.as_str());
        span.record("gen_ai.usage.input_tokens", outcome.usage.input_tokens.cast_signed());
        span.record("gen_ai.usage.output_tokens", outcome.usage.output_tokens.cast_signed());
        self.record_text(span, "gen_ai.output.messages", "assistant", &outcome.text);
        match (json!(outcome.code).as_str(), outcome.is_error) {
            (Some(code), _) => fail(span, code),
            (None, true) => fail(span, "failed"),
            (None, false) if !outcome.is_success() => fail(span, released.as_str().unwrap_or("")),
            (None, false) => {}
        }
    }

    pub(crate) fn turn_began(&self, agent: Option<&str>) {
        if self.current().is_none() {
            let span = self.agent_span(agent, Parent::Span(None));
            self.open.lock().turn = Some(span);
        }
    }

    /// `terminal` is `None` if the backend has gone in the middle of the turn.
    pub(crate) fn turn_ended(&self, terminal: Option<&Terminal>) {
        let Some(span) = self.open.lock().turn.take() else { return };
        match terminal {
            None => fail(&span, "interrupted"),
            Some(terminal) if terminal.is_error => fail(&span, "failed"),
            Some(terminal) => {
                self.record_text(&span, "gen_ai.output.messages", "assistant", &terminal.text);
            }
        }
    }

    pub(crate) fn tool_span(&self, request: &ToolUse, parent: Parent<'_>) -> Span {
        macro_rules! span {
            ($($parent:tt)*) => {
                info_span!(
                    target: TARGET,
                    $($parent)*
                    "execute_tool",
                    otel.name = named("execute_tool", Some(&request.tool)),
                    otel.status_code = Empty,
                    "error.type" = Empty,
                    gen_ai.operation.name = "execute_tool",
                    gen_ai.conversation.id = self.session.as_str(),
                    gen_ai.tool.name = request.tool,
                    gen_ai.tool.call.id = request.id,
                    gen_ai.tool.call.arguments = self.has_content.then(|| display(&request.input)),
                    gen_ai.tool.call.result = Empty,
                )
            };
        }
        match parent {
            Parent::Caller => span!(),
            Parent::Span(parent) => span!(parent: parent.and_then(Span::id),),
        }
    }

    pub(crate) fn tool_ended(&self, span: &Span, result: &ToolResult) {
        if self.has_content {
            span.record("gen_ai.tool.call.result", display(&result.output));
        }
        if result.is_error {
            fail(span, result.output["error"]["code"].as_str().unwrap_or("failed"));
        }
    }

    /// A job is linked to what started it. One that may outlast its query begins a trace, so that
    /// the query's can end.
    pub(crate) fn job_span(&self, job: &Job, starter: Option<&Span>) -> Span {
        let holds_query = || job.is_task() && !job.is_detached();
        let span = info_span!(
            target: TARGET,
            parent: starter.filter(|_| holds_query()).and_then(Span::id),
            "job",
            otel.status_code = Empty,
            "error.type" = Empty,
            gen_ai.conversation.id = self.session.as_str(),
            scopetree.job.id = job.id().as_str(),
            scopetree.job.label = self.has_content.then(|| job.label()),
            scopetree.job.state = Empty,
        );
        span.follows_from(starter.and_then(Span::id));
        span
    }

    fn record_text(&self, span: &Span, field: &str, role: &str, text: &str) {
        if self.has_content {
            let message = json!({ "role": role, "parts": [{ "type": "text", "content": text }] });
            span.record(field, display(json!([message])));
        }
    }
}

/// Where a new span goes.
#[derive(Clone, Copy)]
pub(crate) enum Parent<'a> {
    /// Under whatever the calling code is in, which a subscriber may know without a `Span`.
    Caller,
    Span(Option<&'a Span>),
}

pub(crate) fn refused(span: &Span, error: &Error) {
    fail(span, json!(error.code()).as_str().unwrap_or("failed"));
}

pub(crate) fn job_ended(span: &Span, state: JobState) {
    if span.is_disabled() {
        return;
    }
    let name = json!(state);
    span.record("scopetree.job.state", name.as_str());
    if !matches!(state, JobState::Completed | JobState::Stopped | JobState::Running) {
        fail(span, name.as_str().unwrap_or("failed"));
    }
}

/// Keeps the fibers that `start` forks out of the caller's span, which they would hold open.
pub(crate) fn outside_any_span(start: impl FnOnce()) {
    tracing::dispatcher::with_default(&Dispatch::none(), start);
}

fn named(operation: &str, subject: Option<&str>) -> String {
    subject.map_or_else(|| operation.to_owned(), |subject| format!("{operation} {subject}"))
}

fn fail(span: &Span, kind: &str) {
    span.record("otel.status_code", "error").record("error.type", kind);
}
