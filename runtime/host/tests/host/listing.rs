//! Listing stored sessions, their metadata, and forks.

use scopetree_host::store::SessionQuery;
use scopetree_host::testing::{ScriptedModel, TestHost, host_builder};
use scopetree_host::*;
use serde_json::json;

use crate::support::*;

fn counting() -> SessionOptions {
    agent(
        ScriptedModel::new().otherwise(|all| costing(10, ModelReply::text(all.len().to_string()))),
    )
}

#[tokio::test(start_paused = true)]
async fn sessions_are_listed_with_who_they_are() {
    let test = TestHost::start_with(host_builder().agent(AgentSpec::new("clerk")), [work()]).await;
    let options = counting().agent("clerk").metadata(json!({ "tenant": 1 }));
    let first = test.location().open(options).await.unwrap();
    first.query("\n  Count the sheep.\nAll of them.").await.unwrap().outcome().await;
    first.start_subagent(SubagentSpec::new("help")).await.unwrap().ended().await;
    first.set_metadata(json!({ "tenant": 2 })).await.unwrap();
    let too_much = first.set_metadata("x".repeat(70_000).into()).await.unwrap_err();
    assert_eq!(too_much.code(), ErrorCode::LimitReached);
    pass(1).await;
    first.close().await.unwrap();
    pass(1).await;
    let second = test.location().open(counting()).await.unwrap();
    ask(&second).await;

    let listed = test.host().sessions(&SessionQuery::new().with_conversation()).await.unwrap();
    let [newer, older] = &listed[..] else { panic!("{listed:?}") };
    assert_eq!((&newer.session, newer.is_open, older.is_open), (second.id(), true, false));
    assert_eq!(
        (older.agent.as_deref(), older.title.as_deref()),
        (Some("clerk"), Some("Count the sheep."))
    );
    assert_eq!((&older.metadata, older.usage), (&json!({ "tenant": 2 }), Usage::new(30, 0)));
    assert_eq!(older.used_ms - older.created_ms.unwrap(), 1000);
    let resumed = test.location().resume(first.id(), counting()).await.unwrap();
    assert_eq!((resumed.agent(), &resumed.metadata()), (Some("clerk"), &older.metadata));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_fork_goes_its_own_way_from_any_message() {
    let test = TestHost::start_with(host_builder().agent(AgentSpec::new("clerk")), [work()]).await;
    let model = ScriptedModel::new()
        .reply(start(1))
        .otherwise(|all| ModelReply::text(all.len().to_string()));
    let original = test.location().open(agent(model).agent("clerk")).await.unwrap();
    ask(&original).await;
    let whole = original.messages().await.unwrap();
    for at in 0..=whole.len() {
        let fork = test.location().fork(original.id(), at as u64, counting()).await.unwrap();
        assert_eq!((fork.agent(), fork.usage()), (Some("clerk"), Usage::default()));
        // A call that the cut parts from its result gets another.
        assert_eq!(ask(&fork).await.1.text, (at + 1 + usize::from(at == 2)).to_string());
        assert_eq!(fork.messages().await.unwrap()[..at], whole[..at]);
        let info = test.host().session_info(fork.id()).await.unwrap();
        assert_eq!(info.forked_from.as_ref(), Some(original.id()));
    }
    assert_eq!(original.messages().await.unwrap(), whole);
    let beyond = test.location().fork(original.id(), 99, counting()).await.unwrap_err();
    assert!(beyond.to_string().ends_with("has 6 messages, not 99"), "{beyond}");
    test.close().await;
}

#[tokio::test]
async fn a_fork_has_its_own_images() {
    let test = TestHost::start([]).await;
    struct Seeing;
    #[async_trait]
    impl Model for Seeing {
        async fn respond(&self, _: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
            Ok(ModelReply::text("a picture"))
        }
        fn reads_images(&self) -> bool {
            true
        }
    }
    let original = test.agent(Seeing).await;
    let image = original.store_image(*b"GIF89a").await.unwrap();
    original
        .query_with("look", QueryOptions::new().image(image.clone()))
        .await
        .unwrap()
        .outcome()
        .await;
    let fork = test.location().fork(original.id(), 2, SessionOptions::new()).await.unwrap();
    assert_eq!(fork.read_image(&image).await.unwrap(), b"GIF89a");
    test.close().await;
}
