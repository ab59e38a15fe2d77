use std::time::Duration;

use super::{Checked, all_ids, append, create, job, put, session, wake};
use crate::data::JobState::{Completed, Failed, Lost, Running, Stopped, TimedOut};
use crate::data::Message;
use crate::store::{JobRecord, Retention, SessionRecord, Store, Write};

const NOW: u64 = 1000;

fn keep_nothing() -> Retention {
    Retention::new().age(Duration::ZERO).jobs(0).sessions(0)
}

fn for_ms(age: u64) -> Retention {
    Retention::new().age(Duration::from_millis(age))
}

fn heard(id: &str, session: &str) -> JobRecord {
    JobRecord { acknowledged: true, file_bytes: 10, ..job(id, session, Completed) }
}

fn owned(id: &str, host: &str) -> Write {
    Write::CreateSession(SessionRecord { owner: Some(host.into()), ..session(id) })
}

fn subagent(id: &str, parent: &str) -> SessionRecord {
    SessionRecord { parent: Some(parent.into()), ..session(id) }
}

/// The jobs whose files go, sorted.
async fn prune(store: &dyn Store, retention: Retention) -> anyhow::Result<Vec<String>> {
    let mut files: Vec<_> =
        store.prune(&retention, NOW).await?.iter().map(ToString::to_string).collect();
    files.sort();
    Ok(files)
}

async fn remaining<'a>(store: &dyn Store, sessions: &[&'a str]) -> anyhow::Result<Vec<&'a str>> {
    let mut found = Vec::new();
    for &id in sessions {
        found.extend(store.session(&id.into()).await?.map(|_| id));
    }
    Ok(found)
}

pub(super) async fn heard_jobs_go_by_count_and_age(store: &dyn Store) -> Checked {
    store.join(&"host".into()).await?;
    let mut writes = vec![owned("s", "host"), put(job("unread", "s", Stopped))];
    writes.extend((0..2500).map(|n| put(heard(&format!("old{n}"), "s"))));
    let mut long = heard("long", "s");
    long.status.duration_ms = 900;
    writes.extend([put(long), put(heard("brief", "s")), put(job("running", "s", Running))]);
    store.commit(&writes).await?;

    assert!(prune(store, Retention::new()).await?.is_empty());
    assert_eq!(prune(store, Retention::new().jobs(2)).await?.len(), 2500);
    assert_eq!(all_ids(store).await?, ["unread", "long", "brief", "running"]);
    assert_eq!(prune(store, for_ms(500)).await?, ["brief"], "a job ages from its end");
    assert_eq!(prune(store, keep_nothing()).await?, ["long"]);
    assert_eq!(all_ids(store).await?, ["unread", "running"]);
    Ok(())
}

pub(super) async fn closed_sessions_go_whole(store: &dyn Store) -> Checked {
    let used = |id, used_ms| Write::CreateSession(SessionRecord { used_ms, ..session(id) });
    let mut writes = vec![
        used("new", 900),
        used("old", 100),
        used("middle", 400),
        Write::CreateSession(subagent("child", "old")),
        Write::CreateSession(subagent("grandchild", "child")),
        append("grandchild", 0, Message::user("hello")),
        put(heard("a", "old")),
        put(JobRecord { file_bytes: 1, ..job("b", "grandchild", Completed) }),
    ];
    writes.extend((0..100).map(|n| create(&format!("ancient{n}"))));
    store.commit(&writes).await?;
    let all = ["new", "middle", "old", "child", "grandchild", "ancient0", "ancient99"];

    prune(store, Retention::new().sessions(3)).await?;
    assert_eq!(remaining(store, &all).await?, all[..5], "subagents are not counted");
    assert_eq!(prune(store, Retention::new().sessions(2)).await?, ["a", "b"]);
    assert_eq!(remaining(store, &all).await?, ["new", "middle"]);
    assert_eq!(store.messages(&"grandchild".into(), 0).await?, []);
    assert!(all_ids(store).await?.is_empty());
    prune(store, for_ms(500)).await?;
    assert_eq!(remaining(store, &all).await?, ["new"]);
    Ok(())
}

pub(super) async fn sessions_in_use_and_results_stay(store: &dyn Store) -> Checked {
    let closed = ["wakes", "completed", "failed", "timed_out", "detached", "parent", "watched"];
    store.join(&"host".into()).await?;
    store.commit(&closed.map(create)).await?;
    let detached = |id, session| JobRecord { recoverable: true, ..job(id, session, Running) };
    let inspected = SessionRecord { owner: Some("host".into()), ..subagent("seen", "watched") };
    let writes = [
        owned("open", "host"),
        Write::PutWake(wake("w", "wakes", 5)),
        put(job("a", "completed", Completed)),
        put(job("b", "failed", Failed)),
        put(job("c", "timed_out", TimedOut)),
        put(detached("d", "detached")),
        Write::CreateSession(subagent("child", "parent")),
        put(detached("e", "child")),
        Write::CreateSession(inspected),
    ];
    store.commit(&writes).await?;
    assert!(prune(store, keep_nothing()).await?.is_empty());
    assert_eq!(remaining(store, &closed).await?, closed);
    assert_eq!(remaining(store, &["open", "child", "seen"]).await?.len(), 3);
    assert_eq!(all_ids(store).await?, ["a", "b", "c", "d", "e"]);

    store.commit(&[Write::Acknowledge("a".into()), Write::RemoveWake("w".into())]).await?;
    prune(store, keep_nothing()).await?;
    assert_eq!(remaining(store, &closed).await?, closed[2..]);
    Ok(())
}

pub(super) async fn endings_without_a_result_go_with_their_session(store: &dyn Store) -> Checked {
    store.commit(&[create("s")]).await?;
    let jobs = [("a", Stopped), ("b", Lost), ("c", Running)];
    store.commit(&jobs.map(|(id, state)| put(job(id, "s", state)))).await?;
    prune(store, Retention::new().jobs(0)).await?;
    assert_eq!(all_ids(store).await?, ["a", "b", "c"], "a resume would still announce them");
    assert_eq!(prune(store, keep_nothing()).await?, ["c"], "an unmeasured job may have files");
    assert!(remaining(store, &["s"]).await?.is_empty());
    assert!(all_ids(store).await?.is_empty());
    Ok(())
}

pub(super) async fn a_dead_hosts_session_ages_from_its_death(store: &dyn Store) -> Checked {
    store.join(&"host".into()).await?;
    store.commit(&[owned("s", "host")]).await?;
    store.leave(&"host".into()).await?;
    prune(store, for_ms(500)).await?;
    store.prune(&for_ms(500), NOW + 400).await?;
    assert_eq!(remaining(store, &["s"]).await?, ["s"]);
    store.prune(&for_ms(500), NOW + 600).await?;
    assert!(remaining(store, &["s"]).await?.is_empty());
    Ok(())
}

pub(super) async fn abandoned_sessions_go_only_on_request(store: &dyn Store) -> Checked {
    let recent = Write::CreateSession(SessionRecord { used_ms: 900, ..session("recent") });
    store.commit(&[create("old"), create("wakes"), recent]).await?;
    let all = ["old", "recent", "wakes"];
    store.commit(&all.map(|id| put(job(id, id, Completed)))).await?;
    store.commit(&[Write::PutWake(wake("w", "wakes", 5))]).await?;
    prune(store, Retention::new().sessions(0).abandoned(Duration::MAX)).await?;
    assert_eq!(remaining(store, &all).await?, all);
    prune(store, Retention::new().abandoned(Duration::from_millis(500))).await?;
    assert_eq!(remaining(store, &all).await?, ["recent", "wakes"]);
    Ok(())
}

pub(super) async fn files_of_unread_jobs_go_last(store: &dyn Store) -> Checked {
    let unread = JobRecord { file_bytes: 10, text: "tail".into(), ..job("a", "s", Completed) };
    let jobs = [unread.clone(), heard("b", "s"), heard("c", "s")];
    store.commit(&[create("s")]).await?;
    store.commit(&jobs.map(put)).await?;
    assert!(prune(store, Retention::new().file_bytes(30)).await?.is_empty());
    assert_eq!(prune(store, Retention::new().file_bytes(29)).await?, ["b"]);
    assert_eq!(prune(store, Retention::new().file_bytes(10)).await?, ["c"]);
    assert_eq!(prune(store, Retention::new().file_bytes(0)).await?, ["a"]);
    assert_eq!(all_ids(store).await?, ["a", "b", "c"]);
    assert_eq!(store.job(&"a".into()).await?, Some(JobRecord { file_bytes: 0, ..unread }));
    Ok(())
}
