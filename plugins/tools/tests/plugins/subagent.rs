use std::time::Duration;

use scopetree_host::testing::{ScriptedModel, TestHost, last_user_text};
use scopetree_host::{Event, Message, ModelReply, PluginEntry, Session};
use scopetree_tools::{Jobs, Permissions, Subagents};
use serde_json::{Value, json};

use crate::echoes;

const HOUR: Duration = Duration::from_secs(3600);

/// Answers with the last tool result, or else with the last notice.
fn repeat(messages: &[Message]) -> ModelReply {
    match messages.last() {
        Some(Message::ToolResult { output, .. }) => ModelReply::text(output.to_string()),
        _ => ModelReply::text(last_user_text(messages)),
    }
}

fn asking(input: Value) -> ScriptedModel {
    ScriptedModel::new().call("subagent", input).otherwise(repeat)
}

/// The answer, and how many notices came.
async fn ask(session: &Session) -> (String, usize) {
    let (mut query, mut notices) = (session.query("go").await.unwrap(), 0);
    while let Some(event) = query.next().await {
        notices += usize::from(matches!(event, Event::Notice(_)));
    }
    let outcome = query.outcome().await;
    assert!(outcome.is_success(), "{outcome:?}");
    (outcome.text, notices)
}

#[tokio::test(start_paused = true)]
async fn a_foreground_call_returns_the_answer_although_the_plugin_goes_meanwhile() {
    let test = TestHost::start([Subagents::new().into()]).await;
    let child = ScriptedModel::new().slow_reply(HOUR, ModelReply::text("42"));
    let session = test.agent(asking(json!({ "prompt": "think" })).on_prompt("think", child)).await;
    test.rebuild_after(Duration::from_secs(60), Vec::<PluginEntry>::new());
    let (text, notices) = ask(&session).await;
    let result: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(
        (&result["state"], &result["text"], notices),
        (&json!("completed"), &json!("42"), 0)
    );
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_background_answer_comes_as_one_notice() {
    let test = TestHost::start([Subagents::new().into()]).await;
    let child = ScriptedModel::new().slow_reply(Duration::from_secs(60), ModelReply::text("a 42"));
    let model = asking(json!({ "prompt": "think", "background": true })).on_prompt("think", child);
    let (text, notices) = ask(&test.agent(model).await).await;
    assert!(text.contains("a 42") && notices == 1, "{notices}: {text}");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn job_input_steers_a_subagent_without_waiting() {
    let test = TestHost::start([Subagents::new().into(), Jobs::new().into()]).await;
    let child = ScriptedModel::new().slow_reply(HOUR, ModelReply::text("42")).otherwise(repeat);
    let model = ScriptedModel::new().otherwise(repeat).on_prompt("think", child);
    let (session, began) = (test.agent(model).await, tokio::time::Instant::now());
    let call = async |tool, input| session.call_tool(tool, input).await.0.output;
    let job =
        call("subagent", json!({ "prompt": "think", "background": true })).await["job"].take();
    tokio::time::sleep(HOUR / 2).await;
    let steered = call("job_input", json!({ "job": job, "text": "in hex" })).await;
    assert_eq!((&steered["state"], began.elapsed()), (&json!("running"), HOUR / 2));
    let job = session.job(job.as_str().unwrap()).await.unwrap();
    job.ended().await;
    assert_eq!(job.text().unwrap(), "in hex");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn endless_nesting_is_refused_at_the_limit() {
    let test = TestHost::start([Subagents::new().into()]).await;
    let (text, _) = ask(&test.agent(asking(json!({ "prompt": "again" }))).await).await;
    assert!(text.contains("limit_reached"), "{text}");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_subagent_is_no_way_around_permissions() {
    let plugins = [Permissions::new().into(), Subagents::new().into(), echoes(&["shell"])];
    let test = TestHost::start(plugins).await;
    let child = ScriptedModel::new().call("shell", json!({})).otherwise(repeat);
    let session = test.agent(asking(json!({ "prompt": "try" })).on_prompt("try", child)).await;
    assert!(ask(&session).await.0.contains("denied"));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn bad_arguments_go_back_to_the_model() {
    let test = TestHost::start([Subagents::new().into()]).await;
    for input in [json!({}), json!({ "prompt": " " }), json!({ "prompt": "x", "later": true })] {
        assert!(ask(&test.agent(asking(input)).await).await.0.contains("invalid_argument"));
    }
    test.close().await;
}
