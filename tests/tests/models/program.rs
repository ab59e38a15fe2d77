//! `scopetree run --model`.

use scopetree_tests::provider::{Answer, Format, KEY, Provider, Request};
use scopetree_tests::{Signal, sandbox};
use serde_json::json;

use crate::support::{closed_port, run, shell};

/// The word that follows `marker`. Markers are put together by the jobs, so no command holds one.
fn after(marker: &str, text: &str) -> Option<String> {
    Some(text.split_once(marker)?.1.chars().take_while(char::is_ascii_alphanumeric).collect())
}

fn main_job(request: &Request) -> Answer {
    let gated = |name| {
        format!("until [ -e {name} ]; do sleep 0.02; done; echo {name}-is$(echo :)$(cat {name})")
    };
    let heard = request.user_text();
    match (request.prompt(), &request.results()[..]) {
        ("find b", []) => shell(&gated("b")),
        ("find b", [result]) => Answer::text(format!("I found {result}")),
        (_, []) => Answer::call("shell", json!({"command": gated("a"), "background": true}))
            .and_call("subagent", json!({"prompt": "find b", "background": true})),
        _ => match (after("a-is:", &heard), after("b-is:", &heard)) {
            (Some(a), Some(b)) => Answer::text(format!("{a} and {b}")),
            _ => Answer::text("still waiting"),
        },
    }
}

async fn the_main_job(format: Format) {
    let plugins = |ids: &str| -> String {
        let entry = |id| match id {
            "audit" => "[[plugin]]\nid = 'audit'\npath = 'audit.jsonl'\n".to_owned(),
            id => format!("[[plugin]]\nid = '{id}'\n"),
        };
        ids.split(' ').map(entry).collect()
    };
    let (sandbox, provider) = (sandbox!(), Provider::start(main_job));
    sandbox.write_config(plugins("audit shell jobs subagent"));
    let mut run = run(&sandbox, format, &provider.url(), &["go", "--allow", "shell"]);
    assert_eq!(run.until("held").await["jobs"].as_array().unwrap().len(), 2);

    sandbox.write_config(plugins("shell jobs subagent"));
    let rebuild = run.until("plugins").await;
    assert_eq!(rebuild["kept"], json!(["permissions"]));
    assert_eq!(rebuild["closed"], json!(["subagent", "jobs", "shell", "audit"]));
    assert_eq!(rebuild["started"], json!(["shell", "jobs", "subagent"]));
    sandbox.write("a", "apples");
    sandbox.write("b", "pears");

    let finished = run.finish().await.expect_code(0);
    let result = finished.result();
    assert_eq!(
        (&result["text"], &result["released"]),
        (&"apples and pears".into(), &"settled".into())
    );
    assert_eq!(finished.events_of("notice").len(), 2);
    assert_eq!(result["usage"]["output_tokens"], 5 * provider.requests().len());
    assert_eq!(finished.stderr, "");
    sandbox.assert_nothing_left();
}

#[tokio::test]
async fn the_main_job_in_the_anthropic_format() {
    the_main_job(Format::Anthropic).await;
}

#[tokio::test]
async fn the_main_job_in_the_openai_format() {
    the_main_job(Format::OpenAi).await;
}

#[tokio::test]
async fn the_main_job_in_the_responses_format() {
    the_main_job(Format::Responses).await;
}

#[tokio::test]
async fn without_allow_the_shell_is_refused_and_the_model_is_told() {
    for format in Format::ALL {
        let sandbox = sandbox!();
        let provider = Provider::script([shell("touch ran"), Answer::text("I may not")]);
        let finished = run(&sandbox, format, &provider.url(), &["go"]).finish().await;
        assert_eq!(finished.expect_code(0).result()["text"], "I may not");
        assert!(provider.requests()[1].results()[0].to_string().contains("error: denied"));
        assert!(!sandbox.cwd().join("ran").exists());
    }
}

#[tokio::test]
async fn jobs_do_not_inherit_keys() {
    let (sandbox, provider) = (sandbox!(), Provider::script([shell("env"), Answer::text("done")]));
    let run = run(&sandbox, Format::OpenAi, &provider.url(), &["go", "--allow", "shell"]);
    let finished = run.finish().await.expect_code(0);
    let environment = provider.requests()[1].results()[0].to_string();
    assert!(environment.contains("HOME=") && !environment.contains(KEY), "{environment}");
    assert!(!finished.stdout.contains(KEY));
}

#[tokio::test]
async fn a_missing_key_is_bad_usage_and_makes_no_request() {
    let (sandbox, provider) = (sandbox!(), Provider::script([Answer::text("unasked")]));
    for format in Format::ALL {
        let args = ["run", "go", "--model", format.model(), "--base-url", &provider.url()];
        let stderr = sandbox.run(args).await.expect_code(2).stderr;
        assert!(stderr.contains(format.key_variable()) && stderr.lines().count() == 1, "{stderr}");
    }
    assert_eq!(provider.requests().len(), 0);
}

#[tokio::test]
async fn an_unreachable_endpoint_fails_with_one_line() {
    let (sandbox, (_port, url)) = (sandbox!(), closed_port());
    for format in Format::ALL {
        let finished = run(&sandbox, format, &url, &["go"]).finish().await.expect_code(1);
        assert_eq!(finished.result()["is_error"], true);
        let stderr = finished.stderr;
        assert!(stderr.starts_with(&format!("error: cannot reach {url}: ")), "{stderr}");
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
    }
}

#[tokio::test]
async fn a_conversation_killed_in_a_tool_call_is_valid_when_resumed() {
    for format in Format::ALL {
        let calls = shell("echo > started; sleep 600").and_call("job_list", json!({}));
        let (sandbox, provider) =
            (sandbox!(), Provider::script([calls, Answer::text("carried on")]));
        let mut first = run(&sandbox, format, &provider.url(), &["go", "--allow", "shell"]);
        let session = first.until("started").await["session"].as_str().unwrap().to_owned();
        first.until("tool_result").await;
        sandbox.wait_for_file("started").await;
        first.signal(Signal::KILL);
        assert_eq!(first.exit_code().await, None);
        sandbox.wait_until_nothing_left().await;

        let second = run(&sandbox, format, &provider.url(), &["--resume", &session]);
        assert_eq!(second.finish().await.expect_code(0).result()["text"], "carried on");
        let request = &provider.requests()[1];
        assert!(request.results()[0].to_string().contains("error: cancelled"));
        assert!(!request.results()[1].to_string().contains("error"));
        assert!(request.user_text().contains("lost"), "{}", request.user_text());
    }
}
