//! The invariants and rules of ARCHITECTURE.md, as outside code can observe them.

use std::collections::BTreeSet;
use std::time::Duration;

use super::hooks::SECRET;
use super::world::{Life, World};
use crate::base::{HostId, JobId, SessionId};
use crate::data::{JobKind, JobState, Message, Outcome, Released};
use crate::store::{JobFilter, JobQuery, JobRecord, Write};

/// Rule 2: `work` returns within `limit`.
pub(super) async fn bounded<T>(
    life: &Life,
    what: &str,
    limit: Duration,
    work: impl Future<Output = T>,
) -> Option<T> {
    let done = tokio::time::timeout(limit, work).await.ok();
    if done.is_none() && !life.has_crashed() {
        life.violate(format_args!("rule 2: {what} did not return within {limit:?}"));
    }
    done
}

/// Checks a write that the store has applied, and enters it in the ledger.
pub(super) fn write(world: &World, host: Option<&HostId>, write: &Write) {
    let mut ledger = world.ledger();
    let is_owner = |owner: Option<&HostId>| owner == host;
    match write {
        Write::CreateSession(record) if !ledger.parents.contains_key(&record.id) => {
            ledger.parents.insert(record.id.clone(), record.parent.clone());
            ledger.owners.extend(record.owner.clone().map(|owner| (record.id.clone(), owner)));
        }
        Write::ReleaseSession { session, .. } if is_owner(ledger.owners.get(session)) => {
            ledger.owners.remove(session);
        }
        Write::Append { session, .. } if !is_owner(ledger.owners.get(session)) => {
            world.violate(format_args!("invariant 11: {session} got a message without a claim"));
        }
        Write::PutValue(_) | Write::RemoveValue(_) if !world.keeps_values => {
            world.violate("a store that keeps no values was sent one");
        }
        Write::RemoveJob(id) => drop(ledger.jobs.remove(id)),
        Write::Acknowledge(id) => match ledger.jobs.get_mut(id) {
            Some(job) if job.status.state.has_ended() => job.acknowledged = true,
            _ => world.violate(format_args!("invariant 6: {id} was heard of before it was stored")),
        },
        Write::PutJob(job) => {
            let (id, state) = (&job.status.job, job.status.state);
            if let Some(stored) = ledger.jobs.get(id) {
                if stored.status.state.has_ended() {
                    if state.has_ended() && state != stored.status.state {
                        world.violate(format_args!("invariant 5: {id} ended twice"));
                    }
                    return;
                }
                if stored.stopping && !job.stopping && !state.has_ended() {
                    world.violate(format_args!("invariant 5: the intent to stop {id} was erased"));
                }
            }
            if state.has_ended() {
                world.note(format_args!("{}: {id} is stored as {state}", job.session));
                if !is_owner(ledger.owners.get(&job.session)) {
                    world.violate(format_args!("invariant 11: {id} was ended without a claim"));
                }
                if let Some(process) = ledger.processes.get_mut(id) {
                    let deadline_ms = job.started_ms + job.timeout_ms.unwrap_or_default();
                    if state == JobState::TimedOut && process.ends_ms < deadline_ms {
                        world.violate(format_args!("rule 3: {id} ended in time, yet timed out"));
                    }
                    process.gone |= matches!(state, JobState::Failed | JobState::Lost);
                }
            }
            ledger.jobs.insert(id.clone(), JobRecord::clone(job));
        }
        _ => {}
    }
}

/// Checks what a model is shown, or what is stored. Returns the jobs whose end it announces.
pub(super) fn conversation(world: &World, messages: &[Message]) -> BTreeSet<JobId> {
    for message in messages {
        hooks_and_kept_plugins(world, message);
    }
    let mut heard = BTreeSet::new();
    for id in messages.iter().flat_map(Message::ended_jobs) {
        if !heard.insert(id.clone()) {
            world.violate(format_args!("invariant 8: {id} was announced twice"));
        }
        if !world.ledger().jobs.get(id).is_some_and(|job| job.acknowledged) {
            world.violate(format_args!("invariant 8: {id} was announced but not acknowledged"));
        }
    }
    heard
}

/// Invariant 10: no hook is skipped, and no rebuild cuts off a call of a plugin that it keeps.
fn hooks_and_kept_plugins(world: &World, message: &Message) {
    let (tool, text) = match message {
        Message::ToolResult { tool, output, .. } => {
            (tool.as_str(), output["text"].as_str().or(output["error"]["message"].as_str()))
        }
        other => ("", other.text()),
    };
    let text = text.unwrap_or_default();
    if text.contains(SECRET) {
        world.violate(format_args!("invariant 10: a hook was skipped for {text:?}"));
    }
    if tool == "steady" && text.contains("plugins were rebuilt") {
        world.violate("invariant 10: a rebuild cut off a call of a kept plugin");
    }
}

/// Checks a query's result, at the instant at which it was given.
pub(super) fn outcome(world: &World, outcome: &Outcome) {
    /// A query may take this long to stop, and a job that starts meanwhile is not its concern.
    const STOPPING_MS: u64 = 30_000;
    let (ledger, now_ms) = (world.ledger(), world.clock.now_ms());
    let settled = outcome.released == Released::Settled;
    let said = serde_json::json!(outcome).to_string();
    if settled && ["the limit of", "the store failed"].iter().any(|why| said.contains(why)) {
        world.violate(format_args!("rule 1: it settled on a limit or a failed store: {said}"));
    }
    if outcome.released == Released::Ended && !said.contains("\"code\"") {
        world.violate(format_args!("rule 1: it ended without a code: {said}"));
    }
    let tasks = ledger.processes.iter().filter(|(id, process)| {
        let is_task = process.kind == JobKind::Task && !ledger.services.contains(id);
        is_task && process.root == outcome.session && process.started_ms < now_ms
    });
    for (id, process) in tasks {
        let job = ledger.jobs.get(id).filter(|job| job.session == outcome.session);
        if settled && process.is_alive(now_ms) {
            world.violate(format_args!("invariant 9: it settled while {id} was running"));
        } else if settled && job.is_some_and(|job| !job.acknowledged) {
            world.violate(format_args!("invariant 7: it settled before it had heard of {id}"));
        }
        let is_left = process.is_alive(now_ms) && process.started_ms + STOPPING_MS < now_ms;
        if !settled && is_left && job.is_some() && !said.contains(id.as_str()) {
            world.violate(format_args!("rule 1: the result does not name {id}: {said}"));
        }
    }
}

/// Invariant 1, for a host that has closed without an error, or for a session and the time at
/// which its close began. What started later belongs to the session's next opening.
pub(super) fn closed(world: &World, session: Option<(&SessionId, u64)>) {
    let (ledger, now_ms) = (world.ledger(), world.clock.now_ms());
    let owned = ledger.processes.iter().filter(|(_, process)| {
        let is_of = |(id, began_ms): (&SessionId, u64)| {
            process.root == *id && process.started_ms < began_ms
        };
        !process.detached && session.is_none_or(is_of)
    });
    for (id, _) in owned.filter(|(_, process)| process.is_alive(now_ms)) {
        world.violate(format_args!("invariant 1: {id} outlived a close"));
    }
}

/// Rule 5, once all turns are over: each prompt that is owed a turn is in its conversation.
pub(super) async fn prompts(world: &World) -> anyhow::Result<()> {
    let prompts = world.ledger().prompts.clone();
    for (session, prompt) in prompts {
        let was_cut_off = world.ledger().jobs.values().any(|job| {
            job.subagent_session().as_ref() == Some(&session)
                && job.status.state != JobState::Completed
        });
        let messages = world.store.messages(&session, 0).await?;
        let taken = messages.iter().filter_map(Message::text).any(|text| text.contains(&prompt));
        if !taken && !was_cut_off {
            world.violate(format_args!("rule 5: {session} never took {prompt:?}"));
        }
    }
    Ok(())
}

/// After a last settled query on each of `roots`: no result is lost, and none came twice.
pub(super) async fn results(world: &World, roots: &[SessionId]) -> anyhow::Result<()> {
    let sessions: Vec<_> = world.ledger().parents.keys().cloned().collect();
    for session in sessions {
        let heard = conversation(world, &world.store.messages(&session, 0).await?);
        for job in world.store.jobs(&JobQuery::new(JobFilter::All).session(&session)).await? {
            let id = &job.status.job;
            let written = world.ledger().jobs.get(id).map(|it| (it.status.state, it.text.clone()));
            if written != Some((job.status.state, job.text.clone())) {
                world
                    .violate(format_args!("invariant 6: the store has changed the result of {id}"));
            }
            let process = world.ledger().processes.get(id).cloned();
            let is_owed = roots.contains(&session) || process.is_some_and(|it| it.detached);
            if job.acknowledged != heard.contains(id) || is_owed && !job.acknowledged {
                let state = job.status.state;
                world.violate(format_args!("invariant 8: {session} never heard of {id} ({state})"));
            }
        }
    }
    Ok(())
}
