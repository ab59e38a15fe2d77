//! What is sent and what is made of a good reply. The provider refuses an invalid conversation.

use scopetree_host::{Event, JobSpec};
use scopetree_llm::Llm;
use scopetree_tests::provider::{Answer, End, Entry, Format, Habit, KEY, Provider};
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
        let usage = json!({"input_tokens": 20, "output_tokens": 10, "cache_read_tokens": 12});
        assert_eq!(json!(said.outcome.usage), usage);
        let texts = [json!("the first \"one\""), json!("the second, 日本語")];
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
        let codes: Vec<_> = results
            .iter()
            .map(|result| result.as_str()?.strip_prefix("[error: ")?.split(']').next())
            .collect();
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
            Answer::text(" "),
            Answer::status(400, "no"),
            Answer::text(" \n").and_call("echo", json!({})),
            Answer::text("done"),
        ]);
        let chat = Chat::open(llm(format, &provider)).await;
        chat.ask("one").await.expect_error("an empty reply");
        chat.ask("two").await.expect_error("400");
        assert_eq!(chat.ask("three").await.answer(), "done");
        let text = provider.requests()[4].user_text();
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
        let Some(Entry::User(notice)) = entries.last() else { panic!("{entries:?}") };
        assert_eq!(provider.requests()[2].results().len(), 2);
        assert!(notice.contains("a loaf"), "{notice}");
    }
}

#[tokio::test]
async fn a_conversation_can_move_to_any_other_format() {
    let long = "x".repeat(80);
    let pairs = Format::ALL.into_iter().flat_map(|from| Format::ALL.map(|to| (from, to)));
    for (from, to) in pairs.filter(|(from, to)| from != to) {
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

#[tokio::test]
async fn every_servers_way_of_streaming_gives_the_same_calls_and_gets_its_reasoning_back() {
    let inputs = [json!({"say": "the first, in pieces"}), json!({"say": "second"})];
    for habit in Habit::ALL {
        let calls = Answer::text("Two calls.").reasoning("I will echo twice");
        let calls =
            inputs.iter().fold(calls, |answer, input| answer.and_call("echo", input.clone()));
        let overloaded = Answer::text("half").ending(End::Overloaded);
        let answers = [calls, overloaded, Answer::text("done")].map(|answer| answer.habit(habit));
        let provider = Provider::script(answers);
        let said = ask_once(llm(Format::OpenAi, &provider)).await;
        assert_eq!((said.answer(), said.retries()), ("done", 1), "{habit:?}");
        assert_eq!(said.calls(), inputs.each_ref(), "{habit:?}");
        assert_eq!(said.outcome.usage.output_tokens, 10, "{habit:?}");
        let request = &provider.requests()[2];
        assert_eq!(request.entries[1], Entry::Reasoning("I will echo twice".into()), "{habit:?}");
        if habit == Habit::OpenRouter {
            assert!(request.body["messages"][2]["reasoning_details"][0]["data"].is_string());
            assert_eq!(said.outcome.usage.cost_usd, Some(0.5));
        }
    }
}

#[tokio::test]
async fn an_empty_reply_is_asked_for_once_more_and_erases_no_held_answer() {
    for format in Format::ALL {
        let empty = Answer::text("").reasoning("nothing to add");
        let provider = Provider::script([empty.clone(), Answer::text("the answer"), empty]);
        let chat = Chat::open(llm(format, &provider)).await;
        let mut events = chat.session.events(chat.session.cursor());
        let job = chat.session.start_job(JobSpec::new("bake"), async move |_| {
            while !matches!(events.next().await.unwrap().1, Event::TurnEnded { .. }) {}
            Ok("a loaf".into())
        });
        job.await.unwrap();
        let said = chat.ask("go").await;
        assert_eq!((said.answer(), provider.requests().len()), ("the answer", 4));
        assert!(said.warnings.last().unwrap().contains("earlier answer stands"));
        assert_eq!(said.outcome.usage.output_tokens, 20);
        chat.ask("another question").await.expect_error("an empty reply");
    }
}

#[tokio::test]
async fn anthropic_is_asked_to_cache_the_tools_the_system_prompt_and_the_messages() {
    let provider = Provider::script([Answer::text("done")]);
    ask_once(llm(Format::Anthropic, &provider)).await.answer();
    let body = &provider.requests()[0].body;
    for block in [&body["tools"][1], &body["system"][0], &body["messages"][0]["content"][0]] {
        assert_eq!(block["cache_control"]["type"], "ephemeral", "{body}");
    }
}

#[tokio::test]
async fn current_openai_models_get_their_tools_through_the_responses_api() {
    let provider = Provider::script([Answer::call("echo", json!({})), Answer::text("done")]);
    let at = |model| Llm::builder(model).base_url(provider.url()).key(KEY);
    ask_once(at("openai::gpt-5.6")).await.expect_error("openai-responses::NAME");
    assert_eq!(provider.take_refusals().len(), 1);
    let said = ask_once(at("openai-responses::gpt-5.6")).await;
    assert_eq!((said.answer(), said.calls().len()), ("done", 1));
    assert!(said.outcome.usage.cost_usd.unwrap() > 0.0, "the catalogue has its price");
    let body = &provider.requests()[1].body;
    assert_eq!(
        [&body["store"], &body["include"]],
        [&json!(false), &json!(["reasoning.encrypted_content"])]
    );
}
