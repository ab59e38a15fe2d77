//! Servers over HTTP that misbehave. Those of the official SDK are in `tests/mcp-sdk`.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use scopetree_host::testing::TestHost;
use scopetree_mcp::McpPlugin;
use scopetree_tests::mcp::McpClient;
use serde_json::{Value, json};

use crate::mock::{Mock, endless, events, reply, response, text};
use crate::support::{Setup, shell, tool_names, until};

const TOKEN: &str = "tok-5ecre7-value";

/// `scopetree mcp` with the server and then `shell`, and with everything logged.
fn start(url: &str, extra: &str) -> (Setup, McpClient) {
    let setup = Setup::new();
    setup.configure(&format!(
        "[[plugin]]\nid = 'mcp'\nname = 'web'\nurl = '{url}'\ntoken_env = 'WEB_TOKEN'\n{extra}\n\
         [[plugin]]\nid = 'shell'\n"
    ));
    let variables = [("WEB_TOKEN", format!("{TOKEN}\n")), ("SCOPETREE_LOG", "trace".into())];
    let client = McpClient::start(setup.command().envs(variables));
    (setup, client)
}

fn finish(setup: &Setup, mut client: McpClient) {
    assert_eq!(shell(&mut client, "echo alive$WEB_TOKEN")["text"], "alive\n");
    drop(client);
    assert!(!setup.stderr().contains(TOKEN));
}

fn poke(client: &mut McpClient, arguments: Value) -> String {
    client.call("web__poke", arguments).to_string()
}

#[tokio::test]
async fn headers_go_with_every_request_and_a_close_leaves_no_task() {
    let mock = Mock::start(|_| None);
    let plugin = McpPlugin::http("web", &mock.url).header("X-Team", "blue");
    let test = TestHost::start([plugin.into()]).await;
    assert_eq!(test.call("web__poke", json!({})).await.output, json!({ "text": "ouch" }));
    test.close().await;
    assert!(mock.headers().iter().all(|headers| headers["x-team"] == "blue"));
}

#[test]
fn a_server_that_does_not_start_is_named_and_its_token_goes_nowhere_else() {
    let elsewhere = Mock::start(|_| None);
    let moved = elsewhere.url.clone();
    let echo = |status| (status, format!("bad token {TOKEN}")).into_response();
    type Answer = Box<dyn Fn() -> Response + Send + Sync>;
    let cases: [(Answer, _); 5] = [
        (Box::new(move || echo(StatusCode::UNAUTHORIZED)), "refused the token in WEB_TOKEN"),
        (Box::new(move || echo(StatusCode::BAD_GATEWAY)), "HTTP 502 Bad Gateway with no MCP"),
        (Box::new(move || Redirect::temporary(&moved).into_response()), "redirects (HTTP 307"),
        (Box::new(|| endless("text/html", "<p>")), "more than 8388608 bytes"),
        (Box::new(|| endless("text/event-stream", "")), "did not list its tools within 1s"),
    ];
    for (answer, expected) in cases {
        let mock = Mock::start(move |_| Some(answer()));
        let limit = if expected.ends_with("1s") { "start_timeout = '1s'" } else { "" };
        let (setup, mut client) = start(&mock.url, limit);
        assert_eq!(tool_names(&mut client), ["shell"]);
        until(expected, || setup.stderr().contains(expected));
        finish(&setup, client);
        assert_eq!(mock.headers()[0]["authorization"], format!("Bearer {TOKEN}"));
    }
    assert_eq!(elsewhere.headers().len(), 0);
}

#[test]
fn a_server_that_comes_up_late_is_used_and_one_that_goes_down_is_named() {
    static IS_UP: AtomicBool = AtomicBool::new(false);
    let mock = Mock::start(|_| {
        (!IS_UP.load(Ordering::SeqCst)).then(|| StatusCode::SERVICE_UNAVAILABLE.into_response())
    });
    let (setup, mut client) = start(&format!("{}?key={TOKEN}", mock.url), "");
    assert_eq!(tool_names(&mut client), ["shell"]);
    IS_UP.store(true, Ordering::SeqCst);
    until("its tools", || tool_names(&mut client) == ["shell", "web__poke"]);
    assert!(poke(&mut client, json!({})).contains("ouch"));
    drop(mock);
    let error = poke(&mut client, json!({}));
    assert!(error.contains("cannot be reached at http://127.0.0.1:"), "{error}");
    finish(&setup, client);
}

#[test]
fn a_bad_answer_fails_only_its_call() {
    let mock = Mock::start(|request| {
        let many = || json!({ "content": [], "structuredContent": { "n": vec![0; 300_000] } });
        Some(match request["params"]["arguments"]["how"].as_str()? {
            "endless body" => endless("application/json", "    "),
            "endless event" => endless("text/event-stream", "data: xxxxxxxxxxxxxxxxxxxxxxxxxx\n"),
            "many values" => reply(request, many()),
            "many in an event" => events(&[response(request, many())]),
            "cut" => events(&[]),
            "expired" => StatusCode::FORBIDDEN.into_response(),
            _ => reply(request, text(&format!("you are {TOKEN}"))),
        })
    });
    let (setup, mut client) = start(&mock.url, "");
    for (how, expected) in [
        ("endless body", "more than 8388608 bytes"),
        ("endless event", "more than 8388608 bytes"),
        ("many values", "JSON values"),
        ("many in an event", "JSON values"),
        ("cut", "closed the connection before it answered"),
        ("expired", "refused the token in WEB_TOKEN"),
        ("echo", "you are [token]"),
    ] {
        let result = poke(&mut client, json!({ "how": how }));
        assert!(result.contains(expected), "{how}: {result}");
        assert!(poke(&mut client, json!({})).contains("ouch"), "after {how}");
    }
    finish(&setup, client);
}

#[test]
fn a_slow_call_is_cancelled_at_its_timeout() {
    let mock = Mock::start(|request| {
        (request["method"] == "tools/call").then(|| endless("text/event-stream", ""))
    });
    let (setup, mut client) = start(&mock.url, "call_timeout = '200ms'");
    assert!(poke(&mut client, json!({})).contains("no answer or progress for 200ms"));
    until("the cancellation", || mock.params("notifications/cancelled").len() == 1);
    finish(&setup, client);
}

#[test]
fn a_redirect_within_the_origin_is_followed() {
    let requests = AtomicUsize::new(0);
    let mock = Mock::start(move |_| {
        let is_first = requests.fetch_add(1, Ordering::SeqCst).is_multiple_of(2);
        is_first.then(|| Redirect::temporary("/mcp?again").into_response())
    });
    let (setup, mut client) = start(&mock.url, "");
    assert!(poke(&mut client, json!({})).contains("ouch"));
    finish(&setup, client);
}
