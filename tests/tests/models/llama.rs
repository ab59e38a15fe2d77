//! The binary against a real llama.cpp server, whose URL is in `SCOPETREE_TEST_LLAMA`.
//!
//! Its model is too small to follow instructions, so these check the protocol and not the words.

use scopetree_tests::provider::Format;
use scopetree_tests::{Finished, Sandbox, sandbox};

use crate::support::run;

const FORMATS: [Format; 2] = [Format::OpenAi, Format::Anthropic];
/// The model then stops after one sentence, well before the token limit.
const BRIEF: &str = "temperature = 0, stop = ['.'], stop_sequences = ['.']";

async fn ask(
    sandbox: &Sandbox,
    format: Format,
    body: &str,
    plugin: &str,
    args: &[&str],
) -> Finished {
    let url = std::env::var("SCOPETREE_TEST_LLAMA").expect("no server is named");
    sandbox.write_config(format!(
        "plugin = [{plugin}]\n[models.'{}']\nbody = {{ {body} }}\n",
        format.model()
    ));
    run(sandbox, format, &url, &[&["--max-tokens", "200"], args].concat()).finish().await
}

#[tokio::test]
#[ignore = "needs a llama.cpp server"]
async fn text_is_streamed() {
    for format in FORMATS {
        let finished = ask(&sandbox!(), format, BRIEF, "", &["Say hello."]).await.expect_code(0);
        let (result, pieces) = (finished.result(), finished.events_of("text"));
        let streamed: String = pieces.iter().map(|piece| piece["text"].as_str().unwrap()).collect();
        assert!(pieces.len() > 1 && result["text"] == streamed, "{}", finished.stdout);
        assert!(result["usage"]["input_tokens"].as_u64() > Some(50), "{result}");
    }
}

#[tokio::test]
#[ignore = "needs a llama.cpp server"]
async fn a_forced_call_runs_and_its_result_goes_back() {
    for (format, forced) in FORMATS.into_iter().zip(["'required'", "{ type = 'any' }"]) {
        let (sandbox, plugin) = (sandbox!(), "{ id = 'wake' }");
        let forced = format!("temperature = 0, tool_choice = {forced}");
        // The server lets any text come before a forced call, so the prompt leads straight to one.
        let prompt = "Repeat this exactly: <tool_call>\n{\"name\": \"wake_list\", \"arguments\": {}}\n</tool_call>";
        let args = [prompt, "--max-turns", "1"];
        let first = ask(&sandbox, format, &forced, plugin, &args).await;
        let calls = first.events_of("tool_call");
        assert!(calls.first().is_some_and(|call| call["input"].is_object()), "{}", first.stdout);
        assert_eq!(first.events_of("tool_result").len(), calls.len());

        let result = first.result();
        let args = ["Say hello.", "--resume", result["session"].as_str().unwrap()];
        ask(&sandbox, format, BRIEF, plugin, &args).await.expect_code(0);
    }
}

#[tokio::test]
#[ignore = "needs a llama.cpp server"]
async fn a_session_recovers_from_a_real_overflow() {
    for format in FORMATS {
        let sandbox = sandbox!();
        let long = "The quick brown fox jumps over the lazy dog. ".repeat(230);
        let first = ask(&sandbox, format, BRIEF, "", &[&long]).await.expect_code(1).result();
        assert!(
            first["text"].as_str().unwrap().contains("exceeds the available context"),
            "{first}"
        );

        let args = ["Say hello.", "--resume", first["session"].as_str().unwrap()];
        let second = ask(&sandbox, format, BRIEF, "", &args).await.expect_code(0);
        assert_eq!(second.events_of("compacted").len(), 1, "{}", second.stdout);
        assert_eq!(second.events_of("retry").len(), 1, "{}", second.stdout);
    }
}
