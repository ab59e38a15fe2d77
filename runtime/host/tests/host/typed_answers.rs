//! Answers that must fit a schema.

use schemars::JsonSchema;
use scopetree_host::testing::{ScriptedModel, TestHost};
use scopetree_host::*;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::*;

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Verdict {
    score: u8,
}

fn answer(value: Value) -> ModelReply {
    ModelReply::call("final_answer", value)
}

#[tokio::test(start_paused = true)]
async fn the_model_is_told_what_does_not_fit_and_needs_no_permission() {
    let deny_all = PluginEntry::from_fn("guard", async |plugin: Activation| {
        Ok(plugin.before_call(async |_, _| Ok(Decision::Deny("no".into())))?)
    });
    let test = TestHost::start([deny_all]).await;
    let model = ScriptedModel::new()
        .say("It is a seven.")
        .reply(answer(json!({ "score": "seven" })))
        .reply(answer(json!({ "score": 1 })).and_call("look", no_input()))
        .reply(answer(json!({ "score": 7 })))
        .say("plain again");
    let session = test.agent(model).await;
    assert_eq!(session.query_as::<Verdict>("Rate it.").await, Ok(Verdict { score: 7 }));
    let stored = json!(session.messages().await.unwrap()).to_string();
    for told in ["Call final_answer", "score: invalid type", "by itself"] {
        assert!(stored.contains(told), "{told}: {stored}");
    }
    let outcome = ask(&session).await.1;
    assert_eq!((&*outcome.text, outcome.value), ("plain again", None));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_typed_answer_is_held_like_any_other() {
    let options = || QueryOptions::new().answer_format(AnswerFormat::of::<Verdict>());
    let test = TestHost::start([work()]).await;
    for early in [answer(json!({ "score": 1 })), ModelReply::text("Waiting.")] {
        let model = ScriptedModel::new().reply(start(60)).reply(early.clone());
        let model = model.reply(answer(json!({ "score": 2 })));
        let query = test.agent(model.clone()).await.query_with("go", options()).await;
        let outcome = query.unwrap().outcome().await;
        assert!(
            outcome.is_success() && outcome.value == Some(json!({ "score": 2 })),
            "{outcome:?}"
        );

        let query = test.agent(model).await.query_with("go", options().ceiling(secs(1))).await;
        let stale = query.unwrap().outcome().await;
        assert_eq!(stale.released, Released::Ceiling);
        assert_eq!(stale.value, early.calls.first().map(|call| call.input.clone()));
    }
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_is_no_object_is_wrapped() {
    struct Lister;
    #[async_trait]
    impl Model for Lister {
        async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
            let schema = &request.tools()[0].input_schema;
            assert!(schema["type"] == "object" && schema["properties"]["value"]["type"] == "array");
            Ok(answer(json!({ "value": [{ "score": 3 }] })))
        }
    }
    let test = TestHost::start([]).await;
    assert_eq!(test.agent(Lister).await.query_as("List.").await, Ok(vec![Verdict { score: 3 }]));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn an_answer_with_a_field_that_no_argument_may_be_named_after_is_wrapped() {
    #[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
    struct Person {
        #[serde(rename = "first name")]
        name: String,
    }
    let test = TestHost::start([]).await;
    let reply = answer(json!({ "value": { "first name": "Ann" } }));
    let session = test.agent(ScriptedModel::new().otherwise(move |_| reply.clone())).await;
    assert_eq!(session.query_as("Who?").await, Ok(Person { name: "Ann".into() }));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_never_fits_is_an_error() {
    let test = TestHost::start([]).await;
    for (reply, why) in [
        (answer(json!({ "score": 999 })), "score: invalid value"),
        (ModelReply::text("seven"), "it was text"),
        (ModelReply::text(r#"{"score": 999}"#), "score: invalid value"),
    ] {
        let session = test.agent(ScriptedModel::new().otherwise(move |_| reply.clone())).await;
        let error = session.query_as::<Verdict>("Rate it.").await.unwrap_err();
        assert_eq!((error.code(), replies(&session).await), (ErrorCode::InvalidArgument, 4));
        assert!(error.to_string().contains(why), "{error}");
    }
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_knows_no_formats_is_refused() {
    struct Plain;
    #[async_trait]
    impl Backend for Plain {
        async fn run(&self, _: Link) -> anyhow::Result<()> {
            unreachable!()
        }
    }
    let (test, options) = (TestHost::start([]).await, SessionOptions::new().backend(Plain));
    let session = test.location().open(options.clone()).await.unwrap();
    let typed = session.query_as::<Verdict>("Rate it.").await.unwrap_err();
    let fork = test.location().fork(session.id(), 0, options).await.unwrap_err();
    assert_eq!([typed.code(), fork.code()], [ErrorCode::Unsupported; 2]);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn an_empty_prompt_asks_for_an_earlier_answer_in_the_format() {
    let test = TestHost::start([]).await;
    let model = ScriptedModel::new().say("seven").reply(answer(json!({ "score": 7 })));
    let session = test.agent(model).await;
    assert_eq!(ask(&session).await.1.text, "seven");
    assert_eq!(session.query_as("").await, Ok(Verdict { score: 7 }));
    test.close().await;
}
