//! Lists of tasks and of wakes. One bad entry makes the whole list unknown, since leaving that
//! entry out would say that it has ended.

use std::time::{Duration, UNIX_EPOCH};

use scopetree_host::WakeSpec;
use serde_json::Value;

use super::text;

/// A subagent, shell or monitor that the CLI runs in the background.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct BackgroundTask<'a> {
    /// The id to [stop](scopetree_host::Session::stop_backend_task) it by.
    pub id: &'a str,
    /// Such as `local_agent` or `local_bash`.
    pub task_type: &'a str,
    /// What it is for.
    pub description: &'a str,
    /// Whether it is the CLI's own housekeeping, which holds no query.
    pub ambient: bool,
}

pub(super) fn tasks(list: &Value) -> Option<Vec<BackgroundTask<'_>>> {
    list.as_array()?.iter().map(|entry| task(entry, "task_id", "task_type")).collect()
}

/// The Stop hook's list, which has other names for the fields.
pub(crate) fn hook_tasks(list: &Value) -> Option<Vec<BackgroundTask<'_>>> {
    let ended = ["completed", "failed", "killed", "stopped"];
    let live = list.as_array()?.iter().filter(|entry| !ended.contains(&text(entry, "status")));
    live.map(|entry| task(entry, "id", "type")).collect()
}

fn task<'a>(entry: &'a Value, id_field: &str, type_field: &str) -> Option<BackgroundTask<'a>> {
    Some(BackgroundTask {
        id: entry[id_field].as_str().filter(|id| !id.is_empty())?,
        task_type: text(entry, type_field),
        description: text(entry, "description"),
        ambient: entry["ambient"] == true,
    })
}

/// The Stop hook's `session_crons`.
pub(crate) fn wakes(list: &Value) -> Option<Vec<(String, WakeSpec)>> {
    list.as_array()?.iter().map(wake).collect()
}

fn wake(entry: &Value) -> Option<(String, WakeSpec)> {
    let id = entry["id"].as_str().filter(|id| !id.is_empty())?;
    let (schedule, prompt) = (entry["schedule"].as_str()?, entry["prompt"].as_str()?);
    let due = (entry["next_fire_at"].as_f64())
        .and_then(|ms| UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(ms / 1000.0).ok()?));
    let spec = match (entry["recurring"].as_bool()?, due) {
        (true, _) => WakeSpec::cron(schedule, prompt),
        (false, Some(due)) => WakeSpec::at(due, prompt),
        (false, None) => WakeSpec::cron(schedule, prompt).once(),
    };
    Some((id.to_owned(), spec))
}
