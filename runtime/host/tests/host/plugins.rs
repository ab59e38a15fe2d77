//! Activating and rebuilding the plugin list.

use std::future::pending;
use std::sync::Arc;

use scopetree::Layer;
use scopetree_host::testing::TestHost;
use scopetree_host::*;
use serde_json::json;
use tokio::time::Instant;

use crate::support::*;

/// Logs its start and its end, and has a tool of its own name that answers its revision.
fn traced(log: &Log, id: &'static str, revision: &'static str) -> PluginEntry {
    let log = log.clone();
    let activate = async move |plugin: Activation| {
        log.push(format!("+{id}{revision}"));
        plugin.scope().defer(async move |_| log.note(format!("-{id}{revision}")))?;
        plugin.tool(Tool::new(id, "", async move |_, _: NoArguments| Ok(revision)))?;
        match revision {
            "fails" => anyhow::bail!("bad config"),
            "panics" => panic!("bad config"),
            "hangs" => pending().await,
            "invalid" => {
                Ok(plugin.tool(Tool::new("no spaces", "", async |_, _: NoArguments| Ok(())))?)
            }
            "slow" => slept(5).await.map(drop),
            "sticks" => Ok(plugin.scope().defer(async |_| slept(25).await.map(drop))?),
            "explodes" => Ok(plugin.scope().defer(async |_| panic!("in teardown"))?),
            _ => Ok(()),
        }
    };
    PluginEntry::from_fn(id, activate).revision(revision)
}

async fn revision_of(test: &TestHost, tool: &str) -> serde_json::Value {
    test.call(tool, no_input()).await.output["text"].clone()
}

#[tokio::test(start_paused = true)]
async fn the_matching_prefix_is_kept_and_the_suffix_is_rebuilt_in_order() {
    let log = Log::default();
    let list = |b| [traced(&log, "a", "1"), traced(&log, "b", b), traced(&log, "c", "1")];
    let test = TestHost::start(list("1")).await;
    log.take();
    assert_eq!(test.rebuild(list("1")).await.kept, ["a", "b", "c"]);
    let rebuild = test.rebuild(list("2")).await;
    assert_eq!(log.take(), ["-c1", "-b1", "+b2", "+c1"]);
    assert_eq!(
        json!(rebuild),
        json!({ "kept": ["a"], "closed": ["c", "b"], "started": ["b", "c"], "failed": [] })
    );
    assert_eq!((count_scopes(&test, "a@1"), count_scopes(&test, "b@2")), (1, 1));

    let repeated = test.location().activate([idle("x"), idle("x")]).await.unwrap_err();
    assert!(repeated.to_string().contains("\"x\" is listed twice"));
    test.close().await;
    assert_eq!(log.take(), ["-c1", "-b2", "-a1"]);
}

#[tokio::test(start_paused = true)]
async fn a_bad_revision_is_rolled_back_and_the_last_good_one_restored() {
    let cases = [
        ("fails", "bad config"),
        ("panics", "bad config"),
        ("hangs", "within 30s"),
        ("invalid", "no spaces"),
    ];
    for (bad, why) in cases {
        let log = Log::default();
        let test = TestHost::start([traced(&log, "a", "1")]).await;
        let list = || [traced(&log, "a", bad), traced(&log, "b", "1")];
        let rebuild = test.rebuild(list()).await;
        assert_eq!(
            log.take(),
            ["+a1", "-a1", &format!("+a{bad}"), &format!("-a{bad}"), "+a1", "+b1"]
        );
        assert_eq!((rebuild.failed, rebuild.started), (vec!["a".into()], vec!["b".into()]));
        assert!(rebuild.problems[0].message.contains(why), "{:?}", rebuild.problems);
        assert_eq!(revision_of(&test, "a").await, "1");

        assert_eq!((test.rebuild(list()).await.failed, log.take()), (vec!["a".into()], vec![]));
        let listed = test.location().plugins().remove(0);
        assert!(listed.active && listed.error.is_some());
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_guard_that_is_not_active_refuses_every_call() {
    let log = Log::default();
    let test = TestHost::start([]).await;
    test.rebuild([traced(&log, "a", "1"), traced(&log, "guard", "fails").guard()]).await;
    let refused = test.call("a", no_input()).await;
    assert!(
        refused.error_code() == Some(ErrorCode::Denied) && message(&refused).contains("\"guard\"")
    );
    test.rebuild([traced(&log, "a", "1"), traced(&log, "guard", "2").guard()]).await;
    assert_eq!(revision_of(&test, "a").await, "1");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_teardown_that_hangs_or_panics_is_named_and_the_host_goes_on() {
    for (bad, seconds) in [("sticks", 10), ("explodes", 0)] {
        let log = Log::default();
        let test = TestHost::start([traced(&log, "a", "1"), traced(&log, "b", bad)]).await;
        let began = Instant::now();
        let rebuild = test.rebuild([traced(&log, "a", "2")]).await;
        assert_eq!((&*rebuild.problems[0].plugin, began.elapsed().as_secs()), ("b", seconds));
        assert_eq!(revision_of(&test, "a").await, "2");
        assert_eq!(test.call("b", no_input()).await.error_code(), Some(ErrorCode::UnknownTool));
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_drop_of_a_plugin_or_of_what_it_registered_spares_the_location() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("in drop");
        }
    }
    let own = Arc::new(Bomb);
    let bombs = PluginEntry::from_fn("bombs", async move |plugin: Activation| {
        let (_own, in_tool, in_hook) = (own, Arc::new(Bomb), Arc::new(Bomb));
        plugin.tool(Tool::new("b", "", async move |_, _: NoArguments| {
            Ok(Arc::strong_count(&in_tool).to_string())
        }))?;
        plugin.after_call(async move |_, _, _| {
            drop(in_hook);
            Ok(())
        })?;
        Ok(plugin.provide(Arc::new(Bomb))?)
    });
    let test = TestHost::start([bombs]).await;
    assert_eq!(test.rebuild([traced(&Log::default(), "a", "1")]).await.started, ["a"]);
    assert_eq!(revision_of(&test, "a").await, "1");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_plugin_that_hangs_at_the_hosts_close_spares_the_earlier_ones() {
    let log = Log::default();
    let hung = PluginEntry::from_fn("hung", async |plugin: Activation| {
        Ok(plugin.scope().defer(async |_| pending().await)?)
    });
    let test = TestHost::start([traced(&log, "a", "1"), hung]).await;
    assert!(test.leftovers().await[0].contains("hung@1"));
    assert_eq!(log.take(), ["+a1", "-a1"]);
}

#[tokio::test(start_paused = true)]
async fn a_rebuild_finishes_without_its_caller_and_new_calls_wait_for_it() {
    let log = Log::default();
    let test = TestHost::start([traced(&log, "a", "1")]).await;
    tokio::time::timeout(
        secs(1),
        test.rebuild([traced(&log, "b", "slow"), traced(&log, "a", "2")]),
    )
    .await
    .unwrap_err();
    assert_eq!(revision_of(&test, "a").await, "2");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_tool_a_hook_or_an_activation_only_queues_a_rebuild() {
    async fn replace_self(location: &Location) -> anyhow::Result<()> {
        anyhow::ensure!(location.activate([idle("next")]).await?.queued);
        Ok(())
    }
    for from in ["tool", "hook", "activation"] {
        let plugin = PluginEntry::from_fn("self", async move |plugin: Activation| {
            plugin.tool(Tool::new("t", "", async move |call, _: NoArguments| match from {
                "tool" => replace_self(call.session().location()).await,
                _ => Ok(()),
            }))?;
            plugin.before_call(async move |call: ToolCall, _| match from {
                "hook" => replace_self(call.session().location()).await.map(|()| Decision::Allow),
                _ => Ok(Decision::Allow),
            })?;
            if from == "activation" { replace_self(plugin.location()).await } else { Ok(()) }
        });
        let test = TestHost::start([plugin]).await;
        assert!(from == "activation" || !test.call("t", no_input()).await.is_error);
        pass(1).await;
        assert_eq!(test.location().plugins()[0].id, "next");
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_generations_fiber_never_runs_again() {
    let log = Log::default();
    let posts = log.clone();
    let poster = PluginEntry::from_fn("poster", async move |plugin: Activation| {
        plugin.scope().fork("retry", async move |_| posts.note(slept(10).await?));
        Ok(())
    });
    let test = TestHost::start([poster]).await;
    test.rebuild_after(secs(5), []);
    pass(60).await;
    assert_eq!(log.take(), [""; 0]);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_plugin_sees_the_services_of_earlier_plugins_only() {
    let provider = PluginEntry::from_fn("provider", async |plugin: Activation| {
        plugin.provide(Arc::new(7_u8))?;
        Ok(plugin.provide_layer(&Layer::value(Arc::new(9_u16)).needs::<u8>()).await?)
    });
    let user = PluginEntry::from_fn("user", async |plugin: Activation| {
        let services = plugin.services();
        anyhow::ensure!((*services.require::<u8>()?, *services.require::<u16>()?) == (7, 9));
        Ok(())
    });
    let test = TestHost::start([provider.clone(), user.clone()]).await;
    assert!(test.rebuild([user, provider]).await.problems[0].message.contains("u8"));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_changed_config_is_a_new_revision_and_a_bad_one_names_its_key() {
    #[derive(serde::Deserialize)]
    struct Greeter {
        greeting: String,
    }
    #[async_trait]
    impl Plugin for Greeter {
        fn id(&self) -> &str {
            "greeter"
        }
        async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
            Ok(plugin.instructions(&self.greeting)?)
        }
    }
    let entry = |greeting| PluginEntry::from_config::<Greeter>(json!({ "greeting": greeting }));
    let test = TestHost::start(entry(json!("hi"))).await;
    assert_eq!(test.rebuild(entry(json!("hi"))).await.kept, ["greeter"]);
    assert_eq!(test.rebuild(entry(json!("ho"))).await.started, ["greeter"]);
    assert!(entry(json!(3)).unwrap_err().to_string().starts_with("greeting: invalid type"));
    test.close().await;
}

#[tokio::test(start_paused = true)]
#[expect(clippy::disallowed_methods, reason = "the mistake that the test kit must find")]
async fn the_test_kit_finds_a_task_that_has_no_scope() {
    let leaky = PluginEntry::from_fn("leaky", async |_| {
        tokio::spawn(pending::<()>());
        Ok(())
    });
    assert!(TestHost::start([leaky]).await.leftovers().await[0].starts_with("1 tokio task"));
}

#[tokio::test(start_paused = true)]
async fn a_close_in_mid_rebuild_still_closes_the_plugins_last_to_first() {
    for in_teardown in [false, true] {
        let log = Log::default();
        let plugin = |id: &'static str, activation: u64, teardown: u64| {
            let log = log.clone();
            PluginEntry::from_fn(id, async move |plugin: Activation| {
                plugin.scope().defer(async move |_| {
                    pass(teardown).await;
                    log.note(id)
                })?;
                slept(activation).await.map(drop)
            })
        };
        let test = TestHost::start([plugin("pool", 0, 0)]).await;
        let mut list = vec![plugin("pool", 0, 0), plugin("user", 5, 5)];
        if in_teardown {
            test.rebuild(list.clone()).await;
            list.pop();
        }
        test.rebuild_after(secs(1), list);
        pass(2).await;
        test.location().close().await.unwrap();
        assert_eq!(log.take(), ["user", "pool"]);
    }
}
