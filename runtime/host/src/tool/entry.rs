//! The ways into the pipeline: for a caller, for a turn, and for a backend's own tool.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use scopetree::Scope;
use tracing::{Instrument, Span};

use super::ToolCall;
use super::pipeline::CallInFlight;
use crate::base::Error;
use crate::data::{Checked, ToolResult, ToolUse};
use crate::driver::Receipt;
use crate::driver::trace::Parent;
use crate::session::Session;

/// Runs one call in a child of `parent`, and returns once that scope has closed.
///
/// At `give_up` it ends the call, and leaves its jobs running.
pub(crate) fn run<'a>(
    session: &'a Session,
    parent: &'a Scope,
    request: ToolUse,
    caller: Option<&'a ToolCall>,
    give_up: impl Future<Output = ()> + Send + 'a,
) -> BoxFuture<'a, (ToolResult, Receipt)> {
    let span = span_of(session, &request, caller);
    let within_span = span.clone();
    async move {
        let in_flight = CallInFlight::open(session, parent, request, caller, false);
        let (result, has_failed) = in_flight.final_result(&span, give_up).await;
        let _ = in_flight.close().await;
        (Arc::unwrap_or_clone(result), in_flight.call.finish(has_failed))
    }
    .instrument(within_span)
    .boxed()
}

/// A turn's call that has its result. That is stored before the cleanup, during which an interrupt
/// would lose it.
pub(crate) struct Answered {
    pub(crate) result: Arc<ToolResult>,
    pub(crate) receipt: Receipt,
    pub(crate) cleanup: Cleanup,
}

/// What is left of a call: its scope, if it had one, and the hooks that run after it.
#[derive(Default)]
#[must_use]
pub(crate) struct Cleanup(Option<CallInFlight>);

impl Cleanup {
    /// Fails if the call's scope has not closed in time, and so is still in the tree.
    pub(crate) async fn run(self) -> Result<(), Error> {
        let Some(in_flight) = self.0 else { return Ok(()) };
        let closed = in_flight.close().await;
        // A job that began during the cleanup is in no result, so it is announced.
        drop(in_flight.call.finish(true));
        closed
    }
}

/// Runs one call in a child of `turn`, up to its result.
pub(crate) fn answer<'a>(
    session: &'a Session,
    turn: &'a Scope,
    request: ToolUse,
) -> BoxFuture<'a, Answered> {
    let span = span_of(session, &request, None);
    let within_span = span.clone();
    async move {
        let in_flight = CallInFlight::open(session, turn, request, None, false);
        let (result, has_failed) = in_flight.final_result(&span, std::future::pending()).await;
        let receipt = in_flight.call.finish(has_failed);
        Answered { result, receipt, cleanup: Cleanup(Some(in_flight)) }
    }
    .instrument(within_span)
    .boxed()
}

fn span_of(session: &Session, request: &ToolUse, caller: Option<&ToolCall>) -> Span {
    let trace = &session.core().trace;
    match caller.and_then(ToolCall::span).or_else(|| trace.current()) {
        Some(parent) => trace.tool_span(request, Parent::Span(Some(&parent))),
        None => trace.tool_span(request, Parent::Caller),
    }
}

/// Puts a call that a backend runs itself before the hooks and the approver.
pub(crate) async fn check_foreign(
    session: &Session,
    parent: &Scope,
    request: ToolUse,
    ask: Option<String>,
) -> Result<Checked, Error> {
    let checked = parent.scoped("check", async |scope| {
        let in_flight = CallInFlight::new(session, scope, request, None, true);
        let (_, request, approved) = in_flight.admit(ask).await?;
        Ok(Checked { input: request.input.clone(), approved })
    });
    Ok(checked.await?)
}

/// Shows the result of a call that a backend ran itself to the hooks.
pub(crate) async fn report_foreign(
    session: &Session,
    parent: &Scope,
    request: ToolUse,
    result: ToolResult,
) {
    session.core().trace.tool_ended(&span_of(session, &request, None), &result);
    let in_flight = CallInFlight::open(session, parent, request, None, true);
    in_flight.set_result(result.into());
    let _ = in_flight.close().await;
}
