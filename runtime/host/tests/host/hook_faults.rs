//! Every hook with an error, a panic, a hang, and a rebuild in its middle.

use std::future::pending;
use std::time::Duration;

use scopetree_host::testing::{ScriptedModel, TestHost};
use scopetree_host::*;
use serde_json::json;

use crate::support::*;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    OnSession,
    OnInput,
    BeforeModel,
    BeforeCall,
    MapResult,
    AfterCall,
    MapNotice,
    BeforeFinish,
    OnCompact,
    OnEvent,
}
use Kind::*;

const KINDS: [Kind; 10] = [
    OnSession,
    OnInput,
    BeforeModel,
    BeforeCall,
    MapResult,
    AfterCall,
    MapNotice,
    BeforeFinish,
    OnCompact,
    OnEvent,
];

/// A plugin with one hook, which behaves as `how` says and changes nothing. It logs each run that
/// gets to its end, and whether its plugin was still open then.
fn hooked(kind: Kind, how: &'static str, log: &Log) -> PluginEntry {
    let log = log.clone();
    let entry = plugin("hooked", move |plugin| {
        let scope = plugin.scope().clone();
        let act = async move || {
            match how {
                "error" => anyhow::bail!("the secret"),
                "panic" => panic!("the secret"),
                "hang" | "outlasts" => pending().await,
                "slow" => pass(2).await,
                _ => {}
            }
            log.note(if scope.is_closed() { "after its plugin" } else { how })
        };
        match how {
            "outlasts" => plugin.hook_deadline(secs(3600))?,
            "dies" => plugin.fail("its process has died"),
            _ => {}
        }
        match kind {
            OnSession => plugin.on_session(async move |_, _| act().await),
            OnInput => plugin.on_input(async move |_, it| act().await.and(Ok(Prompt::Accept(it)))),
            BeforeModel => plugin.before_model(async move |_, it| act().await.and(Ok(it))),
            BeforeCall => {
                plugin.before_call(async move |_, _| act().await.and(Ok(Decision::Allow)))
            }
            MapResult => plugin.map_result(async move |_, _, it| act().await.and(Ok(it))),
            AfterCall => plugin.after_call(async move |_, _, _| act().await),
            MapNotice => plugin.map_notice(async move |_, _, it| act().await.and(Ok(it))),
            BeforeFinish => {
                plugin.before_finish(async move |_, _| act().await.and(Ok(Finish::Accept)))
            }
            OnCompact => plugin.on_compact(async move |_, it| act().await.and(Ok(it))),
            OnEvent => plugin.on_event(async move |_, _| act().await),
        }
    });
    entry.revision(how)
}

/// What came of a query that reaches `kind`'s hook within a second.
struct Seen {
    outcome: Result<Outcome, Error>,
    /// All events and the stored conversation, as JSON.
    text: String,
    jobs_announced: usize,
}

async fn start_with(entry: PluginEntry) -> TestHost {
    let test = TestHost::start([work()]).await;
    test.session().close().await.unwrap();
    assert_eq!(test.rebuild([work(), entry]).await.started, ["hooked"]);
    test
}

async fn play(test: &TestHost, kind: Kind) -> Seen {
    if kind == OnCompact {
        let (events, outcome) = compacted(test).await;
        return Seen { outcome: Ok(outcome), text: json!(events).to_string(), jobs_announced: 1 };
    }
    let job = json!({ "secs": u8::from(kind == MapNotice), "foreground": kind != MapNotice });
    let session = test.agent(echoing(ScriptedModel::new().call("start", job))).await;
    let outcome = async { Ok(session.query("go").await?.outcome().await) }.await;
    pass(200).await;
    let text = json!([warnings(&session, Cursor::START).await, session.messages().await.unwrap()]);
    Seen { outcome, text: text.to_string(), jobs_announced: announced(&session).await.len() }
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_guards_or_redacts_fails_closed_and_any_other_does_no_harm() {
    for (kind, how) in
        KINDS.into_iter().flat_map(|it| ["error", "panic", "hang"].map(|how| (it, how)))
    {
        let test = start_with(hooked(kind, how, &Log::default())).await;
        let Seen { outcome, text, jobs_announced } = play(&test, kind).await;
        let case = format!("{kind:?}, {how}: {outcome:?} {text}");
        let names_it = |text: &str| text.replace('\\', "").contains("a hook of plugin \"hooked\"");
        let settled = outcome.as_ref().is_ok_and(Outcome::is_success);
        let is_right = match (kind, &outcome) {
            (OnInput, Err(error)) => names_it(&error.to_string()) && !text.contains("go"),
            (BeforeModel, Ok(outcome)) => outcome.is_error && names_it(&outcome.text),
            (BeforeCall, _) => settled && names_it(&text) && jobs_announced == 0,
            (MapResult, _) => settled && names_it(&text) && !text.contains("the secret"),
            (MapNotice, _) => {
                settled
                    && names_it(&text)
                    && !text.contains("slept")
                    && !text.contains("the secret")
            }
            (BeforeFinish, Ok(outcome)) => {
                (outcome.released, outcome.code) == (Released::Ended, Some(ErrorCode::Denied))
                    && outcome.text.starts_with("heard")
            }
            (OnSession | OnCompact, _) => settled && names_it(&text),
            (AfterCall | OnEvent, _) => settled && !names_it(&text),
            _ => false,
        };
        assert!(is_right, "{case}");
        assert!(
            matches!(kind, OnInput | BeforeModel | BeforeCall) || jobs_announced == 1,
            "{case}"
        );
        assert_eq!(test.location().plugins()[1].error, None, "{case}");
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rebuild_in_the_middle_of_a_hook_skips_nothing() {
    for (kind, how) in KINDS.into_iter().flat_map(|it| ["slow", "outlasts"].map(|how| (it, how))) {
        let log = Log::default();
        let test = start_with(hooked(kind, how, &log)).await;
        test.rebuild_after(Duration::from_millis(1500), [work(), hooked(kind, "new", &log)]);
        let Seen { outcome, text, jobs_announced } = play(&test, kind).await;
        let log = log.take();
        let case = format!("{kind:?}, {how}: {log:?} {outcome:?} {text}");
        assert!(outcome.is_ok_and(|it| it.is_success()) && !text.contains("a hook of"), "{case}");
        // One that is in time finishes. Otherwise the new plugin's hook does its work.
        let first = if how == "slow" && kind != OnSession { "slow" } else { "new" };
        assert_eq!((log.first().map(String::as_str), jobs_announced), (Some(first), 1), "{case}");
        assert!(!log.contains(&"after its plugin".to_owned()), "{case}");
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_hooks_that_guard_or_redact_are_not_skipped_while_their_plugin_is_down() {
    for kind in [OnInput, BeforeModel, BeforeCall, MapResult, MapNotice, BeforeFinish] {
        let log = Log::default();
        let test = start_with(hooked(kind, "dies", &log)).await;
        pass(1).await;
        let Seen { outcome, text, .. } = play(&test, kind).await;
        let case = format!("{kind:?}: {outcome:?} {text}");
        assert!(case.contains("is not active") && log.take().is_empty(), "{case}");
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_close_in_the_middle_of_a_hook_cancels_the_call_and_blames_no_plugin() {
    for kind in [BeforeCall, MapResult] {
        let test = start_with(hooked(kind, "slow", &Log::default())).await;
        let session = test.open(SessionOptions::new()).await;
        let close = async {
            pass(1).await;
            session.close().await.unwrap();
        };
        let ((result, _), ()) =
            tokio::join!(session.call_tool("start", json!({ "secs": 0 })), close);
        assert_eq!(result.error_code(), Some(ErrorCode::Cancelled), "{kind:?}: {result:?}");
        assert!(!message(&result).contains("failed"), "{kind:?}: {result:?}");
        test.close().await;
    }
}
