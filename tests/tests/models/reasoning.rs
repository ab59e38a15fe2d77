//! Reasoning goes back as it came, unless the server would refuse it.

use std::path::{Path, PathBuf};

use scopetree_host::{Message, Model, ModelRequest};
use scopetree_tests::provider::{Answer, Entry, Format, Habit, Provider, Request};
use scopetree_tests::sandbox;
use serde_json::{Value, json};

use crate::support::{Chat, echoes, llm, start};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/reasoning").join(name)
}

fn reasoning(request: &Request) -> Vec<&str> {
    let texts = request.entries.iter().filter_map(|entry| match entry {
        Entry::Reasoning(text) => Some(text.as_str()),
        _ => None,
    });
    texts.collect()
}

fn interleaved() -> Answer {
    Answer::text("First this.")
        .reasoning("one")
        .and_call("echo", json!({"say": "a"}))
        .and_reasoning("two")
        .and_call("echo", json!({"say": "b"}))
        .habit(Habit::Gemini)
}

fn assert_interleaved(format: Format, request: &Request) {
    let thought = |text: &str| Entry::Reasoning(text.into());
    let call = |say| Entry::Call("echo".into(), json!({"say": say}));
    let said = Entry::Assistant("First this.".into());
    let expected = match format {
        // A Chat message has one field for its reasoning.
        Format::OpenAi => vec![thought("onetwo"), said, call("a"), call("b")],
        _ => vec![thought("one"), said, call("a"), thought("two"), call("b")],
    };
    assert_eq!(request.entries[1..=expected.len()], expected);
}

#[tokio::test]
async fn a_replys_blocks_go_back_in_order_also_after_a_resume() {
    for format in Format::ALL {
        let provider = Provider::script([interleaved(), Answer::text("done")]);
        let mut chat = Chat::open(llm(format, &provider)).await;
        chat.ask("go").await.answer();
        chat.switch_to(llm(format, &provider)).await;
        chat.ask("again").await.answer();
        provider.requests()[1..].iter().for_each(|request| assert_interleaved(format, request));
    }
}

#[tokio::test]
async fn a_rebuild_drops_only_the_reasoning_that_is_bound_to_the_old_tools() {
    for format in Format::ALL {
        let provider = Provider::start(|request| {
            Answer::text("done").reasoning(&format!("thought {}", request.number))
        });
        let chat = Chat::open(llm(format, &provider)).await;
        for tools in [&["echo"][..], &["echo"], &["echo", "new"], &["echo", "new"], &["echo"]] {
            chat.test.location().activate([echoes(tools)]).await.unwrap();
            assert_eq!(chat.ask("go").await.warnings, [""; 0]);
        }
        let requests = provider.requests();
        let sent: Vec<_> = requests.iter().map(|request| reasoning(request).len()).collect();
        assert_eq!(
            sent,
            if format == Format::Anthropic { [0, 1, 0, 1, 2] } else { [0, 1, 2, 3, 4] }
        );
    }
}

#[tokio::test]
async fn reasoning_that_the_server_refuses_is_never_sent_again() {
    let refusals = [
        (Format::Anthropic, "messages.1.content.0: Invalid `signature` in `thinking` block"),
        (Format::Responses, "invalid_encrypted_content"),
    ];
    for (format, refusal) in refusals {
        let call = |thought| Answer::call("echo", json!({})).reasoning(thought);
        let answers =
            [call("old"), Answer::status(400, refusal), call("new"), Answer::text("done")];
        let provider = Provider::script(answers);
        assert_eq!(Chat::open(llm(format, &provider)).await.ask("go").await.answer(), "done");
        let requests = provider.requests();
        let sent: Vec<_> = requests.iter().map(reasoning).collect();
        assert_eq!(sent, [vec![], vec!["old"], vec![], vec!["new"]]);
    }
}

/// What is stored is a format. A prefix's hash is not, since any other only drops the reasoning.
#[tokio::test]
async fn stored_blocks_keep_their_format() {
    let golden: Value =
        std::fs::read_to_string(fixture("version-2.json")).unwrap().parse().unwrap();
    for format in Format::ALL {
        let provider = Provider::script([interleaved(), Answer::text("done")]);
        let chat = Chat::open(llm(format, &provider)).await;
        chat.ask("go").await.answer();
        let mut stored = json!(chat.session.messages().await.unwrap()[1]);
        if format == Format::Anthropic {
            let data = &mut stored["provider_data"];
            data["prefix"] = "PREFIX".into();
            data["blocks"][0]["item"]["signature"] = "FIRST".into();
            data["blocks"][3]["item"]["signature"] = "SECOND".into();
        }
        assert_eq!(stored, golden[format.model()], "{stored}");
    }
}

#[tokio::test]
async fn a_reply_that_a_wrapper_has_changed_is_sent_as_changed() {
    for format in Format::ALL {
        let provider = Provider::script([interleaved(), Answer::text("done")]);
        let chat = Chat::open(llm(format, &provider)).await;
        chat.ask("go").await.answer();
        let mut messages = chat.session.messages().await.unwrap();
        messages.pop();
        let Message::Assistant { text, calls, .. } = &mut messages[1] else { panic!("no reply") };
        *text = "Redacted.".into();
        calls[0].input = json!({"say": "redacted"});
        let request = ModelRequest::new(&chat.session, chat.session.scope())
            .with_messages(messages)
            .with_tools(chat.test.location().tools().await);
        llm(format, &provider).build().unwrap().respond(&request).await.unwrap();
        let entries = &provider.requests()[2].entries;
        assert!(entries.contains(&Entry::Assistant("Redacted.".into())), "{entries:?}");
        assert!(entries.contains(&Entry::Call("echo".into(), json!({"say": "redacted"}))));
    }
}

#[tokio::test]
async fn a_session_that_format_1_stored_with_its_reasoning_resumes() {
    let sessions = [
        // Format 1 does not say what a thinking block is bound to, so this model gets none.
        ("anthropic::mock", "ses_dcqc7dm0kz8e2e", &[][..]),
        ("openai::mock", "ses_dcqc7dj297vtcy", &["thought 0", "thought 1"]),
        ("anthropic::claude-sonnet-4-5", "ses_dcqc7dqvwcfhp1", &["thought 0", "thought 1"]),
    ];
    for (model, session, expected) in sessions {
        let (sandbox, provider) = (sandbox!(), Provider::script([Answer::text("resumed")]));
        sandbox.write(
            sandbox.state().join("store.db"),
            std::fs::read(fixture("format-1.db")).unwrap(),
        );
        // The fixture ages, and must not be pruned.
        sandbox.write_config("[store]\nkeep_for = '1000000h'\n");
        let url = provider.url();
        let args = ["again", "--resume", session, "--model", model, "--base-url", &url];
        let finished = start(&sandbox, &args, &[]).finish().await;
        assert_eq!(finished.expect_code(0).result()["text"], "resumed");
        let request = &provider.requests()[0];
        assert_eq!((request.results().len(), &reasoning(request)[..]), (1, expected));
    }
}
