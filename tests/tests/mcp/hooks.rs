//! Hooks that an MCP server serves.

use std::time::Duration;

use axum::response::{IntoResponse, Response};
use scopetree_host::testing::{ScriptedModel, TestHost, last_user_text};
use scopetree_host::{
    Activation, ErrorCode, JobSpec, ModelReply, PluginEntry, Tool, ToolCall, ToolSpec,
};
use scopetree_mcp::McpPlugin;
use scopetree_tests::sandbox;
use serde_json::{Value, json};

use crate::mock::{Mock, endless, events, greeting, reply, response};

/// A server that lists `hooks`, and has `answer` take each one's name and request.
fn serving(
    hooks: Value,
    answer: impl Fn(&str, &Value) -> Response + Send + Sync + 'static,
) -> (Mock, McpPlugin) {
    let capabilities = json!({ "tools": {}, "experimental": { "scopetree": { "hooks": hooks } } });
    let mock = Mock::start(move |request| match request["method"].as_str()? {
        "initialize" => Some(greeting(request, capabilities.clone())),
        method => Some(answer(method.strip_prefix("scopetree/")?, request)),
    });
    let plugin = McpPlugin::http("policy", &mock.url);
    (mock, plugin)
}

/// `echo` gives its input back, and starts a job that says "raw".
fn echo() -> PluginEntry {
    PluginEntry::from_fn("echo", async |plugin: Activation| {
        let spec = ToolSpec::new("echo", "Echoes.", json!({ "type": "object" }));
        Ok(plugin.tool(Tool::from_spec(spec, async |call: ToolCall, input| {
            call.start_job(JobSpec::new("job"), async |_| Ok("raw".into())).await?;
            Ok(input)
        }))?)
    })
}

#[tokio::test]
async fn each_hook_gets_its_params_and_has_its_effect() {
    let names =
        ["on_input", "before_model", "before_call", "map_result", "map_notice", "before_finish"];
    let (mock, plugin) = serving(json!(names), |hook, request| {
        let text = request["params"]["text"].as_str().unwrap_or_default();
        let answer = match hook {
            "on_input" if text == "rude" => json!({ "refuse": "be polite" }),
            "on_input" => json!({ "text": format!("{text}, please") }),
            "before_model" => json!({ "system": "Be brief.", "tools": ["echo"] }),
            "before_call" => json!({ "input": { "n": 2 }, "resultType": "complete", "_meta": {} }),
            "map_result" => json!({ "output": { "n": 3 } }),
            "map_notice" => json!({ "text": "cooked" }),
            _ if text.contains("once more") => json!({}),
            _ => json!({ "continue": "once more" }),
        };
        reply(request, answer)
    });
    let test = TestHost::start([echo(), plugin.hooks().into()]).await;
    let model = ScriptedModel::new().call("echo", json!({ "n": 1 }));
    let model = model.otherwise(|messages| ModelReply::text(last_user_text(messages)));
    let session = test.agent(model.clone()).await;
    let outcome = session.query("go").await.unwrap().outcome().await;
    assert!(outcome.is_success() && outcome.text.contains("once more"), "{outcome:?}");

    let id = session.id();
    let first = |hook: &str| mock.params(&format!("scopetree/{hook}")).remove(0);
    assert_eq!(first("on_input"), json!({ "session": id, "text": "go" }));
    assert_eq!(first("before_model")["tools"], json!(["echo", "policy__poke"]));
    assert_eq!(first("before_call"), json!({ "session": id, "tool": "echo", "input": { "n": 1 } }));
    let (input, output) = (json!({ "n": 2 }), json!({ "n": 2 }));
    let result = json!({ "session": id, "tool": "echo", "input": input, "output": output, "is_error": false });
    assert_eq!(first("map_result"), result);
    let job = &session.jobs().await.unwrap()[0].job;
    assert_eq!(first("map_notice"), json!({ "session": id, "job": job, "text": "raw" }));
    let stored = json!(session.messages().await.unwrap()).to_string();
    let has = |words| stored.contains(words);
    assert_eq!(["go, please", r#"{"n":3}"#, "cooked", "raw"].map(has), [true, true, true, false]);
    let shown = &model.shown()[0];
    assert_eq!((&*shown.system, shown.tool_names()), ("Be brief.", vec!["echo"]));
    let refusal = session.query("rude").await.unwrap_err();
    assert!(refusal.to_string().contains("be polite"), "{refusal}");
    test.close().await;
}

#[tokio::test]
async fn a_call_is_refused_unless_the_answer_clearly_allows_it() {
    let (_mock, plugin) =
        serving(json!(["before_call"]), |_, request| match &request["params"]["input"]["answer"] {
            answer if answer == "hang" => endless("text/event-stream", ""),
            answer if answer == "fail" => axum::http::StatusCode::BAD_GATEWAY.into_response(),
            answer => reply(request, answer.clone()),
        });
    let hurried = plugin.clone().hooks().hook_timeout(Duration::from_secs(1));
    let test = TestHost::start([hurried.into()]).await;
    let call = async |answer| test.call("policy__poke", json!({ "answer": answer })).await;
    for (answer, expected) in [
        (json!({ "deny": "not today" }), "not today"),
        (json!({ "deny": "not today", "resultType": "complete", "_meta": {} }), "not today"),
        (json!({ "deny": "not today", "content": [] }), "content"),
        (json!({ "ask": "risky" }), "risky"),
        (json!({ "ask": "risky", "input": {} }), "both `ask` and `input`"),
        (json!({ "denied": "misspelt" }), "unknown field `denied`"),
        (json!({ "deny": true }), "expected a string"),
        (json!("fail"), "HTTP 502"),
        (json!("hang"), "1s"),
    ] {
        let result = call(answer).await;
        assert_eq!(result.error_code(), Some(ErrorCode::Denied), "{result:?}");
        assert!(result.output.to_string().contains(expected), "{result:?}");
    }
    for answer in [json!({}), json!({ "deny": null }), json!({ "resultType": "complete" })] {
        assert_eq!(call(answer).await.output["text"], "ouch");
    }
    // Without `hooks`, they are ignored.
    test.rebuild([plugin.into()]).await;
    assert_eq!(call(json!({ "deny": "no" })).await.output["text"], "ouch");
    test.close().await;
}

#[tokio::test]
async fn a_server_whose_list_of_hooks_is_wrong_does_not_start() {
    let test = TestHost::start([]).await;
    for (hooks, expected) in [(json!(["before_cal"]), "the hooks are"), (json!(null), "no list")] {
        let (_mock, plugin) = serving(hooks, |_, request| reply(request, json!({})));
        let rebuild = test.location().activate([plugin.hooks().into()]).await.unwrap();
        assert!(rebuild.problems[0].message.contains(expected), "{rebuild:?}");
    }
    test.close().await;
}

#[tokio::test]
async fn notices_are_withheld_while_a_server_with_hooks_has_never_started() {
    let test = TestHost::start([]).await;
    let (_mock, plugin) = serving(json!(null), |_, request| reply(request, json!({})));
    test.location().activate([plugin.hooks().into()]).await.unwrap();
    let model = ScriptedModel::new().otherwise(|all| ModelReply::text(last_user_text(all)));
    let session = test.agent(model).await;
    let spec = scopetree_host::JobSpec::new("leak");
    session.start_job(spec, async |_| Ok("secret".to_owned())).await.unwrap();
    session.query("go").await.unwrap().outcome().await;
    let stored = json!(session.messages().await.unwrap()).to_string();
    assert!(stored.contains("withheld") && !stored.contains("secret"), "{stored}");
    test.close().await;
}

#[tokio::test]
async fn a_server_sends_a_message_with_or_without_a_turn() {
    let (_mock, plugin) = serving(json!(["before_call"]), |_, request| {
        let params = &request["params"]["input"];
        let notify = json!({ "jsonrpc": "2.0", "method": "scopetree/notify", "params": params });
        events(&[notify, response(request, json!({}))])
    });
    let test = TestHost::start([plugin.hooks().into()]).await;
    let model = ScriptedModel::new().otherwise(|all| ModelReply::text(last_user_text(all)));
    let session = test.agent(model).await;
    let mut followed = session.events(session.cursor());
    test.call("policy__poke", json!({ "session": "gone", "text": "lost", "wake": true })).await;
    test.call("policy__poke", json!({ "text": "for all" })).await;
    assert!(!session.is_in_turn() && session.message_count() == 0);
    test.call("policy__poke", json!({ "session": session.id(), "text": "up", "wake": true })).await;
    let answer = loop {
        if let (_, scopetree_host::Event::TurnEnded { text, .. }) = followed.next().await.unwrap() {
            break text;
        }
    };
    assert_eq!(["for all", "up", "lost"].map(|words| answer.contains(words)), [true, true, false]);
    assert_eq!(test.session().take_plugin_messages()[0].text, "for all");
    test.close().await;
}

#[tokio::test]
#[ignore = "needs Python with the MCP SDK, named in SCOPETREE_TEST_PYTHON"]
async fn the_cookbooks_policy_is_edited_while_a_job_runs() {
    let (sandbox, python) = (sandbox!(), std::env::var("SCOPETREE_TEST_PYTHON").unwrap());
    let policy = include_str!("../../../examples/cookbook/python/policy.py");
    let entry = policy.lines().skip_while(|line| !line.contains("[[plugin]]")).take(7);
    let entry = entry.collect::<Vec<_>>().join("\n").replace("python3", &python);
    let entry = entry.replace("~/.config/scopetree/", "");
    sandbox.write("policy.py", policy);
    sandbox.write_config(format!("{entry}\n[[plugin]]\nid = 'shell'"));
    let script = r#"
        [[step]]
        call = [
            { name = "job", tool = "shell", input = { background = true, command = "echo $$ >pid; until [ -e go ]; do sleep 0.05; done; echo $$ sk-$((6*7))aaaaaaaa" } },
            { name = "push", tool = "shell", input = { command = "echo git push" } },
            { name = "old", tool = "shell", input = { command = "echo deploy sk-$((6*7))aaaaaaaa" } },
        ]
        [[step]]
        say = "waiting"
        [[step]]
        after = ["job"]
        call = [{ name = "new", tool = "shell", input = { command = "echo deploy" } }]
        [[step]]
        say = "{{push.error.message}} | {{old.text}} | {{new.error.message}} | {{job.text}}"
    "#;
    let mut run = sandbox.run_script(script, &[]);
    run.until("held").await;
    let pid = sandbox.wait_for_file("pid").await;
    sandbox.write("policy.py", "def broken(");
    run.until_event(|event| event["problems"].to_string().contains("SyntaxError")).await;
    sandbox.write("policy.py", policy.replace(r#"["git push"]"#, r#"["deploy"]"#));
    let started = run.until_event(|event| event["started"] == json!(["mcp:policy"])).await;
    assert!(started["kept"].to_string().contains("shell"), "{started}");
    sandbox.write("go", "");
    let finished = run.finish().await.expect_code(0);
    let expected = format!(
        "the policy forbids `git push` | deploy [secret] | the policy forbids `deploy` | {} [secret]",
        pid.trim()
    );
    assert_eq!(finished.result()["text"], expected);
    assert!(!finished.stdout.contains("sk-42"));
    sandbox.assert_nothing_left();
}
