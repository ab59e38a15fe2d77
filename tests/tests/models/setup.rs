//! Model names, URLs, keys and per-model settings.

use scopetree_llm::{Llm, Price};
use scopetree_tests::provider::{Answer, Format, KEY, Provider};
use scopetree_tests::sandbox;
use serde_json::json;

use crate::support::{Chat, ask_once, closed_port, llm_at, start};

#[tokio::test]
async fn a_base_url_needs_no_trailing_slash() {
    let provider = Provider::script([Answer::text("here")]);
    let bare = provider.url().trim_end_matches('/').to_owned();
    for format in Format::ALL {
        for url in [format!(" {bare} "), format!("{bare}//")] {
            assert_eq!(ask_once(llm_at(format, &url)).await.answer(), "here");
        }
    }
}

#[tokio::test]
async fn the_name_and_the_token_limit_are_sent_as_given() {
    let provider = Provider::script([Answer::text("here")]);
    for prefix in ["anthropic", "OpenAI"] {
        for name in ["qwen-max", "vendor/model:7b", "a::b"] {
            let llm = Llm::builder(format!("{prefix}::{name}")).base_url(provider.url()).key(KEY);
            ask_once(llm.max_tokens(77)).await.answer();
            let body = provider.requests().pop().unwrap().body;
            assert_eq!((&body["model"], &body["max_tokens"]), (&name.into(), &77.into()));
            assert!(body["reasoning_effort"].is_null() && body["thinking"].is_null(), "{body}");
        }
    }
}

#[tokio::test]
async fn the_token_limit_fits_a_small_context_and_beats_the_body() {
    let provider = Provider::script([Answer::text("here")]);
    let unlisted = || Llm::builder("anthropic::local").base_url(provider.url()).key(KEY);
    let in_body = || unlisted().body_field("max_tokens", 9.into());
    for (llm, limit) in
        [(unlisted().context_size(8000), 1600), (in_body(), 9), (in_body().max_tokens(7), 7)]
    {
        ask_once(llm).await.answer();
        assert_eq!(provider.requests().pop().unwrap().body["max_tokens"], limit);
    }
}

#[tokio::test]
async fn a_prompt_that_exceeds_the_stated_context_is_sent_whole_with_one_warning() {
    let call = Answer::call("echo", json!({}));
    let provider = Provider::script([call, Answer::text("here")]);
    let chat = Chat::open(llm_at(Format::OpenAi, &provider.url()).context_size(1000)).await;
    let said = chat.ask(&"many words ".repeat(2000)).await;
    assert_eq!(said.answer(), "here");
    let [warning] = &said.warnings[..] else { panic!("{:?}", said.warnings) };
    assert!(warning.contains("context size of 1000"), "{warning}");
    assert!(provider.requests()[0].body.to_string().len() > 22_000);
}

#[test]
fn bad_options_are_named_and_secrets_are_not() {
    const URL: &str = "http://127.0.0.1/v1";
    let cases = [
        ("gpt", URL, KEY, "write anthropic::NAME or openai::NAME"),
        ("openai::", URL, KEY, "write anthropic::NAME"),
        ("opnai::gpt", URL, KEY, "unknown provider \"opnai\""),
        ("openai::gpt", "localhost:8080/v1", KEY, "must start with http://"),
        ("openai::gpt", "http://127.0.0.1:99999", KEY, "invalid port"),
        ("openai::gpt", "http://me:secret@127.0.0.1/v1", KEY, "not in the URL"),
        ("anthropic::claude", "http://127.0.0.1/v1?secret", KEY, "no query string"),
        ("anthropic::claude", URL, " ", "set ANTHROPIC_API_KEY"),
        ("openai::gpt", URL, "secret\nkey", "not printable ASCII"),
    ];
    for (model, url, key, message) in cases {
        let error = Llm::builder(model).base_url(url).key(key).build().unwrap_err().to_string();
        assert!(error.contains(message) && !error.contains("secret"), "{error}");
    }
    let builder = Llm::builder("openai::gpt").base_url(format!("{URL}?secret")).key("secret");
    assert!(!format!("{builder:?} {:?}", builder.clone().build().unwrap()).contains("secret"));
}

#[test]
fn bad_settings_are_named() {
    let llm = || llm_at(Format::OpenAi, "http://127.0.0.1/v1");
    let cases = [
        (llm().context_size(0), "context size"),
        (llm().price(Price::per_million(f64::NAN, 1.0)), "a price"),
        (llm().header("no name", "x"), "\"no name\""),
        (llm().header("x-team", "secret\nmore"), "x-team"),
        (llm().body_field("stream", false.into()), "`stream`"),
    ];
    for (llm, message) in cases {
        let error = llm.build().unwrap_err().to_string();
        assert!(error.contains(message) && !error.contains("secret"), "{error}");
    }
}

#[tokio::test]
async fn the_sdks_variables_name_a_gateway_unless_a_flag_does() {
    let (sandbox, provider) = (sandbox!(), Provider::script([Answer::text("here")]));
    let (url, (_port, closed)) = (provider.url(), closed_port());
    let gateway = [("ANTHROPIC_BASE_URL", url.trim_end_matches("v1/")), ("OPENAI_BASE_URL", &url)];
    let unused = [("ANTHROPIC_BASE_URL", closed.as_str()), ("OPENAI_BASE_URL", &closed)];
    for format in Format::ALL {
        let args = ["go", "--model", format.model(), "--base-url", &url];
        start(&sandbox, &args[..3], &gateway).finish().await.expect_code(0);
        start(&sandbox, &args, &unused).finish().await.expect_code(0);
    }
    assert_eq!(provider.requests().len(), 6);
}

#[tokio::test]
async fn the_config_chooses_the_model_and_its_settings() {
    let (sandbox, provider) = (sandbox!(), Provider::script([Answer::text("here")]));
    sandbox.write_config(format!(
        r#"
        model = "openai::mock"
        base_url = "{}"
        system = "You are terse."

        [models."OpenAI::mock"]
        price = {{ input = 1e6, output = 2000000, cache_read = 0.5e6 }}
        headers = {{ x-team = "blue" }}
        body = {{ temperature = 0.5, stream_options = {{ extra = true }} }}
        "#,
        provider.url()
    ));
    let result = start(&sandbox, &["go"], &[]).finish().await.expect_code(0).result();
    assert_eq!(result["usage"]["cost_usd"], 4.0 + 6.0 * 0.5 + 5.0 * 2.0);
    let request = &provider.requests()[0];
    assert_eq!(request.headers["x-team"], "blue");
    assert_eq!(request.body["temperature"], 0.5);
    assert_eq!(request.body["stream_options"], json!({"include_usage": true, "extra": true}));
    assert!(request.body["messages"][0]["content"].as_str().unwrap().starts_with("You are terse."));

    for (config, message) in [
        ("[models.mock]", "line 1: \"mock\" is not a model"),
        ("[models.'opnai::mock']", "line 1: invalid model \"opnai::mock\": unknown provider"),
        ("\n[models.'openai::mock']\nbase_url = 'localhost'", "line 2: invalid base URL"),
        ("[models.'openai::mock']\nprice = { input = -1, output = 1 }", "line 1: invalid model"),
        (
            "[models.'openai::mock']\ncontxt = 1",
            "line 2: unknown key `contxt`; did you mean `context`?",
        ),
    ] {
        sandbox.write_config(config);
        let args = ["go", "--model", "openai::mock", "--base-url", &provider.url()];
        let stderr = start(&sandbox, &args, &[]).finish().await.expect_code(2).stderr;
        assert!(stderr.contains(message), "{stderr}");
    }
}
