//! Named agents, budgets and typed answers, as a provider sees them.

use scopetree_tests::provider::{Answer, Format, Provider, Request};
use scopetree_tests::sandbox;
use serde_json::json;

use crate::support::{run, start};

const CONFIG: &str = "[agents.reviewer]
description = 'Reviews a diff.'
model = 'anthropic::small'
system = 'You review.'
tools = ['job_list']
";

fn is_from_reviewer(request: &Request) -> bool {
    let system = request.body["system"].to_string();
    request.body["model"] == "small"
        && system.contains("You review.")
        && request.tools == ["job_list"]
}

#[tokio::test]
async fn an_agent_has_its_own_model_at_the_runs_url_also_after_a_resume() {
    let provider = Provider::start(|request| match (request.prompt(), request.results().len()) {
        ("delegate", 0) => {
            Answer::call("subagent", json!({ "prompt": "look", "agent": "reviewer" }))
        }
        _ => Answer::text("fine"),
    });
    let (sandbox, url) = (sandbox!(), provider.url());
    sandbox.write_config(CONFIG);
    run(&sandbox, Format::Anthropic, &url, &["delegate"]).finish().await.expect_code(0);
    start(&sandbox, &["look", "--agent", "reviewer", "--base-url", &url], &[])
        .finish()
        .await
        .expect_code(0);
    run(&sandbox, Format::Anthropic, &url, &["again", "--continue"]).finish().await.expect_code(0);
    let requests = provider.requests();
    assert_eq!(
        requests.iter().map(is_from_reviewer).collect::<Vec<_>>(),
        [false, true, false, true, true]
    );
    assert!(requests[0].body["system"].to_string().contains("reviewer: Reviews a diff."));
}

#[tokio::test]
async fn a_budget_ends_the_run_and_one_in_dollars_needs_a_price() {
    let provider = Provider::start(|_| Answer::call("job_list", json!({})));
    let (sandbox, url) = (sandbox!(), provider.url());
    let go = async |args| run(&sandbox, Format::OpenAi, &url, args).finish().await;
    let unpriced = go(&["go", "--budget-usd", "1"]).await.expect_code(2);
    assert!(
        unpriced.stderr.contains("price") && provider.requests().is_empty(),
        "{}",
        unpriced.stderr
    );

    let spent = go(&["go", "--budget-tokens", "1"]).await.expect_code(1);
    assert_eq!(spent.result()["code"], "limit_reached");
    assert_eq!(spent.events_of("usage")[0]["usage"], spent.result()["usage"]);
    assert_eq!(go(&["go", "--continue"]).await.result()["code"], "limit_reached");
    assert_eq!(provider.requests().len(), 1);

    // A reply has 5 tokens, so each call costs a dollar.
    sandbox.write_config("[models.'openai::mock']\nprice = { input = 0, output = 200000 }");
    let spent = go(&["go", "--budget-usd", "2.5"]).await.expect_code(1).result();
    assert_eq!(
        (&spent["code"], &spent["usage"]["cost_usd"]),
        (&"limit_reached".into(), &3.0.into())
    );
}

#[tokio::test]
async fn a_conversation_goes_on_after_a_typed_answer_in_every_format() {
    for format in Format::ALL {
        let provider = Provider::script([
            Answer::call("final_answer", json!({ "value": "x" })).reasoning("hm"),
            Answer::call("final_answer", json!({ "value": [1] })).reasoning("aha"),
            Answer::text("bye"),
        ]);
        let (sandbox, url) = (sandbox!(), provider.url());
        sandbox.write("schema.json", r#"{ "type": "array", "items": { "type": "integer" } }"#);
        let typed = run(&sandbox, format, &url, &["go", "--schema", "schema.json"]).finish().await;
        assert_eq!(typed.expect_code(0).result()["value"], json!([1]));
        run(&sandbox, format, &url, &["more", "--continue"]).finish().await.expect_code(0);
    }
}
