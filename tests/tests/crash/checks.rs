//! What must hold once the workload has run to its end, however often its host died.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use scopetree_host::store::{JobQuery, JobRecord, Store};
use scopetree_host::{JobState, Message};
use scopetree_tests::Sandbox;

use crate::workload::{LEDGER, SUBAGENT_ANSWER, WAKE_PROMPT, session_in};

pub(crate) fn name(job: &JobRecord) -> &str {
    job.status
        .label
        .strip_prefix("echo ")
        .and_then(|rest| rest.split(',').next())
        .unwrap_or("subagent")
}

/// `before` is what the dead hosts had stored.
pub(crate) async fn check(
    sandbox: &Sandbox,
    store: &dyn Store,
    before: &[JobRecord],
) -> Result<()> {
    let jobs = store.jobs(&JobQuery::default()).await?;
    let ledger = std::fs::read_to_string(sandbox.cwd().join(LEDGER)).unwrap_or_default();
    let entries = || ledger.trim().split_terminator(',').map(str::trim);
    for began in entries() {
        ensure!(entries().filter(|entry| *entry == began).count() == 1, "{began} ran twice");
        ensure!(jobs.iter().any(|job| name(job) == began), "{began} ran without a record");
    }
    for old in before {
        let now =
            jobs.iter().find(|job| job.status.job == old.status.job).context("a job is gone")?;
        let is_kept = (&now.status, &now.text) == (&old.status, &old.text);
        ensure!(is_kept || !old.status.state.has_ended(), "{old:?} became {now:?}");
    }
    for job in &jobs {
        let began = entries().any(|entry| entry == name(job));
        let was_cut_off = before.iter().any(|old| {
            old.status.job == job.status.job
                && matches!(old.status.state, JobState::Running | JobState::Lost)
        });
        ensure!(is_true(job, began, was_cut_off), "began: {began}, but it ended as {job:?}");
        ensure!(job.acknowledged, "nobody heard of {job:?}");
    }

    let root = session_in(&sandbox.cwd()).context("there is no session")?;
    for session in jobs.iter().map(|job| &job.session).chain([&root]).collect::<BTreeSet<_>>() {
        let messages = store.messages(session, 0).await?;
        let own: Vec<_> = jobs.iter().filter(|job| job.session == *session).collect();
        check_endings(&messages, &own)
            .and_then(|()| check_calls(&messages))
            .with_context(|| format!("in {messages:#?}"))?;
    }
    let firings = mentions(&store.messages(&root, 0).await?, WAKE_PROMPT);
    let pending = store.wakes(&root).await?.len();
    ensure!(firings + pending == 1, "the wake fired {firings} times, and {pending} are left");
    Ok(())
}

fn is_true(job: &JobRecord, began: bool, was_cut_off: bool) -> bool {
    let exited = |code| began && job.status.exit_code == Some(code) && job.text.trim() == name(job);
    match (name(job), job.status.state) {
        ("subagent", state) => state == JobState::Completed && job.text == SUBAGENT_ANSWER,
        ("detached", JobState::Lost) => was_cut_off && !began,
        (_, JobState::Lost) => was_cut_off && job.status.exit_code.is_none(),
        ("detached", JobState::Failed) => exited(7),
        ("background", JobState::Failed) => exited(3),
        ("foreground" | "nested", JobState::Completed) => exited(0),
        ("service", JobState::Stopped) => true,
        _ => false,
    }
}

fn mentions(messages: &[Message], text: &str) -> usize {
    let prompts = messages.iter().filter(|message| matches!(message, Message::User { .. }));
    prompts.filter_map(Message::text).map(|prompt| prompt.matches(text).count()).sum()
}

/// Each ending is in one message, both by the host's account and in what the model reads.
fn check_endings(messages: &[Message], jobs: &[&JobRecord]) -> Result<()> {
    let announced = messages.iter().flat_map(Message::ended_jobs).count();
    ensure!(announced == jobs.len(), "{announced} endings for {} jobs", jobs.len());
    for JobRecord { status, .. } in jobs {
        let carrier = messages.iter().find(|message| message.ended_jobs().contains(&status.job));
        let (says_state, notices) = match carrier {
            Some(Message::User { text, .. }) => {
                let notice = text.lines().find(|line| line.contains(status.job.as_str()));
                (notice.is_some_and(|line| line.contains(&format!("\"{}\"", status.state))), 1)
            }
            Some(Message::ToolResult { output, .. }) => {
                (output["state"] == status.state.as_str(), 0)
            }
            _ => bail!("{} was not announced", status.job),
        };
        ensure!(says_state, "{} was not announced as {}", status.job, status.state);
        let field = format!("\"job\":\"{}\"", status.job);
        ensure!(mentions(messages, &field) == notices, "{} is repeated", status.job);
    }
    Ok(())
}

/// As providers require, each call has one result, before any other message.
fn check_calls(messages: &[Message]) -> Result<()> {
    let mut open = BTreeSet::new();
    for message in messages {
        match message {
            Message::ToolResult { call, .. } => ensure!(open.remove(call), "{call} is not open"),
            _ if !open.is_empty() => break,
            Message::Assistant { calls, .. } => open.extend(calls.iter().map(|call| &call.id)),
            _ => {}
        }
    }
    ensure!(open.is_empty(), "{open:?} have no result");
    Ok(())
}
