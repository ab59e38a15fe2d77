//! What a call needs of the plugins at each of its steps.

use std::sync::Arc;

use super::{Tool, ToolCall};
use crate::base::{Error, ErrorCode, nearest, shorten};
use crate::data::{ToolResult, ToolUse};
use crate::plugin::{Demand, Lease, Owner, ROUNDS, Registry, owners};
use crate::session::Session;

/// Waits for the guards, for the hooks that will see the call, and for the tool's plugin.
pub(super) async fn enter(call: &ToolCall, caller: Option<Lease>, tool: &str) -> Lease {
    let demand = |plugins: &Registry| {
        let of_any_call = Demand::default()
            .uses(plugins.guards.iter().chain(owners(&plugins.before_call)))
            .awaits(owners(&plugins.after_call))
            .awaits_guards();
        if call.is_foreign() {
            return of_any_call;
        }
        let provider = plugins.tool(tool).map(|tool| &tool.code.owner);
        of_any_call
            .uses(provider.or_else(|| plugins.withdrawn_by(tool)))
            .uses(owners(&plugins.map_result))
            .awaits_all_if(provider.is_none())
    };
    call.session().location().gate().enter(caller, demand).await
}

/// Refuses a call that a guard cannot see, or whose result would have to be withheld.
pub(super) fn check_guards(call: &ToolCall, plugins: &Registry) -> Result<(), Error> {
    let redactor = plugins.map_result.iter().find(|hook| hook.is_down() && !call.is_foreign());
    let Some(guard) = plugins.missing_guard.as_ref().or(redactor.map(|hook| &hook.owner.id)) else {
        return Ok(());
    };
    let message = format!("the guard plugin {guard:?} is not active, so no tool can be called");
    Err(Error::new(ErrorCode::Denied, message))
}

pub(super) fn find_tool(
    session: &Session,
    plugins: &Registry,
    name: &str,
) -> Result<(Arc<Tool>, Arc<Owner>), Error> {
    let Some(listed) = plugins.tool(name) else { return Err(unknown_tool(plugins, name)) };
    let owner = listed.code.owner.clone();
    // Its plugin may have changed its tools while the hooks ran.
    let successor = || {
        let now = session.location().gate().registry();
        now.tool(name).filter(|new| Arc::ptr_eq(&new.code.owner, &owner))?.code.get()
    };
    let tool = listed.code.get().or_else(successor).ok_or_else(|| {
        Error::new(ErrorCode::UnknownTool, format!("the tool {name:?} has just been withdrawn"))
    })?;
    Ok((tool, owner))
}

fn unknown_tool(plugins: &Registry, name: &str) -> Error {
    let offered = &plugins.offer().tools;
    let hint = match plugins.withdrawn_by(name) {
        Some(owner) => Some(format!(": its plugin {:?} has failed", owner.id)),
        None => nearest(name, offered.iter().map(|tool| tool.name.as_str()))
            .map(|near| format!("; did you mean {near:?}?")),
    };
    let message = format!("there is no tool {:?}{}", shorten(name, 64), hint.unwrap_or_default());
    Error::new(ErrorCode::UnknownTool, message)
}

/// An error takes the place of a result that a hook has failed on.
pub(super) async fn map_result(
    call: &ToolCall,
    caller: Option<Lease>,
    request: impl Fn() -> ToolUse,
    result: ToolResult,
) -> Result<ToolResult, Error> {
    let start = || ((call.clone(), request()), result.clone());
    let gate = call.session().location().gate();
    match gate.chain(call.scope(), caller, |plugins| &plugins.map_result, start).await {
        Ok(None) => Ok(result),
        Ok(Some(mapped)) => Ok(ToolResult::new(mapped.output, mapped.is_error)),
        Err(_) if call.scope().is_closing() => Err(cancelled()),
        Err(failure) => {
            let message = format!("the tool has run, but {}", failure.withhold("its result"));
            Err(Error::new(ErrorCode::Failed, message))
        }
    }
}

pub(super) async fn after_call(
    call: &ToolCall,
    caller: Option<Lease>,
    request: &ToolUse,
    result: &ToolResult,
) {
    let demand = |plugins: &Registry| Demand::default().uses(owners(&plugins.after_call));
    // If a rebuild cuts the round off, the plugins that it had not finished with get another.
    let mut served = Vec::new();
    for _ in 0..ROUNDS {
        let lease = call.session().location().gate().enter(caller.clone(), demand).await;
        let (earlier, mut is_complete) = (served.clone(), true);
        for hook in lease.registry().after_call.iter().filter(|it| !earlier.contains(&it.owner.id))
        {
            let input = (call.clone(), request.clone(), result.clone());
            let run = async |scope| Ok(lease.run_hook(&scope, hook, input).await);
            match scopetree::scoped("hook", run).await {
                Ok(Err(failure)) if failure.was_cut_off() => {
                    is_complete = false;
                    continue;
                }
                Ok(Err(failure)) => tracing::warn!("{failure}"),
                _ => {}
            }
            served.push(hook.owner.id.clone());
        }
        if is_complete {
            return;
        }
    }
}

pub(super) fn cancelled() -> Error {
    Error::new(ErrorCode::Cancelled, "the call was cancelled")
}

pub(super) fn cut_off() -> Error {
    let message = "the plugins were rebuilt and this call did not finish in time; it may have had some effect";
    Error::new(ErrorCode::Cancelled, message)
}
