//! What is sent and what is made of a good reply. The provider refuses an invalid conversation.

use scopetree_host::{Event, JobSpec, Usage};
use scopetree_tests::provider::{Answer, End, Entry, Format, Provider};
use serde_json::json;

use crate::support::{Chat, ask_once, llm};

#[tokio::test]
async fn text_streams_and_parallel_calls_are_answered_in_order() {
    const ANSWER: &str = "Both came back: größer, 日本語 and 🦀, in more than one piece.";
    for format in Format::ALL {
        let calls = Answer::call("echo", json!({"say": "the first \"one\""}))
            .and_call("web_search", json!({"say": "the second, 日本語"}));
        let provider = Provider::script([calls, Answer::text(ANSWER)]);
        let said = ask_once(llm(format, &provider)).await;
        assert_eq!(said.answer(), ANSWER);
        assert!(said.pieces.len() > 1 && said.pieces.concat() == ANSWER, "{:?}", said.pieces);
        assert_eq!(said.outcome.usage, Usage::new(20, 10));
        let texts = [json!({"text": "the first \"one\""}), json!({"text": "the second, 日本語"})];
        assert_eq!(provider.requests()[1].results(), texts.each_ref());
    }
}

#[tokio::test]
async fn text_is_shown_before_the_reply_ends() {
    for format in Format::ALL {
        let provider = Provider::script([Answer::text("Hello").ending(End::Stalled)]);
        let chat = Chat::open(llm(format, &provider)).await;
        let mut query = chat.session.query("go").await.unwrap();
        assert!(matches!(query.next().await, Some(Event::Started { .. })));
        assert!(matches!(query.next().await, Some(Event::Text { text, .. }) if text == "Hello"));
    }
}

#[tokio::test]
async fn malformed_calls_go_back_as_tool_errors() {
    for format in Format::ALL {
        let calls = Answer::default()
            .and_raw_call("echo", r#"{"say": "unfinished"#)
            .and_raw_call("echo", "[1]")
            .and_raw_call("no such.tool!", "{}")
            .and_raw_call("echo", "");
        let provider = Provider::script([calls, Answer::text("sorry")]);
        assert_eq!(ask_once(llm(format, &provider)).await.answer(), "sorry");
        let request = &provider.requests()[1];
        let results = request.results();
        let codes: Vec<_> = results.iter().map(|result| result["error"]["code"].as_str()).collect();
        let invalid = Some("invalid_argument");
        assert_eq!(codes, [invalid, invalid, Some("unknown_tool"), None]);
        assert!(results[0].to_string().contains("unfinished"), "{}", results[0]);
        if format == Format::Anthropic {
            assert_eq!(request.body["messages"][2]["content"][0]["is_error"], true);
        }
    }
}

#[tokio::test]
async fn blank_replies_and_failed_turns_leave_a_valid_conversation() {
    for format in Format::ALL {
        let provider = Provider::script([
            Answer::text(""),
            Answer::status(400, "no"),
            Answer::text(" \n").and_call("echo", json!({})),
            Answer::text("done"),
        ]);
        let chat = Chat::open(llm(format, &provider)).await;
        assert_eq!(chat.ask("one").await.answer(), "");
        chat.ask("two").await.expect_error("400");
        assert_eq!(chat.ask("three").await.answer(), "done");
        let text = provider.requests()[3].user_text();
        assert_eq!(text.split_whitespace().collect::<Vec<_>>(), ["one", "two", "three"]);
    }
}

#[tokio::test]
async fn a_notice_may_follow_the_results_of_parallel_calls() {
    for format in Format::ALL {
        let calls = Answer::call("echo", json!({})).and_call("echo", json!({}));
        let provider = Provider::script([calls, Answer::status(400, "no"), Answer::text("done")]);
        let chat = Chat::open(llm(format, &provider)).await;
        chat.ask("go").await.expect_error("400");
        let mut events = chat.session.events(chat.session.cursor());
        let job = chat.session.start_job(JobSpec::new("bake"), async |_| Ok("a loaf".into()));
        job.await.unwrap();
        while !matches!(events.next().await.unwrap().1, Event::TurnEnded { .. }) {}
        let entries = &provider.requests()[2].entries;
        let [.., Entry::Result(_), Entry::Result(_), Entry::User(notice)] = &entries[..] else {
            panic!("{entries:?}")
        };
        assert!(notice.contains("a loaf"), "{notice}");
    }
}

#[tokio::test]
async fn a_conversation_can_move_to_the_other_provider() {
    let long = "x".repeat(80);
    for (from, to) in [(Format::OpenAi, Format::Anthropic), (Format::Anthropic, Format::OpenAi)] {
        let call = |id| Answer::call("echo", json!({})).with_id(id).reasoning("private thoughts");
        let calls = ["functions.echo:0", &long, "same", "same"].map(call);
        let provider = Provider::script(calls.into_iter().chain([Answer::text("done")]));
        let mut chat = Chat::open(llm(from, &provider)).await;
        assert_eq!(chat.ask("go").await.answer(), "done");
        chat.switch_to(llm(to, &provider)).await;
        assert_eq!(chat.ask("again").await.answer(), "done");

        let requests = provider.requests();
        let thoughts = |number: usize| requests[number].body.to_string().matches("private").count();
        assert_eq!((thoughts(4), thoughts(5)), (4, 0), "reasoning is for the model that wrote it");
        assert_eq!(requests[5].results().len(), 4);
    }
}

#[tokio::test]
async fn a_call_whose_index_starts_at_one_runs_once() {
    let function = json!({"name": "echo", "arguments": "{}"});
    let delta = json!({"tool_calls": [{"index": 1, "id": "only", "function": function}]});
    let chunk = json!({"choices": [{"delta": delta, "finish_reason": "tool_calls"}]});
    let stream = Answer::raw(200, format!("data: {chunk}\n\ndata: [DONE]\n\n"));
    let provider = Provider::script([stream, Answer::text("done")]);
    assert_eq!(ask_once(llm(Format::OpenAi, &provider)).await.answer(), "done");
    assert_eq!(provider.requests()[1].results().len(), 1);
}
