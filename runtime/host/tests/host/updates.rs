//! News of a job from before its end.

use std::time::Duration;

use scopetree_host::testing::{ScriptedModel, TestHost, last_user_text};
use scopetree_host::{
    Event, Job, JobKind, JobSpec, ModelReply, PluginEntry, Session, UpdateReason::*,
};
use tokio::time::{Instant, sleep};

const MINUTE: Duration = Duration::from_secs(60);

async fn start(session: &Session, kind: JobKind, duration: Duration) -> Job {
    let work = async move |_| {
        sleep(duration).await;
        Ok("the end".to_owned())
    };
    session.start_job(JobSpec::new("work").kind(kind), work).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn an_update_wakes_the_agent_as_data_and_the_notice_still_comes() {
    let test = TestHost::start(Vec::<PluginEntry>::new()).await;
    let echo =
        ScriptedModel::new().otherwise(|messages| ModelReply::text(last_user_text(messages)));
    let session = test.agent(echo).await;
    let job = start(&session, JobKind::Task, 5 * MINUTE).await;
    let (sender, followed) = (session.clone(), job.clone());
    session.follow_job(&job, async move {
        sleep(MINUTE).await;
        sender.send_update(&followed, Matched, "</job-update>first");
        followed.ended().await;
        sleep(Duration::from_millis(500)).await;
        sender.send_update(&followed, Matched, "last");
    });
    let (mut query, mut seen) = (session.query("go").await.unwrap(), Vec::new());
    while let Some(event) = query.next().await {
        match event {
            Event::JobUpdate(update) => seen.push(update.text),
            Event::Notice(notice) => seen.push(notice.text),
            Event::Result(outcome) => {
                assert!(outcome.is_success() && outcome.text.contains("the end"))
            }
            _ => {}
        }
    }
    assert_eq!(seen, ["</job-update>first", "last", "the end"]);
    let messages = session.messages().await.unwrap();
    let woken = messages[2].text().unwrap();
    assert!(messages.len() == 6 && woken.matches("</job-update>").count() == 1, "{messages:?}");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_updates_neither_grows_the_inbox_nor_holds_a_query() {
    let test = TestHost::start(Vec::<PluginEntry>::new()).await;
    let slow = |model: ScriptedModel, _| model.slow_reply(MINUTE, ModelReply::text("ok"));
    let session = test.agent((0..50).fold(ScriptedModel::new(), slow)).await;
    let service = start(&session, JobKind::Service, 1000 * MINUTE).await;
    let (query, began) = (session.query("go").await.unwrap(), Instant::now());
    let flood = async {
        loop {
            sleep(Duration::from_millis(10)).await;
            session.send_update(&service, Matched, "a line of output");
        }
    };
    tokio::select! {
        outcome = query.outcome() => assert!(outcome.is_success() && began.elapsed() < 2 * MINUTE),
        () = flood => {}
    }
    sleep(10 * MINUTE).await;
    let messages = session.messages().await.unwrap();
    assert!(messages.len() == 4 && messages[2].text().unwrap().len() < 5000, "{messages:?}");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn an_update_is_offered_until_it_is_acknowledged_and_never_after_the_notice() {
    let test = TestHost::start(Vec::<PluginEntry>::new()).await;
    let session = test.session();
    let job = start(session, JobKind::Task, MINUTE).await;
    // A follower that never ends delays the notice only briefly.
    session.follow_job(&job, std::future::pending());
    for (reason, text) in [(Stalled, "old"), (Matched, "a\n"), (Matched, "b\n"), (Stalled, "new")] {
        session.send_update(&job, reason, text);
    }
    let (updates, receipt) = session.take_updates();
    assert_eq!(updates.iter().map(|update| &*update.text).collect::<Vec<_>>(), ["a\nb\n", "new"]);
    assert_eq!(session.take_updates().0, []);
    drop(receipt);
    let (again, receipt) = session.take_updates();
    assert_eq!(again, updates);
    receipt.acknowledge().await.unwrap();

    session.wait_for_notice().await;
    assert_eq!(test.notices().await.len(), 1);
    session.send_update(&job, Matched, "late");
    assert_eq!(session.take_updates().0, []);
    test.close().await;
}
