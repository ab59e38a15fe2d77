//! What the binary exports over OTLP.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use scopetree_tests::provider::{Answer, Format, Provider};
use scopetree_tests::{Sandbox, sandbox};
use serde_json::{Value, json};

use crate::support::{closed_port, shell, start};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CALLER: &str = "b7ad6b7169203331";
const CONTENT: (&str, &str) = ("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true");

/// Everything that the user, the model and the tools say has the word `secret` in it.
fn provider() -> Provider {
    let in_background =
        |command, kind| json!({"command": command, "background": true, "kind": kind});
    Provider::script([
        Answer::call("subagent", json!({"prompt": "a secret part"})),
        shell("echo secret output"),
        Answer::text("a secret finding"),
        Answer::call("no_such_tool", json!({"secret": true})),
        Answer::call("shell", in_background("sleep 300 # secret", "service")),
        Answer::call("shell", in_background("sleep 0.2; echo secret; exit 3", "task")),
        Answer::text("a secret answer"),
    ])
}

/// Runs one query, and gives its stderr and its result.
async fn ask(sandbox: &Sandbox, collector: &str, env: &[(&str, &str)]) -> (String, Value) {
    let (provider, parent) = (provider(), format!("00-{TRACE}-{CALLER}-01"));
    let (model, url) = (Format::Anthropic.model(), provider.url());
    let args = ["a secret question", "--model", model, "--base-url", &url, "--allow", "all"];
    let standard = [("OTEL_EXPORTER_OTLP_ENDPOINT", collector), ("TRACEPARENT", &parent)];
    let finished = start(sandbox, &args, &[&standard, env].concat()).finish().await.expect_code(0);
    (finished.stderr.clone(), finished.result())
}

/// The bodies that a collector on loopback receives during one query, and the query's result.
async fn export(sandbox: &Sandbox, env: &[(&str, &str)]) -> (Vec<Bytes>, Value) {
    let bodies = Arc::new(Mutex::new(Vec::new()));
    let received = bodies.clone();
    let receive = axum::routing::post(async move |body| received.lock().unwrap().push(body));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (_, result) = tokio::select! {
        _ = axum::serve(listener, axum::Router::new().route("/v1/traces", receive)) => panic!(),
        asked = ask(sandbox, &url, env) => asked,
    };
    (std::mem::take(&mut bodies.lock().unwrap()), result)
}

async fn decode(sandbox: &Sandbox, bodies: &[Bytes]) -> Vec<Value> {
    let mut python = sandbox.program(std::env::var("SCOPETREE_TEST_PYTHON").unwrap());
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/otlp/decode.py"));
    for (number, body) in bodies.iter().enumerate() {
        python.arg(sandbox.write(format!("{number}.otlp"), body));
    }
    scopetree_tests::Running::start(&mut python).finish().await.expect_code(0).events()
}

#[tokio::test]
#[ignore = "needs a Python with opentelemetry-proto in SCOPETREE_TEST_PYTHON"]
async fn a_query_is_one_trace_under_its_caller() {
    let sandbox = sandbox!();
    let (bodies, result) = export(&sandbox, &[]).await;
    let spans = decode(&sandbox, &bodies).await;
    let with_id = |id: &Value| spans.iter().find(|span| span["id"] == *id);
    let path = |span| {
        let above = std::iter::successors(Some(span), |span: &&Value| with_id(&span["parent"]));
        above.map(|span| span["name"].as_str().unwrap()).collect::<Vec<_>>().join(" < ")
    };
    let (ours, others): (Vec<_>, Vec<_>) = spans.iter().partition(|span| span["trace"] == TRACE);
    let paths: std::collections::BTreeSet<_> = ours.iter().copied().map(path).collect();
    let in_subagent = "invoke_agent < job < execute_tool subagent < invoke_agent";
    let expected = [
        "invoke_agent",
        "chat mock < invoke_agent",
        "execute_tool no_such_tool < invoke_agent",
        "execute_tool shell < invoke_agent",
        "job < execute_tool shell < invoke_agent",
        "execute_tool subagent < invoke_agent",
        "job < execute_tool subagent < invoke_agent",
        in_subagent,
        &format!("chat mock < {in_subagent}"),
        &format!("execute_tool shell < {in_subagent}"),
        &format!("job < execute_tool shell < {in_subagent}"),
    ];
    assert_eq!(paths, expected.into_iter().map(String::from).collect());

    let query = ours.iter().find(|span| span["parent"] == CALLER).unwrap();
    assert_eq!(query["gen_ai.conversation.id"], result["session"]);
    assert_eq!((&query["service.name"], &query["failed"]), (&json!("scopetree"), &json!(false)));
    let chats = ours.iter().filter(|span| span["gen_ai.operation.name"] == "chat");
    assert!(chats.clone().all(|chat| chat["gen_ai.provider.name"] == "anthropic"));
    for tokens in ["input_tokens", "output_tokens"] {
        let field = format!("gen_ai.usage.{tokens}");
        let sum: u64 = chats.clone().map(|chat| chat[&field].as_u64().unwrap()).sum();
        assert!(sum > 0 && result["usage"][tokens] == sum && query[&field] == sum, "{field}");
    }

    let mut failures: Vec<_> = ours.iter().filter(|span| span["failed"] == true).collect();
    failures.sort_by_key(|span| span["name"].as_str());
    let [tool, task] = failures[..] else { panic!("{failures:?}") };
    assert_eq!(
        (&tool["error.type"], &task["error.type"]),
        (&json!("unknown_tool"), &json!("failed"))
    );
    let call = with_id(&task["links"][0]).unwrap();
    assert!(call["end"].as_u64() < task["end"].as_u64());
    let [service] = others[..] else { panic!("{others:?}") };
    assert_eq!(with_id(&service["links"][0]).unwrap()["name"], "execute_tool shell");
}

#[tokio::test]
async fn content_leaves_only_if_it_is_asked_for() {
    let sandbox = sandbox!();
    let exported =
        async |env| String::from_utf8_lossy(&export(&sandbox, env).await.0.concat()).into_owned();
    let usual = exported(&[("SCOPETREE_LOG", "trace")]).await;
    assert!(usual.contains("execute_tool shell") && !usual.contains("secret"), "{usual}");
    let full = exported(&[CONTENT]).await;
    for text in ["question", "part", "output", "finding", "answer"] {
        assert!(full.contains(&format!("secret {text}")), "{text}");
    }
    assert_eq!(exported(&[("OTEL_SDK_DISABLED", "true")]).await, "");
}

#[tokio::test]
async fn a_collector_that_cannot_be_used_gives_a_warning_and_fails_no_run() {
    let (sandbox, (_port, closed)) = (sandbox!(), closed_port());
    for (env, warning) in [
        (&[][..], "not exported"),
        (&[("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")], "use http/protobuf"),
        (
            &[("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "not a url")],
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
        ),
    ] {
        let (stderr, _) = ask(&sandbox, &closed, env).await;
        assert!(stderr.contains(warning), "{stderr}");
    }
}
