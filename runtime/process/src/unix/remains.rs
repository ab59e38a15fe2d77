//! Ends what is left of a tree that has lost its keeper: its supervisor, or its group's host.

use std::{
    io,
    path::Path,
    time::{Duration, Instant},
};

use crate::shared::{
    record::Record,
    report::{Identity, Report},
    stopping::{KILL_PATIENCE, Signal},
    table::{self, Entry},
};

const LOOK_EVERY: Duration = Duration::from_millis(10);
/// A supervisor's socket closes a moment before it has gone.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

/// The last report of a tree whose supervisor we saw die, in our own PID namespace.
pub(super) async fn of_witnessed(heard: Report, dir: &Path) -> Report {
    let last = Record::read(dir).filter(Report::finished).unwrap_or(heard);
    if last.tree_empty {
        return last;
    }
    // The supervisor kept this number from reuse until a moment ago, and any member still does.
    let is_ours = last.leader != 0 && last.exit.is_none() && !leaders_pid_is_reused(&last);
    let survivors = kill(&last, is_ours.then_some(last.leader)).await;
    lost(last, survivors)
}

/// The last report of a tree that is known from its directory, or else from what we `heard`.
pub(super) async fn of_recorded(heard: Report, dir: &Path) -> Report {
    let read = || Record::read(dir).unwrap_or_else(|| heard.clone());
    let is_kept = |report: &Report| report.keeper.as_ref().is_some_and(table::is_alive);
    let (mut last, give_up_at) = (read(), Instant::now() + EXIT_PATIENCE);
    while !last.tree_empty && last.supervisor != 0 && is_kept(&last) && Instant::now() < give_up_at
    {
        tokio::time::sleep(LOOK_EVERY).await;
        last = read();
    }
    if last.tree_empty {
        return last;
    }
    let survivors = match (last.pid_space.as_deref(), table::pid_space().as_deref()) {
        (Some(theirs), Some(ours)) if theirs == ours && is_kept(&last) => {
            ids(table::relatives(&last.left, &[]).unwrap_or_default())
        }
        (Some(theirs), Some(ours)) if theirs == ours => {
            let mut survivors = kill(&last, None).await;
            let suspects = suspects(&last, &survivors);
            survivors.extend(doubtful(suspects, "perhaps a stranger"));
            survivors
        }
        (Some(theirs), Some(ours)) if boot(theirs) != boot(ours) => Vec::new(),
        _ => doubtful(last.left.clone(), "last seen out of this host's reach").collect(),
    };
    lost(last, survivors)
}

fn boot(pid_space: &str) -> Option<&str> {
    pid_space.split('/').next()
}

fn lost(last: Report, left: Vec<Identity>) -> Report {
    tracing::warn!(pid = last.leader, "a process has lost its supervisor");
    Report { left, lost: true, output_ended: true, ..last }
}

fn ids(entries: Vec<Entry>) -> Vec<Identity> {
    entries.into_iter().map(|entry| entry.id).collect()
}

fn doubtful(ids: Vec<Identity>, doubt: &str) -> impl Iterator<Item = Identity> {
    ids.into_iter().map(move |id| Identity { name: format!("{}, {doubt}", id.name), ..id })
}

fn leaders_pid_is_reused(report: &Report) -> bool {
    let is_stranger = |now: Entry| now.alive && !report.left.iter().any(|id| id.is(&now.id));
    !report.left.is_empty() && Entry::read(report.leader).is_some_and(is_stranger)
}

/// Who is in a session with the leader's number, with nothing to prove that it is the same session.
fn suspects(report: &Report, besides: &[Identity]) -> Vec<Identity> {
    if report.leader == 0 || leaders_pid_is_reused(report) {
        return Vec::new();
    }
    let mut suspects = ids(table::relatives(&[], &[report.leader]).unwrap_or_default());
    suspects.retain(|id| !besides.contains(id));
    suspects
}

/// Kills all that can be traced to the report's members or to `session`, and returns who is left.
async fn kill(report: &Report, session: Option<i32>) -> Vec<Identity> {
    let mut known: Vec<_> = report.left.iter().chain(&report.init).cloned().collect();
    let mut sessions = Vec::from_iter(session);
    let give_up_at = Instant::now() + KILL_PATIENCE;
    loop {
        let settled = table::relatives(&known, &sessions).is_ok_and(|remains| {
            let refused = |error: io::Error| error.kind() == io::ErrorKind::PermissionDenied;
            let refusals = remains.iter().filter(|e| e.signal(Signal::Kill).is_err_and(refused));
            let settled = refusals.count() == remains.len();
            sessions = remains.iter().map(|entry| entry.session).filter(|id| *id > 0).collect();
            // One that is hidden cannot be told from a stranger, so it is only named.
            known.retain(|id| id.started == Identity::HIDDEN && table::may_be_alive(id));
            known.retain(|id| remains.iter().all(|entry| entry.id.pid != id.pid));
            known.extend(ids(remains));
            settled
        });
        if settled || Instant::now() >= give_up_at {
            return known;
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}
