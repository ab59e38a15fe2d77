//! The hold rule against backends that send exactly the signals under test (invariant 9).

use std::time::Duration;

use scopetree_host::testing::TestHost;
use scopetree_host::*;
use serde_json::json;
use tokio::time::Instant;

use crate::support::*;

#[derive(Clone)]
enum Step {
    Tasks(&'static [&'static str]),
    Turn,
    Say(&'static str),
    End(&'static str),
    Blank,
    Idle,
    Unrelated,
    Pause(u64),
    Quiet(u64),
    Flood,
    Exit,
    Crash,
}
use Step::*;

struct Puppet(Vec<Step>);

#[async_trait]
impl Backend for Puppet {
    async fn run(&self, link: Link) -> anyhow::Result<()> {
        let id = link.session().id();
        link.turn_started();
        link.take_input().await?;
        for step in &self.0 {
            match step {
                Tasks(ids) => link.set_tasks(ids.iter().map(|id| Task::new(*id, "task")).collect()),
                Turn => link.turn_started(),
                Say(text) => link.emit(Event::text(id, *text)).await,
                End(text) => link.turn_ended(Terminal::answer(*text)).await,
                Blank => link.turn_ended(Terminal::blank()).await,
                Idle => link.idle(),
                Unrelated => link.emit(Event::backend(id, json!({ "tasks": [] }))).await,
                Pause(seconds) => pass(*seconds).await,
                Quiet(seconds) => link.set_quiet_time(Some(secs(*seconds))),
                Flood => loop {
                    link.emit(Event::text(id, "noise")).await;
                },
                Exit => return Ok(()),
                Crash => anyhow::bail!("it broke"),
            }
        }
        std::future::pending().await
    }
}

async fn begin(steps: &[Step], options: QueryOptions) -> (TestHost, Session, Query) {
    let test = TestHost::start([]).await;
    let session =
        test.location().open(SessionOptions::new().backend(Puppet(steps.to_vec()))).await.unwrap();
    let query = session.query_with("go", options).await.unwrap();
    (test, session, query)
}

/// The events, and the outcome's text, release and second.
async fn play(steps: &[Step], options: QueryOptions) -> (Vec<Event>, Outcome, u64) {
    let began = Instant::now();
    let (test, _, query) = begin(steps, options).await;
    let (events, outcome) = drain(query).await;
    let took = began.elapsed().as_secs();
    test.close().await;
    (events, outcome, took)
}

async fn verdict(steps: &[Step], options: QueryOptions) -> (String, Released, u64) {
    let (_, outcome, took) = play(steps, options).await;
    (outcome.text, outcome.released, took)
}

#[tokio::test(start_paused = true)]
async fn after_a_drain_text_streams_and_only_the_new_terminal_is_yielded() {
    let steps = [
        Tasks(&["j"]),
        End("R1"),
        Idle,
        Tasks(&[]),
        Idle,
        Pause(30),
        Turn,
        Say("more"),
        End("R2"),
        Idle,
    ];
    let (events, outcome, took) = play(&steps, ceiling(60)).await;
    assert_eq!(texts(&events), ["more"]);
    assert!(matches!(&events[1], Event::Held { jobs, .. } if *jobs == [JobId::from("j")]));
    assert_eq!((&*outcome.text, outcome.released, took), ("R2", Released::Settled, 30));
}

#[tokio::test(start_paused = true)]
async fn a_fresh_terminal_waits_for_the_confirmation() {
    let steps = [Tasks(&["j"]), Tasks(&[]), End("R1"), Pause(1), Turn, End("R2"), Idle];
    assert_eq!(verdict(&steps, ceiling(60)).await, ("R2".into(), Released::Settled, 1));
}

#[tokio::test(start_paused = true)]
async fn a_new_task_revokes_freshness() {
    let steps = [End("R1"), Tasks(&["j"]), Tasks(&[]), Idle];
    assert_eq!(verdict(&steps, ceiling(60)).await, ("R1".into(), Released::Ceiling, 60));
}

#[tokio::test(start_paused = true)]
async fn unrelated_signals_release_nothing() {
    let steps = [Tasks(&["j"]), End("R1"), Unrelated, Idle, Turn, End("R2"), Unrelated, Idle];
    let (_, outcome, took) = play(&steps, ceiling(60)).await;
    assert_eq!(
        (outcome.released, outcome.abandoned, took),
        (Released::Ceiling, vec!["j".into()], 60)
    );
}

#[tokio::test(start_paused = true)]
async fn a_drain_with_no_further_turn_waits_for_the_ceiling_or_the_drain_grace() {
    let steps = [Tasks(&["j"]), End("R1"), Pause(5), Tasks(&[]), Idle];
    assert_eq!(verdict(&steps, ceiling(60)).await, ("R1".into(), Released::Ceiling, 60));
    let with_grace = ceiling(60).drain_grace(secs(2));
    assert_eq!(verdict(&steps, with_grace).await, ("R1".into(), Released::DrainGrace, 7));
}

#[tokio::test(start_paused = true)]
async fn a_turn_cancels_the_drain_grace() {
    let steps = [Tasks(&["j"]), End("R1"), Tasks(&[]), Pause(1), Turn, Pause(10), End("R2"), Idle];
    let options = ceiling(60).drain_grace(secs(2));
    assert_eq!(verdict(&steps, options).await, ("R2".into(), Released::Settled, 11));
}

#[tokio::test(start_paused = true)]
async fn a_blank_terminal_replaces_no_real_one() {
    let steps = [Tasks(&["j"]), End("R1"), Tasks(&[]), Blank, Idle];
    assert_eq!(verdict(&steps, ceiling(9)).await, ("R1".into(), Released::Ceiling, 9));
}

#[tokio::test(start_paused = true)]
async fn the_ceiling_starts_with_the_first_held_terminal_and_never_restarts() {
    let steps = [Tasks(&["j"]), Pause(100), End("R1"), Pause(40), Turn, End("R2")];
    assert_eq!(verdict(&steps, ceiling(60)).await, ("R2".into(), Released::Ceiling, 160));
}

#[tokio::test(start_paused = true)]
async fn a_backend_without_confirmations_is_released_after_its_quiet_time() {
    let steps = [Quiet(2), End("R1"), Pause(1), Turn, End("R2")];
    assert_eq!(verdict(&steps, ceiling(60)).await, ("R2".into(), Released::Settled, 3));
}

#[tokio::test(start_paused = true)]
async fn a_confirmation_that_never_comes_ends_at_the_ceiling() {
    assert_eq!(verdict(&[End("R1")], ceiling(60)).await, ("R1".into(), Released::Ceiling, 65));
    assert_eq!(verdict(&[End("R1"), Pause(20), Idle], ceiling(60)).await.1, Released::Settled);
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_ends_gives_its_held_terminal_or_an_error() {
    let (_, held, _) = play(&[Tasks(&["j"]), End("R1"), Crash], ceiling(60)).await;
    assert_eq!(
        (&*held.text, held.released, held.error.as_deref()),
        ("R1", Released::Ended, Some("it broke"))
    );
    assert_eq!(held.abandoned, [JobId::from("j")]);
    for (last, text) in [(Crash, "it broke"), (Exit, "the backend ended without an answer")] {
        let (_, none, _) = play(&[Say("hm"), last], ceiling(60)).await;
        assert_eq!((&*none.text, none.is_error, none.released), (text, true, Released::Ended));
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_at_a_stalled_consumer_is_bounded_and_the_ceiling_still_fires() {
    let (test, session, query) = begin(&[Tasks(&["j"]), End("R1"), Flood], ceiling(60)).await;
    pass(61).await;
    assert_eq!((session.hold(), count_scopes(&test, "backend")), (None, 0));
    let (events, outcome) = drain(query).await;
    assert!((1000..10_000).contains(&events.len()), "{} events", events.len());
    assert_eq!(outcome.released, Released::Ceiling);
    test.close().await;
}

/// On the real clock, since a paused one stands still while anything is busy.
#[tokio::test]
async fn the_ceiling_fires_through_a_flood_that_is_being_read() {
    let options = QueryOptions::new().ceiling(Duration::from_millis(20));
    let (test, _, query) = begin(&[Tasks(&["j"]), End("R1"), Flood], options).await;
    assert_eq!(query.outcome().await.released, Released::Ceiling);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn the_quiet_time_releases_nothing_while_a_notice_is_unread() {
    let steps = [Quiet(2), Pause(5), End("R1")];
    let (test, session, query) = begin(&steps, ceiling(60)).await;
    session.start_job(JobSpec::new("x"), |_| slept(1)).await.unwrap();
    assert_eq!(query.outcome().await.released, Released::Ceiling);
    test.close().await;
}

/// Its interrupt never answers, so the host closes it.
struct Deaf;

#[async_trait]
impl Control for Deaf {
    async fn interrupt(&self) -> anyhow::Result<()> {
        std::future::pending().await
    }
}

#[async_trait]
impl Backend for Deaf {
    async fn run(&self, link: Link) -> anyhow::Result<()> {
        link.set_control(Self);
        link.turn_started();
        loop {
            link.wait_for_input().await;
            link.take_input().await?;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_query_whose_backend_an_earlier_interrupt_closes_still_ends() {
    let test = TestHost::start([]).await;
    let session = test.location().open(SessionOptions::new().backend(Deaf)).await.unwrap();
    session.send("one").unwrap();
    pass(1).await;
    let late = async {
        pass(1).await;
        tokio::time::timeout(secs(999), ask(&session)).await.expect("the query ends").1
    };
    assert_eq!(tokio::join!(session.interrupt(), late).1.released, Released::Interrupted);
    test.close().await;
}

/// Runs one turn and exits.
struct OneTurn;

#[async_trait]
impl Backend for OneTurn {
    async fn run(&self, link: Link) -> anyhow::Result<()> {
        link.turn_started();
        link.take_input().await?;
        link.turn_ended(Terminal::answer(slept(5).await?)).await;
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_notice_that_a_backend_left_unread_gets_a_run_of_its_own() {
    let test = TestHost::start([]).await;
    let session = test.location().open(SessionOptions::new().backend(OneTurn)).await.unwrap();
    session.send("go").unwrap();
    session.start_job(JobSpec::new("x"), |_| slept(1)).await.unwrap();
    pass(60).await;
    assert_eq!(announced(&session).await.len(), 1);
    test.close().await;
}

struct Broken(Log);

#[async_trait]
impl Backend for Broken {
    async fn run(&self, _: Link) -> anyhow::Result<()> {
        self.0.push(slept(1).await?);
        anyhow::bail!("it cannot start")
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_cannot_start_is_tried_once_for_each_prompt() {
    let (test, runs) = (TestHost::start([]).await, Log::default());
    let options = SessionOptions::new().backend(Broken(runs.clone()));
    let session = test.location().open(options).await.unwrap();
    session.send("go").unwrap();
    pass(60).await;
    assert_eq!(ask(&session).await.1.error.as_deref(), Some("it cannot start"));
    pass(60).await;
    assert_eq!(runs.take().len(), 2);
    test.close().await;
}
