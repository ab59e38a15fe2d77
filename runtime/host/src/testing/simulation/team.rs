//! The promises to an orchestrator: each agent is itself, budgets carry on, a stored prompt is
//! taken once, and an approved call runs once.

use std::collections::{BTreeMap, BTreeSet};

use super::world::World;
use crate::agent::ModelRequest;
use crate::base::SessionId;
use crate::data::Message;
use crate::session::AgentSpec;
use crate::store::{SessionInfo, Write};

pub(super) const SCOUT: &str = "scout";
pub(super) const REPLY_TOKENS: u64 = 10;
/// The replies that a tree can have in flight: those of its top session and four subagents.
const IN_FLIGHT: u64 = 5;

/// What the orchestrator has been promised, and has seen.
#[derive(Default)]
pub(super) struct Promises {
    /// The top-level sessions that were opened as scouts.
    pub(super) scouts: BTreeSet<SessionId>,
    pub(super) budgets: BTreeMap<SessionId, u64>,
    /// The prompts that must outlast any host.
    pub(super) stored_prompts: Vec<(SessionId, String)>,
    /// The calls that must not run: those that have, and those that were denied by id.
    pub(super) spent_calls: BTreeSet<String>,
    /// Per top-level session, the replies that its tree was given, and those that it has stored.
    given_replies: BTreeMap<SessionId, u64>,
    stored_replies: BTreeMap<SessionId, BTreeSet<(SessionId, u64)>>,
}

/// It may call all of the simulation's own tools but `stop`.
pub(super) fn scout() -> AgentSpec {
    AgentSpec::new(SCOUT).system(SCOUT).tools(["star*", "ste*", "delegate", "wait", "risky"])
}

pub(super) fn note_write(world: &World, write: &Write) {
    if let Write::Append { session, number, message: Message::Assistant { .. } } = write {
        let mut ledger = world.ledger();
        let root = ledger.root_of(session);
        ledger.promises.stored_replies.entry(root).or_default().insert((session.clone(), *number));
    }
}

/// Checks a request for a reply, which will cost [`REPLY_TOKENS`].
pub(super) fn check_request(world: &World, request: &ModelRequest<'_>) {
    let (session, mut ledger) = (request.session(), world.ledger());
    let (id, root) = (session.id(), ledger.root_of(session.id()));
    let is_asked_to_scout = |job: &crate::store::JobRecord| job.runner_state["agent"] == SCOUT;
    let mut line = std::iter::successors(Some(id), |id| ledger.parents.get(*id)?.as_ref());
    let is_scout = line.any(|id| {
        let mut jobs =
            ledger.jobs.values().filter(|job| job.subagent_session().as_ref() == Some(id));
        ledger.promises.scouts.contains(id) || jobs.any(is_asked_to_scout)
    });
    let may_stop = request.tools().iter().any(|tool| tool.name == "stop");
    if request.system().starts_with(SCOUT) != is_scout || is_scout && may_stop {
        world.violate(format_args!("invariant 14: {id} is not run as the agent that it is"));
    }
    let promises = &mut ledger.promises;
    let stored = promises.stored_replies.get(&root).map_or(0, |replies| replies.len() as u64);
    // A write that an outage has delayed may land after the next resume has read the total.
    let is_overspent = |budget: &u64| stored * REPLY_TOKENS >= budget + IN_FLIGHT * REPLY_TOKENS;
    if !world.faults.store && promises.budgets.get(&root).is_some_and(is_overspent) {
        world.violate(format_args!("rule 4: {id} calls the model with the budget of {root} spent"));
    }
    *promises.given_replies.entry(root).or_default() += 1;
}

pub(super) fn check_call_runs_once(world: &World, call: &str) {
    if !world.ledger().promises.spent_calls.insert(call.to_owned()) {
        world.violate(format_args!("invariant 15: {call} ran again, or although it was denied"));
    }
}

/// Once each of `roots` has had its last turn.
pub(super) async fn check_promises(world: &World, roots: &[SessionId]) -> anyhow::Result<()> {
    let prompts = world.ledger().promises.stored_prompts.clone();
    for (session, prompt) in prompts {
        let messages = world.store.messages(&session, 0).await?;
        let times: usize =
            messages.iter().filter_map(Message::text).map(|it| it.matches(&prompt).count()).sum();
        if times != 1 {
            world.violate(format_args!(
                "rule 5: {session} took the stored {prompt:?} {times} times"
            ));
        }
    }
    for root in roots.iter().filter(|_| world.keeps_values) {
        let Some(record) = world.store.session(root).await? else { continue };
        let counted =
            SessionInfo::read(&*world.store, record).await?.usage.input_tokens / REPLY_TOKENS;
        let promises = &world.ledger().promises;
        let stored = promises.stored_replies.get(root).map_or(0, |replies| replies.len() as u64);
        let given = promises.given_replies.get(root).copied().unwrap_or_default();
        if !(stored..=given).contains(&counted) {
            world.violate(format_args!(
                "rule 4: {root} counts {counted} replies, of {stored} stored and {given} given"
            ));
        }
    }
    Ok(())
}
