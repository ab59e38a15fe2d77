//! The rebuild rules: kept plugins notice nothing, what restarts, and what has died (invariant 10).

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use scopetree::Layer;
use scopetree_host::testing::{ScriptedModel, TestHost, host_builder};
use scopetree_host::*;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::support::*;

/// A tool that takes `secs`, and gives `answer`.
fn napping(name: &str, answer: impl Into<String>) -> Tool {
    let answer = answer.into();
    Tool::from_spec(
        ToolSpec::new(name, "", json!({ "type": "object" })),
        async move |_, input: Value| {
            pass(input["secs"].as_u64().unwrap_or(0)).await;
            Ok(answer)
        },
    )
}

/// Takes `seconds` to start, and has a tool of its own name that answers its revision.
fn offering(id: &'static str, revision: &'static str, seconds: u64) -> PluginEntry {
    let activate = async move |plugin: Activation| {
        pass(seconds).await;
        Ok(plugin.tool(napping(id, revision))?)
    };
    PluginEntry::from_fn(id, activate).revision(revision).needs(Needs::nothing())
}

fn wrapping(id: &'static str, tool: &'static str) -> PluginEntry {
    let entry = PluginEntry::from_fn(id, async move |plugin: Activation| {
        let inner = anyhow::Context::context(plugin.earlier_tool(tool), "nothing to wrap")?;
        Ok(plugin
            .replace_tool(Tool::from_spec(inner.spec().clone(), async move |call, input| {
                Ok(format!("{id} {:?}", inner.invoke(call, input).await?))
            }))?)
    });
    entry.needs(Needs::nothing().tool(tool))
}

async fn affected(list: impl IntoIterator<Item = PluginEntry>) -> TestHost {
    let test = TestHost::start([]).await;
    test.location().set_reload(Reload::Affected);
    assert_eq!(test.rebuild(list).await.problems, []);
    test
}

async fn timed<T>(work: impl Future<Output = T>) -> (T, u64) {
    let began = Instant::now();
    (work.await, began.elapsed().as_secs())
}

async fn answer(test: &TestHost, tool: &str) -> (String, u64) {
    timed(test.call(tool, no_input()).map(|result| result.output.to_string())).await
}

#[tokio::test(start_paused = true)]
async fn a_kept_plugin_notices_no_rebuild() {
    let hanging = PluginEntry::from_fn("hanging", |_| pending());
    let test = TestHost::start([offering("kept", "1", 0)]).await;
    let session = test.agent(ScriptedModel::new().call("kept", no_input()).say("done")).await;
    test.rebuild_after(secs(1), [offering("kept", "1", 0), hanging]);
    let meanwhile = async {
        pass(2).await;
        assert_eq!(timed(ask(&session).map(|it| it.1.is_success())).await, (true, 0));
    };
    let (long, ()) = tokio::join!(timed(test.call("kept", json!({ "secs": 60 }))), meanwhile);
    assert_eq!((long.0.is_error, long.1), (false, 60));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_kept_call_outlives_the_restart_of_its_hooks_and_the_new_ones_see_its_result() {
    let marking = |mark: &'static str| {
        let entry = plugin("marking", move |plugin| {
            plugin.before_call(async |_, _| Ok(Decision::Allow))?;
            plugin.map_result(async move |_, _, _| Ok(ToolResult::new(mark.into(), false)))
        });
        entry.revision(mark).guard()
    };
    let test = TestHost::start([offering("kept", "1", 0), marking("old")]).await;
    let rebuild = async {
        pass(1).await;
        timed(test.rebuild([offering("kept", "1", 0), marking("new")])).await.1
    };
    let (result, took) = tokio::join!(test.call("kept", json!({ "secs": 30 })), rebuild);
    assert_eq!((&result.output["text"], took), (&json!("new"), 0));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn work_waits_only_for_the_restarting_plugins_that_concern_it() {
    // What the restarting plugin has, and how long a call and a model request then wait.
    let cases = [
        ("nothing", 0, 0),
        ("guard", 4, 4),
        ("another tool", 0, 4),
        ("wrapper", 4, 4),
        ("instructions", 0, 4),
        ("before_call", 4, 0),
        ("after_call", 4, 0),
        ("map_result", 4, 0),
        ("before_model", 0, 4),
        ("on_compact", 0, 0),
    ];
    for (has, call_waits, request_waits) in cases {
        let restarting = PluginEntry::from_fn("restarting", async move |plugin: Activation| {
            pass(5).await;
            Ok(match has {
                "another tool" => plugin.tool(napping("other", "")),
                "wrapper" => plugin.replace_tool(napping("kept", "wrapped")),
                "instructions" => plugin.instructions("Be kind."),
                "before_call" => plugin.before_call(async |_, _| Ok(Decision::Allow)),
                "after_call" => plugin.after_call(async |_, _, _| Ok(())),
                "map_result" => plugin.map_result(async |_, _, result| Ok(result)),
                "before_model" => plugin.before_model(async |_, call| Ok(call)),
                "on_compact" => plugin.on_compact(async |_, plan| Ok(plan)),
                _ => Ok(()),
            }?)
        });
        let restarting = if has == "guard" { restarting.guard() } else { restarting };
        let test = TestHost::start([offering("kept", "1", 0), restarting.clone()]).await;
        let session = test.agent(ScriptedModel::new().say("done")).await;
        test.rebuild_after(secs(1), [offering("kept", "1", 0), restarting.revision("2")]);
        pass(2).await;
        let (call, request) = tokio::join!(answer(&test, "kept"), timed(ask(&session)));
        assert_eq!((call.1, request.1), (call_waits, request_waits), "{has}");
        pass(9).await;
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_gets_in_between_rebuilds_that_follow_each_other() {
    let test = TestHost::start([offering("a", "0", 0)]).await;
    for revision in ["1", "2", "3"] {
        test.rebuild_after(secs(1), [offering("a", revision, 5)]);
    }
    pass(2).await;
    assert_eq!(answer(&test, "a").await.1, 4);
    pass(60).await;
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn only_the_affected_plugins_restart_and_independent_ones_start_together() {
    let list = |a, c| {
        [
            offering("a", a, 5),
            offering("b", "1", 5),
            wrapping("w", "a"),
            offering("c", c, 5),
            idle("any"),
        ]
    };
    let (test, took) = timed(affected(list("1", "1"))).await;
    assert_eq!(took, 5);
    assert_eq!(
        json!(test.rebuild(list("2", "1")).await),
        json!({ "kept": ["b", "c"], "closed": ["any", "w", "a"], "started": ["a", "w", "any"], "failed": [] })
    );
    assert_eq!(test.rebuild(list("2", "2")).await.started, ["c", "any"]);

    // A new wrapper in between becomes a provider of the later one.
    let mut longer = list("2", "2").to_vec();
    longer.insert(1, wrapping("v", "a"));
    assert_eq!(test.rebuild(longer).await.started, ["v", "w", "any"]);
    let text = answer(&test, "a").await.0;
    assert!(text.contains("\"w ") && text.contains("v "), "{text}");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn hooks_follow_the_list_although_their_plugins_are_kept() {
    let signing = |id: &'static str| {
        let sign = async move |_, text| Ok(Prompt::Accept(format!("{text} {id}")));
        plugin(id, move |plugin| plugin.on_input(sign)).needs(Needs::nothing())
    };
    let test = affected([signing("a"), signing("b")]).await;
    assert_eq!(test.rebuild([signing("b"), signing("a")]).await.kept, ["b", "a"]);
    assert_eq!(ask(&test.agent(echoing(ScriptedModel::new())).await).await.1.text, "heard: go b a");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_plugin_that_declares_its_needs_sees_no_other_service() {
    let provider = plugin("provider", |plugin| plugin.provide(Arc::new(7_u8)));
    let user = PluginEntry::from_fn("user", async |it: Activation| {
        Ok(it.services().require::<u8>().map(drop)?)
    });
    let test =
        affected([provider.clone(), user.clone().needs(Needs::nothing().service::<u8>())]).await;
    let rebuild =
        test.rebuild([provider, user.revision("2").needs(Needs::nothing().tool("t"))]).await;
    assert!(rebuild.problems[0].message.contains("u8"));
    test.close().await;
}

/// Whatever the edits, both modes end with what a fresh start of the last list gives.
#[tokio::test(start_paused = true)]
async fn any_series_of_lists_ends_like_a_fresh_start() {
    const IDS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
    // A plugin provides a text, or wraps or offers the tool, with all that it has found in it.
    let entry = |id: &'static str, revision: u8| {
        let entry = plugin(id, move |plugin| {
            let service = plugin.services().get::<String>().filter(|_| revision & 1 > 0);
            let inner = (revision & 2 > 0).then(|| plugin.earlier_tool("t")).flatten();
            let seen =
                format!("{id}({service:?} {:?})", inner.as_ref().map(|it| &it.spec().description));
            plugin.instructions(&seen)?;
            let tool = Tool::new("t", &seen, async |_, _: NoArguments| Ok(()));
            match (revision & 2 > 0, inner) {
                (true, Some(_)) => plugin.replace_tool(tool),
                (true, None) => plugin.tool(tool),
                (false, _) => plugin.provide(Arc::new(seen)),
            }
        });
        let needs =
            if revision & 1 > 0 { Needs::nothing().service::<String>() } else { Needs::nothing() };
        let needs = if revision & 2 > 0 { needs.tool("t") } else { needs };
        if revision & 4 > 0 { entry.needs(needs) } else { entry }.revision(revision.to_string())
    };
    for seed in 0..60 {
        let mut dice = fastrand::Rng::with_seed(seed);
        let test = TestHost::start([]).await;
        test.location().set_reload(if seed % 4 == 0 { Reload::Suffix } else { Reload::Affected });
        let mut list: Vec<_> = IDS.iter().map(|id| (*id, dice.u8(..8))).collect();
        for _ in 0..6 {
            let (one, other) = (dice.usize(..6), dice.usize(..6));
            if dice.bool() {
                list.swap(one, other)
            } else {
                list[one].1 = dice.u8(..8)
            }
            let listed = || list.iter().enumerate().filter(|(place, _)| *place != other || one > 1);
            let entries = || listed().map(|(_, (id, revision))| entry(id, *revision));
            assert_eq!(test.rebuild(entries()).await.problems, [], "seed {seed}");
            let fresh = TestHost::start(entries()).await;
            assert_eq!(
                test.location().offer().await,
                fresh.location().offer().await,
                "seed {seed}"
            );
            fresh.close().await;
        }
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn concurrent_layers_and_services_are_all_provided() {
    let provider = PluginEntry::from_fn("provider", async |plugin: Activation| {
        plugin.provide(Arc::new("old"))?;
        let one = Layer::new(async |_, _| slept(1).await.map(|_| Arc::new(1_u8)));
        let two = Layer::new(async |_, _| slept(2).await.map(|_| Arc::new(2_u16)));
        let meanwhile = async { plugin.provide(Arc::new("new")) };
        tokio::try_join!(plugin.provide_layer(&one), plugin.provide_layer(&two), meanwhile)?;
        Ok(())
    });
    let (user, handle) = handing_out("user");
    let test = TestHost::start([provider, user]).await;
    let services = handle().services();
    assert!(services.get::<u8>().is_some() && services.get::<u16>().is_some());
    assert_eq!(services.get::<&str>().as_deref(), Some(&"new"));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_fiber_that_a_tool_or_a_hook_forks_only_queues_a_rebuild() {
    async fn from_a_fiber(scope: scopetree::Scope, session: Session) -> anyhow::Result<()> {
        let rebuild = async move |_| Ok(session.location().activate([idle("next")]).await?.queued);
        anyhow::ensure!(scope.fork("rebuild", rebuild).join().await?);
        Ok(())
    }
    let entry = plugin("self", |plugin| {
        plugin.tool(Tool::new("t", "", |call: ToolCall, _: NoArguments| {
            from_a_fiber(call.scope().clone(), call.session().clone())
        }))?;
        plugin.on_input(async |session, text| {
            scopetree::scoped("own", |scope| from_a_fiber(scope, session)).await?;
            Ok(Prompt::Accept(text))
        })
    });
    let test = TestHost::start([entry.clone()]).await;
    assert_eq!(answer(&test, "t").await, ("{}".into(), 0));
    pass(1).await;
    assert_eq!(test.rebuild([entry]).await.closed, ["next"]);
    assert_eq!(timed(ask(&test.agent(ScriptedModel::new().say("hi")).await)).await.1, 0);
    test.close().await;
}

#[tokio::test]
async fn a_destructor_that_blocks_is_named_at_the_teardown_deadline() {
    /// Blocks its thread until the test lets go.
    struct Blocks(parking_lot::Mutex<std::sync::mpsc::Receiver<()>>);
    impl Drop for Blocks {
        fn drop(&mut self) {
            let _ = self.0.lock().recv();
        }
    }
    for holder in ["tool", "hook", "service", "plugin"] {
        let (let_go, waits) = std::sync::mpsc::channel();
        let slot = Arc::new(parking_lot::Mutex::new(Some(Arc::new(Blocks(waits.into())))));
        let entry = plugin("blocking", move |plugin| {
            let Some(value) = slot.lock().take_if(|_| holder != "plugin") else { return Ok(()) };
            let uses = async move |_value: Arc<Blocks>| anyhow::Ok(());
            match holder {
                "tool" => plugin.tool(Tool::new("t", "", move |_, _: NoArguments| uses(value))),
                "hook" => plugin.after_call(move |_, _, _| uses(value)),
                _ => plugin.provide(value),
            }
        });
        let deadlines = Deadlines::new().teardown(Duration::from_millis(200));
        let test = TestHost::start_with(Host::builder().deadlines(deadlines), [entry]).await;
        let rebuild = test.rebuild([offering("next", "1", 0)]).await;
        assert_eq!(
            (&*rebuild.problems[0].plugin, &*rebuild.started[0]),
            ("blocking", "next"),
            "{holder}"
        );
        drop(let_go);
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_provider_waits_in_the_tree_for_a_plugin_that_overruns_its_teardown() {
    for closes_host in [false, true] {
        let log = Log::default();
        let closing = |id: &'static str, seconds: u64| {
            let log = log.clone();
            plugin(id, move |plugin| {
                plugin.scope().defer(async move |_| slept(seconds).await.and(log.note(id)))?;
                if id == "bystander" { Ok(()) } else { plugin.provide(Arc::new(id)) }
            })
        };
        let list =
            [closing("base", 0), closing("pool", 0), closing("bystander", 0), closing("user", 25)];
        let test = TestHost::start_with(host_builder(), list).await;
        if closes_host {
            test.location().close().await.unwrap_err();
        } else {
            let (rebuild, took) = timed(test.rebuild([offering("next", "1", 0)])).await;
            assert!(took == 10 && rebuild.problems[1].message.contains("waits for user@1"));
            assert_eq!((count_scopes(&test, "pool@1"), answer(&test, "next").await.1), (1, 0));
            pass(60).await;
        }
        assert_eq!(log.take(), ["bystander", "user", "pool", "base"]);
        test.close().await;
    }
}

/// Its fiber fails after five seconds in the first run, and the next `refusals` starts fail.
fn mortal(refusals: u32) -> PluginEntry {
    let starts = Arc::new(AtomicU32::new(0));
    PluginEntry::from_fn("mortal", async move |plugin: Activation| {
        let start = starts.fetch_add(1, Ordering::SeqCst);
        anyhow::ensure!(start == 0 || start > refusals, "connection refused");
        // A failure that it has handled is no death.
        plugin
            .scope()
            .fork("joined", async |_| Err::<(), _>(anyhow::anyhow!("no")))
            .join()
            .await
            .ok();
        plugin.scope().fork("reader", async move |_| {
            slept(if start == 0 { 5 } else { 9999 }).await?;
            Err::<(), _>(anyhow::anyhow!("broken pipe"))
        });
        Ok(plugin.tool(napping("mortal", format!("start {start}")))?)
    })
}

#[tokio::test(start_paused = true)]
async fn a_plugin_whose_fiber_dies_is_listed_as_failed() {
    let test = TestHost::start([mortal(0)]).await;
    assert_eq!(test.location().plugins()[0].error, None);
    pass(60).await;
    let listed = test.location().plugins().remove(0);
    assert!(listed.active && listed.error.unwrap().contains("broken pipe"));
    assert!(answer(&test, "mortal").await.0.contains("start 0"));
    assert!(test.leftovers().await[0].contains("broken pipe"));
}

#[tokio::test(start_paused = true)]
async fn a_dead_plugin_restarts_with_a_backoff_and_only_its_users_go_with_it() {
    let backoff = Backoff::new().first(secs(20));
    let list = [mortal(2).backoff(backoff), wrapping("user", "mortal"), work()];
    let test = TestHost::start(list).await;
    pass(6).await;
    let listed = test.location().plugins();
    assert_eq!(listed.iter().map(|it| it.active).collect::<Vec<_>>(), [false, false, true]);
    assert!(listed[0].error.as_ref().unwrap().contains("broken pipe"));
    assert_eq!(test.location().offer().await.tools.len(), 3);
    let (refusal, took) = answer(&test, "mortal").await;
    assert!(refusal.contains("has failed") && took == 0, "{refusal}");

    // The starts are at 25, 65 and 125 s. A call waits for one that is near.
    pass(114).await;
    let (text, took) = answer(&test, "mortal").await;
    assert!(text.contains("user") && text.contains("start 3") && took == 5, "{text} after {took}");
    assert!(test.location().plugins().iter().all(|it| it.active && it.error.is_none()));
    assert_eq!(count_scopes(&test, "work@1"), 1);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_backoff_can_give_up() {
    let test = TestHost::start([mortal(2).backoff(Backoff::new().times(2))]).await;
    pass(600).await;
    assert!(test.location().plugins()[0].error.as_ref().unwrap().contains("connection refused"));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_plugin_restarts_alone_when_it_says_that_it_has_changed_also_while_it_is_failed() {
    struct Watching(Arc<Notify>, AtomicU32);
    #[async_trait]
    impl Plugin for Watching {
        fn id(&self) -> &str {
            "watching"
        }
        fn changed(&self, _: &Location) -> Option<BoxFuture<'static, ()>> {
            Some(self.0.clone().notified_owned().boxed())
        }
        async fn activate(&self, _: Activation) -> anyhow::Result<()> {
            anyhow::ensure!(self.1.fetch_add(1, Ordering::SeqCst) != 1, "syntax error");
            Ok(())
        }
    }
    let edits = Arc::new(Notify::new());
    let test = TestHost::start([Watching(edits.clone(), 0.into()).into(), work()]).await;
    for is_active in [false, true] {
        edits.notify_one();
        pass(1).await;
        assert_eq!(test.location().plugins()[0].active, is_active);
    }
    assert_eq!((count_scopes(&test, "watching@3"), count_scopes(&test, "work@1")), (1, 1));
    test.close().await;
}
