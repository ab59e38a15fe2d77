use futures::future::try_join_all;
use serde_json::json;

use super::{Checked, all_ids, append, create, ids, job, put, session, wake};
use crate::base::HostId;
use crate::data::JobState::{Completed, Failed, Lost, Running};
use crate::data::{Message, ToolUse, Wake};
use crate::store::{Claim, JobFilter, JobQuery, JobRecord, SessionRecord, Store, Write};

const AWKWARD: &str = "'); DROP TABLE jobs; --\0\"\\\n\u{1F600}";

pub(super) async fn records_come_back_as_they_went_in(store: &dyn Store) -> Checked {
    let call = ToolUse::new("shell", json!({ "command": AWKWARD, "big": u64::MAX, "half": 0.5 }));
    let messages = [
        Message::user(AWKWARD.repeat(10_000)),
        Message::assistant("", vec![call.clone()]),
        Message::tool_result(&call, json!({ "text": AWKWARD }), true),
    ];
    let job = JobRecord {
        timeout_ms: Some(u64::MAX),
        runner_state: json!([AWKWARD]),
        text: AWKWARD.into(),
        file_bytes: 1 << 40,
        ..job("job", AWKWARD, Failed)
    };
    let (id, state) = (job.session.clone(), json!({ "thread": AWKWARD }));
    let mut writes = vec![create(AWKWARD), put(job.clone())];
    writes.extend((0..).zip(&messages).map(|(n, message)| append(AWKWARD, n, message.clone())));
    writes.push(Write::SetBackendState { session: id.clone(), state: state.clone() });
    store.commit(&writes).await?;

    let expected = SessionRecord { messages: 3, backend_state: state, ..session(AWKWARD) };
    assert_eq!(store.session(&id).await?, Some(expected));
    assert_eq!(store.messages(&id, 0).await?, messages);
    assert_eq!(store.messages(&id, 2).await?, messages[2..]);
    assert_eq!(store.messages(&id, 9).await?, []);
    assert_eq!(store.job(&"job".into()).await?, Some(job));
    Ok(())
}

/// A model may send arguments as deep as a JSON parser allows, and a record adds to that depth.
pub(super) async fn deeply_nested_values_come_back(store: &dyn Store) -> Checked {
    let deep = (0..70).fold(json!(AWKWARD), |inner, n| json!({ "a": [n, inner] }));
    let message = Message::assistant("", vec![ToolUse::new("tool", deep)]);
    store.commit(&[create("s"), append("s", 0, message.clone())]).await?;
    assert!(store.messages(&"s".into(), 0).await? == [message]);
    Ok(())
}

pub(super) async fn a_repeated_commit_changes_nothing(store: &dyn Store) -> Checked {
    let writes = [
        create("s"),
        put(job("a", "s", Running)),
        put(job("a", "s", Completed)),
        append("s", 0, Message::user("first")),
        Write::Acknowledge("a".into()),
        Write::PutWake(wake("w", "s", 5)),
    ];
    store.commit(&writes).await?;
    store.commit(&writes).await?;
    store.commit(&writes[..3]).await?;
    store.commit(&[append("s", 0, Message::user("second"))]).await?;
    assert_eq!(store.messages(&"s".into(), 0).await?, [Message::user("first")]);
    let heard = JobRecord { acknowledged: true, ..job("a", "s", Completed) };
    assert_eq!(store.jobs(&JobQuery::default()).await?, [heard]);
    assert_eq!(store.wakes(&"s".into()).await?.len(), 1);
    Ok(())
}

pub(super) async fn writes_to_missing_records_do_nothing(store: &dyn Store) -> Checked {
    let writes = [
        append("s", 0, Message::user("early")),
        put(job("a", "s", Running)),
        Write::SetBackendState { session: "s".into(), state: json!(1) },
        Write::ReleaseSession { session: "s".into(), host: "h".into(), now_ms: 1 },
        Write::Acknowledge("a".into()),
        Write::RemoveJob("b".into()),
        Write::RemoveWake("w".into()),
    ];
    store.commit(&writes).await?;
    store.commit(&[]).await?;
    assert_eq!(store.session(&"s".into()).await?, None);
    assert_eq!(store.claim(&"s".into(), &"h".into()).await?, Claim::Unknown);
    assert_eq!(store.messages(&"s".into(), 0).await?, []);
    assert_eq!(store.job(&"a".into()).await?, None);
    Ok(())
}

pub(super) async fn the_first_ending_stands(store: &dyn Store) -> Checked {
    let (id, running) = ("a".into(), job("a", "s", Running));
    let stopping = JobRecord { stopping: true, ..running.clone() };
    store.commit(&[create("s"), put(running), put(stopping.clone())]).await?;
    store.commit(&[Write::Acknowledge("a".into())]).await?;
    assert_eq!(store.job(&id).await?, Some(stopping), "a running job cannot be heard of");
    for state in [Completed, Lost, Running] {
        store.commit(&[put(job("a", "s", state))]).await?;
        assert_eq!(store.job(&id).await?, Some(job("a", "s", Completed)));
    }
    Ok(())
}

pub(super) async fn jobs_are_selected_in_order(store: &dyn Store) -> Checked {
    store.commit(&[create("s"), create("t")]).await?;
    for (id, session) in [("z", "s"), ("y", "t"), ("x", "s"), ("w", "t"), ("v", "s"), ("u", "s")] {
        store.commit(&[put(job(id, session, Running))]).await?;
    }
    let ends = [("w", "t"), ("x", "s"), ("z", "s"), ("v", "s")];
    store.commit(&ends.map(|(id, session)| put(job(id, session, Failed)))).await?;
    store.commit(&[Write::Acknowledge("x".into())]).await?;
    let (all, s) = (JobQuery::default, "s".into());
    let (running, unread) = (JobQuery::new(JobFilter::Running), JobQuery::new(JobFilter::Unread));
    assert_eq!(ids(store, all()).await?, ["z", "y", "x", "w", "v", "u"]);
    assert_eq!(ids(store, all().newest(2)).await?, ["v", "u"]);
    assert!(ids(store, all().newest(0)).await?.is_empty());
    assert_eq!(ids(store, all().session(&s).newest(3)).await?, ["x", "v", "u"]);
    assert_eq!(ids(store, running.clone()).await?, ["y", "u"]);
    assert_eq!(ids(store, running.session(&s)).await?, ["u"]);
    assert_eq!(ids(store, unread.clone()).await?, ["z", "w", "v"]);
    assert_eq!(ids(store, unread.session(&s).newest(usize::MAX)).await?, ["z", "v"]);
    store.commit(&[Write::RemoveJob("u".into())]).await?;
    assert_eq!(ids(store, all().session(&s)).await?, ["z", "x", "v"]);
    Ok(())
}

pub(super) async fn a_session_has_one_live_owner(store: &dyn Store) -> Checked {
    let (id, one, two) = ("s".into(), HostId::from("one"), HostId::from("../Two"));
    let owned = |host: &HostId| SessionRecord { owner: Some(host.clone()), ..session("s") };
    let release = |host: &HostId| {
        [Write::ReleaseSession { session: "s".into(), host: host.clone(), now_ms: 7 }]
    };
    store.join(&one).await?;
    store.join(&two).await?;
    store.commit(&[Write::CreateSession(owned(&one))]).await?;
    store.commit(&release(&two)).await?;
    assert_eq!(store.claim(&id, &two).await?, Claim::HeldBy(one.clone()));
    assert_eq!(store.claim(&id, &one).await?, Claim::Granted(owned(&one)));

    store.leave(&one).await?;
    assert_eq!(store.session(&id).await?, Some(session("s")), "its owner has gone");
    assert_eq!(store.claim(&id, &two).await?, Claim::Granted(owned(&two)));
    store.commit(&release(&two)).await?;
    assert_eq!(store.session(&id).await?, Some(SessionRecord { used_ms: 7, ..session("s") }));

    store.join(&one).await?;
    let claims = try_join_all([store.claim(&id, &one), store.claim(&id, &two)]).await?;
    assert_eq!(claims.iter().filter(|claim| matches!(claim, Claim::Granted(_))).count(), 1);
    Ok(())
}

pub(super) async fn concurrent_commits_all_land(store: &dyn Store) -> Checked {
    let sessions = (0..100).map(async |n| {
        let id = format!("s{n}");
        store.commit(&[create(&id), put(job(&id, &id, Completed))]).await?;
        let heard = Write::Acknowledge(id.as_str().into());
        store.commit(&[append(&id, 0, Message::user(&id)), heard]).await?;
        assert_eq!(store.messages(&id.as_str().into(), 0).await?, [Message::user(&id)]);
        anyhow::Ok(())
    });
    try_join_all(sessions).await?;
    assert_eq!(all_ids(store).await?.len(), 100);
    assert!(ids(store, JobQuery::new(JobFilter::Unread)).await?.is_empty());
    Ok(())
}

pub(super) async fn wakes_come_earliest_first(store: &dyn Store) -> Checked {
    let (late, early, other) = (wake("a", "s", 30), wake("b", "s", 10), wake("c", "t", 20));
    let elsewhere = Wake { cwd: "/elsewhere".into(), ..wake("d", "u", 1) };
    store.commit(&["s", "t", "u"].map(create)).await?;
    store.commit(&[&late, &early, &other, &elsewhere].map(|w| Write::PutWake(w.clone()))).await?;
    assert_eq!(store.wakes(&"s".into()).await?, [early.clone(), late]);
    assert_eq!(store.due_wakes("/project".as_ref(), 20).await?, [early, other]);

    let moved = Wake { cron: Some("* * * * *".into()), ..wake("b", "s", 70) };
    store.commit(&[Write::PutWake(moved.clone()), Write::RemoveWake("a".into())]).await?;
    assert_eq!(store.wakes(&"s".into()).await?, [moved]);
    assert_eq!(store.due_wakes("/elsewhere".as_ref(), u64::MAX).await?, [elsewhere]);
    Ok(())
}

pub(super) async fn sessions_are_selected_newest_first_if_at_all(store: &dyn Store) -> Checked {
    use crate::base::{Error, ErrorCode};
    use crate::store::SessionQuery;

    if let Err(error) = store.sessions(&SessionQuery::new()).await
        && error.downcast_ref().map(Error::code) == Some(ErrorCode::Unsupported)
    {
        return Ok(());
    }
    let used = |id, used_ms| SessionRecord { used_ms, ..session(id) };
    let sessions = [
        used("unread", 1),
        used("heard", 5),
        used("running", 2),
        used("talked", 3),
        SessionRecord { backend_state: json!({}), ..used("backend", 4) },
        SessionRecord { cwd: "/other".into(), ..used("elsewhere", 6) },
        SessionRecord { parent: Some("talked".into()), ..used("subagent", 7) },
    ];
    store.commit(&sessions.clone().map(Write::CreateSession)).await?;
    let heard = JobRecord { acknowledged: true, ..job("a", "heard", Completed) };
    let jobs = [heard, job("b", "unread", Completed), job("c", "running", Running)];
    store.commit(&jobs.map(put)).await?;
    store.commit(&[append("talked", 0, Message::user("hi"))]).await?;
    let here = SessionQuery::new().cwd("/project");
    for (query, expected) in [
        (SessionQuery::new().newest(2), "elsewhere heard"),
        (here.clone(), "heard backend talked running unread"),
        (here.clone().without_conversation(), "heard running unread"),
        (here.clone().with_conversation(), "backend talked"),
        (here.clone().after(4, &"backend".into()).newest(2), "talked running"),
        (SessionQuery::new().after(2, &"zebra".into()), "running unread"),
        (here.with_pending_jobs(), "running unread"),
    ] {
        let found = store.sessions(&query).await?;
        assert_eq!(found.iter().map(|s| s.id.as_str()).collect::<Vec<_>>().join(" "), expected);
    }
    assert_eq!(store.sessions(&SessionQuery::new().cwd("/other")).await?, sessions[5..6]);
    Ok(())
}
