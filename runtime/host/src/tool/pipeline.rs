//! The steps of one call: hooks, approval, the handler, and the cleanup.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use scopetree::Scope;
use tracing::Span;

use super::reply::Step;
use super::{ToolCall, hooks};
use crate::base::{Error, ErrorCode, describe, shorten, within};
use crate::data::{ApprovalRequest, Decision, ToolResult, ToolUse, weight_of};
use crate::plugin::{Lease, ROUNDS};
use crate::session::Session;

/// A call on its way. Dropping it cancels the call.
pub(super) struct CallInFlight {
    pub(super) call: ToolCall,
    /// The lease of the call that this one is nested in.
    inherited: Option<Lease>,
    /// Whether the tool's handler was called.
    has_run: AtomicBool,
    seen: Arc<Mutex<Seen>>,
}

/// What a call shares with the hooks that run after it.
struct Seen {
    /// As last rewritten.
    request: Arc<ToolUse>,
    result: Option<Arc<ToolResult>>,
    /// Whether the call's own cleanup is over, and only those hooks are left.
    cleaned_up: bool,
}

impl CallInFlight {
    pub(super) fn new(
        session: &Session,
        scope: Scope,
        request: ToolUse,
        caller: Option<&ToolCall>,
        foreign: bool,
    ) -> Self {
        let nesting = caller.map_or(0, |caller| caller.nesting() + 1);
        let call = ToolCall::new(&request.id, session, scope, nesting, foreign);
        // So that a fiber which the tool forks counts as its code.
        call.scope().provide(call.clone());
        let inherited = caller.and_then(ToolCall::lease);
        let seen = Mutex::new(Seen { request: request.into(), result: None, cleaned_up: false });
        Self { call, inherited, has_run: AtomicBool::new(false), seen: seen.into() }
    }

    /// The later hooks run in a finalizer, so that they also see a call that was dropped.
    pub(super) fn open(
        session: &Session,
        parent: &Scope,
        request: ToolUse,
        caller: Option<&ToolCall>,
        foreign: bool,
    ) -> Self {
        let scope = parent.child(["call ", &shorten(&request.tool, 64)].concat());
        let in_flight = Self::new(session, scope.clone(), request, caller, foreign);
        let (call, seen) = (in_flight.call.clone(), in_flight.seen.clone());
        let inherited = in_flight.inherited.clone();
        let _ = scope.defer(async move |_| {
            let (request, result) = {
                let mut seen = seen.lock();
                seen.cleaned_up = true;
                (seen.request.clone(), seen.result.take())
            };
            if call.session().location().gate().has(|it| &it.after_call) {
                let result = result.unwrap_or_else(|| Arc::new(hooks::cancelled().into()));
                let lease = call.lease().or(inherited);
                Box::pin(hooks::after_call(&call, lease, &request, &result)).await;
            }
            Ok(())
        });
        in_flight
    }

    fn session(&self) -> &Session {
        self.call.session()
    }

    fn request(&self) -> Arc<ToolUse> {
        self.seen.lock().request.clone()
    }

    /// For the hooks that run after the call.
    pub(super) fn set_result(&self, result: Arc<ToolResult>) {
        self.seen.lock().result = Some(result);
    }

    /// Closes the call's scope. Cleanup that hangs is named, and no longer waited for (rule 6).
    pub(super) async fn close(&self) -> Result<(), Error> {
        let (scope, limit) = (self.call.scope(), self.session().env().deadlines.close);
        let mut close = scope.close();
        let closed = match within(limit, &mut close).await {
            Some(closed) => closed,
            // The hooks have deadlines of their own.
            None if self.seen.lock().cleaned_up => close.await,
            None => {
                let message =
                    format!("the cleanup of {} did not finish within {limit:?}", scope.path());
                self.session().state().update(|state| state.warn(&message));
                return Err(Error::new(ErrorCode::Cancelled, message));
            }
        };
        if let Err(cause) = closed {
            tracing::warn!("the cleanup of a tool call failed: {cause}");
        }
        Ok(())
    }

    /// The result as the hooks have mapped it, and whether the tool or one of them failed.
    pub(super) async fn final_result(
        &self,
        span: &Span,
        give_up: impl Future<Output = ()> + Send,
    ) -> (Arc<ToolResult>, bool) {
        self.call.set_span(span);
        // A refusal is the call's result, and no failure for whoever closes the scope.
        let answer = async |_| {
            tokio::select! {
                biased;
                () = give_up => Ok(self.call.give_up().into()),
                answer = self.answer() => Ok(answer.unwrap_or_else(ToolResult::from)),
            }
        };
        let result = self.call.scope().scoped("handler", answer).await;
        // On another thread the handler may see the interrupt before this future is dropped.
        if result.as_ref().is_err_and(scopetree::Cause::is_interrupted) {
            self.call.abandon();
        }
        let mut result = self.bounded(result.unwrap_or_else(|cause| Error::from(cause).into()));
        let mut has_failed = result.is_error;
        if self.has_run.load(Ordering::Relaxed) {
            let request = || ToolUse::clone(&self.request());
            let mapped = hooks::map_result(&self.call, self.lease(), request, result).await;
            has_failed |= mapped.is_err();
            result = self.bounded(mapped.unwrap_or_else(ToolResult::from));
        }
        self.session().core().trace.tool_ended(span, &result);
        let result = Arc::new(result);
        self.set_result(result.clone());
        (result, has_failed)
    }

    async fn answer(&self) -> Result<ToolResult, Error> {
        let (lease, request, _) = self.admit(None).await?;
        let (tool, owner) = hooks::find_tool(self.session(), lease.registry(), &request.tool)?;
        // From here on, only a rebuild that closes the tool's own plugin concerns this call.
        let lease = lease.narrow_to(&owner);
        self.call.set_lease(Some(lease.clone()));
        self.has_run.store(true, Ordering::Relaxed);
        let reply = lease.run(&owner, tool.invoke(self.call.clone(), request.input.clone())).await;
        drop((tool, lease));
        let mut reply = reply.ok_or_else(|| {
            self.call.set_lease(None);
            hooks::cut_off()
        })?;
        loop {
            match reply.map_err(refusal)?.0 {
                Step::Done(result) => return Ok(result),
                Step::Later(rest) => {
                    self.call.set_lease(None);
                    reply = rest.await;
                }
            }
        }
    }

    /// Takes the call past the hooks and the approver, with a lease on the plugins that will run it.
    /// Also says whether the approver agreed to it.
    pub(super) async fn admit(
        &self,
        ask: Option<String>,
    ) -> Result<(Lease, Arc<ToolUse>, bool), Error> {
        let original = self.request();
        self.session().permit(&original.tool)?;
        let mut approved: Option<Arc<ToolUse>> = None;
        let mut lease = self.enter(&original.tool).await;
        let mut rounds = 1;
        loop {
            let decided = self.before_hooks(&lease, original.clone()).await;
            // The tool has not run, so the call can begin again among the new plugins.
            if lease.was_cut_off() && rounds < ROUNDS {
                rounds += 1;
                self.call.set_lease(None);
                drop(lease);
                lease = self.enter(&original.tool).await;
                continue;
            }
            let (request, asked) = decided?;
            // Nobody is asked about a tool that does not exist.
            let exists = self.call.is_foreign() || lease.registry().tool(&request.tool).is_some();
            let asked = asked.filter(|_| exists);
            let Some(reason) =
                asked.or(ask.clone()).filter(|_| approved.as_ref() != Some(&request))
            else {
                let approved = approved.as_ref() == Some(&request);
                return Ok((lease, request, approved));
            };
            // A person may take minutes to answer, and no rebuild should wait for that.
            let asked_by = Arc::downgrade(lease.registry());
            self.call.set_lease(None);
            drop(lease);
            let call = ToolUse::clone(&request);
            Box::pin(approve(self.session(), self.call.scope(), call, reason, false)).await?;
            lease = self.enter(&original.tool).await;
            if asked_by.as_ptr() == Arc::as_ptr(lease.registry()) {
                return Ok((lease, request, true));
            }
            approved = Some(request);
        }
    }

    async fn enter(&self, tool: &str) -> Lease {
        let lease = hooks::enter(&self.call, self.inherited.clone(), tool).await;
        self.call.set_lease(Some(lease.clone()));
        lease
    }

    fn lease(&self) -> Option<Lease> {
        self.call.lease().or_else(|| self.inherited.clone())
    }

    async fn before_hooks(
        &self,
        lease: &Lease,
        request: Arc<ToolUse>,
    ) -> Result<(Arc<ToolUse>, Option<String>), Error> {
        hooks::check_guards(&self.call, lease.registry())?;
        if lease.registry().before_call.is_empty() {
            return Ok((request, None));
        }
        Box::pin(self.run_before_hooks(lease, request)).await
    }

    async fn run_before_hooks(
        &self,
        lease: &Lease,
        mut request: Arc<ToolUse>,
    ) -> Result<(Arc<ToolUse>, Option<String>), Error> {
        let (mut ask, mut last_rewrite) = (None, 0);
        let all = &lease.registry().before_call;
        for (place, hook) in all.iter().enumerate() {
            let input = (self.call.clone(), ToolUse::clone(&request));
            match lease.run_hook(self.call.scope(), hook, input).await {
                Ok(Decision::Allow) => {}
                Ok(Decision::Deny(reason)) => return Err(denied(reason)),
                Ok(Decision::Ask(reason)) => ask = ask.or(Some(reason)),
                Ok(Decision::Rewrite(input)) => {
                    last_rewrite = place;
                    Arc::make_mut(&mut request).input = input;
                    self.seen.lock().request = request.clone();
                }
                Err(failure) => return Err(failure.into()),
            }
        }
        for hook in &all[..last_rewrite] {
            if !hook.owner.checks_rewrites.load(Ordering::Relaxed) {
                continue;
            }
            let input = (self.call.clone(), ToolUse::clone(&request));
            if let Decision::Deny(reason) = lease.run_hook(self.call.scope(), hook, input).await? {
                return Err(denied(reason));
            }
        }
        Ok((request, ask))
    }

    fn bounded(&self, result: ToolResult) -> ToolResult {
        let limit = self.session().env().limits.message_bytes;
        if weight_of(&result.output) > limit {
            return Error::limit("bytes in a tool's result", limit, "ask for less at a time")
                .into();
        }
        result
    }
}

impl Drop for CallInFlight {
    fn drop(&mut self) {
        self.call.abandon();
        self.call.scope().request_close();
    }
}

/// Puts a call before the session's approver.
pub(crate) async fn approve(
    session: &Session,
    scope: &Scope,
    call: ToolUse,
    reason: String,
    needs_person: bool,
) -> Result<(), Error> {
    let request = ApprovalRequest { session: session.id().clone(), call, reason, needs_person };
    session.approve(scope, request).await
}

fn denied(reason: String) -> Error {
    Error::new(ErrorCode::Denied, reason)
}

fn refusal(error: anyhow::Error) -> Error {
    match error.downcast::<scopetree::Cause>() {
        Ok(cause) => cause.into(),
        Err(error) => {
            let code = error.chain().find_map(|cause| cause.downcast_ref().map(Error::code));
            Error::new(code.unwrap_or(ErrorCode::Failed), describe(&error)).with_source(error)
        }
    }
}
