//! The rules that every [`Store`] keeps, as checks that any store can run.

mod records;
mod retention;
mod values;

use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use serde_json::{Value, json};

use crate::data::{JobState, Message, Wake};
use crate::job::JobSpec;
use crate::store::{JobFilter, JobQuery, JobRecord, SessionRecord, Store, Write};

/// Checks a [`Store`] against everything that the host relies on, retention included.
///
/// `open` is called once for each check, and gives an empty store.
///
/// ```
/// use scopetree_host::{store::MemoryStore, testing::store_conformance};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// store_conformance(async || MemoryStore::new()).await;
/// # }
/// ```
///
/// # Panics
///
/// If any check fails, naming each that did.
pub async fn store_conformance<S: Store, F: Future<Output = S>>(mut open: impl FnMut() -> F) {
    let mut failed = Vec::new();
    macro_rules! run {
        ($($check:path),* $(,)?) => {$(
            let store = open().await;
            match AssertUnwindSafe($check(&store)).catch_unwind().await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => failed.push(format!("{}: {error:#}", stringify!($check))),
                Err(_) => failed.push(stringify!($check).to_owned()),
            }
        )*};
    }
    run![
        records::records_come_back_as_they_went_in,
        records::deeply_nested_values_come_back,
        records::a_repeated_commit_changes_nothing,
        records::writes_to_missing_records_do_nothing,
        records::the_first_ending_stands,
        records::jobs_are_selected_in_order,
        records::sessions_are_selected_newest_first_if_at_all,
        records::a_session_has_one_live_owner,
        records::concurrent_commits_all_land,
        records::wakes_come_earliest_first,
        retention::heard_jobs_go_by_count_and_age,
        retention::closed_sessions_go_whole,
        retention::sessions_in_use_and_results_stay,
        retention::endings_without_a_result_go_with_their_session,
        retention::a_dead_hosts_session_ages_from_its_death,
        retention::abandoned_sessions_go_only_on_request,
        retention::files_of_unread_jobs_go_last,
        values::values_are_selected_in_order,
        values::values_go_with_their_session_or_keep_it,
    ];
    assert!(failed.is_empty(), "the store failed these checks:\n{}", failed.join("\n"));
}

type Checked = anyhow::Result<()>;

/// A closed top-level session, last used at time 0.
fn session(id: &str) -> SessionRecord {
    SessionRecord {
        id: id.into(),
        cwd: "/project".into(),
        parent: None,
        owner: None,
        used_ms: 0,
        messages: 0,
        backend_state: Value::Null,
    }
}

fn create(id: &str) -> Write {
    Write::CreateSession(session(id))
}

fn job(id: &str, session: &str, state: JobState) -> JobRecord {
    let mut job = JobSpec::new(id).record(&session.into(), 0);
    (job.status.job, job.status.state) = (id.into(), state);
    job
}

fn put(job: JobRecord) -> Write {
    Write::PutJob(job.into())
}

fn append(session: &str, number: u64, message: Message) -> Write {
    Write::Append { session: session.into(), number, message }
}

fn wake(id: &str, session: &str, due_ms: u64) -> Wake {
    Wake {
        id: id.into(),
        session: session.into(),
        cwd: "/project".into(),
        prompt: json!({ "wake": id }).to_string(),
        due_ms,
        cron: None,
        time_zone: None,
        mirror_of: None,
    }
}

async fn ids(store: &dyn Store, query: JobQuery) -> anyhow::Result<Vec<String>> {
    Ok(store.jobs(&query).await?.iter().map(|job| job.status.job.to_string()).collect())
}

async fn all_ids(store: &dyn Store) -> anyhow::Result<Vec<String>> {
    ids(store, JobQuery::new(JobFilter::All)).await
}
