//! Model names, URLs and keys.

use scopetree_llm::Llm;
use scopetree_tests::provider::{Answer, Format, KEY, Provider};

use crate::support::{ask_once, llm_at};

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
