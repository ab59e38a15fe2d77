//! Busy, broken and absent servers.

use std::time::Duration;

use scopetree_tests::provider::{Answer, End, Format, Habit, Provider};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep};

use crate::support::{Chat, ask_once, closed_port, llm, llm_at};

#[tokio::test]
async fn a_stream_that_breaks_is_retried_and_runs_no_tool() {
    for format in Format::ALL {
        for end in [End::Cut, End::Broken, End::Overloaded] {
            let half = Answer::text("The answer is").and_call("echo", json!({})).ending(end);
            let provider =
                Provider::script([Answer::text("").ending(end), half, Answer::text("whole")]);
            let said = ask_once(llm(format, &provider)).await;
            assert_eq!((said.answer(), said.pieces.concat().as_str()), ("whole", "whole"));
            assert_eq!((said.retries(), said.calls().len()), (2, 0), "{format:?} {end:?}");
        }
    }
}

#[tokio::test]
async fn the_input_of_a_broken_stream_counts_where_it_was_reported() {
    let provider =
        Provider::script([Answer::text("The").ending(End::Broken), Answer::text("whole")]);
    assert_eq!(ask_once(llm(Format::Anthropic, &provider)).await.outcome.usage.input_tokens, 20);
}

#[tokio::test]
async fn a_reply_that_was_stopped_is_an_error_whose_tokens_count() {
    let call = Answer::text("The answer is").and_call("echo", json!({}));
    let cases = [
        (Answer::text("The answer is").ending(End::TokenLimit), "token limit"),
        (call.ending(End::Filtered), "the provider stopped it"),
    ];
    for format in Format::ALL {
        for (stopped, message) in cases.clone() {
            let provider = Provider::script([stopped, Answer::text("whole")]);
            let chat = Chat::open(llm(format, &provider)).await;
            let said = chat.ask("go").await;
            said.expect_error(message);
            assert_eq!((said.calls().len(), said.outcome.usage.output_tokens), (0, 5));
            assert_eq!(chat.ask("again").await.answer(), "whole");
        }
    }
}

#[tokio::test]
async fn a_model_whose_call_the_token_limit_cut_is_told_and_goes_on() {
    let cut = Answer::call("echo", json!({"say": "whole"}))
        .and_raw_call("echo", r#"{"say": "rm -rf build/ca"#)
        .ending(End::TokenLimit);
    for format in Format::ALL {
        let provider = Provider::script([cut.clone(), Answer::text("smaller")]);
        let said = ask_once(llm(format, &provider)).await;
        assert_eq!((said.answer(), said.calls().len()), ("smaller", 0));
        assert_eq!(said.outcome.usage.output_tokens, 10);
        assert!(provider.requests()[1].user_text().contains("token limit"));

        let provider = Provider::script([cut.clone()]);
        ask_once(llm(format, &provider)).await.expect_error("token limit");
        assert_eq!(provider.requests().len(), 4);
    }
}

#[tokio::test]
async fn a_body_without_an_end_is_cut_off() {
    let endless = [
        (Answer::raw(200, "data: ").and_flood("x"), "an event passed 16 MiB"),
        (Answer::raw(400, "too much ").and_flood("x"), "400 Bad Request: too much x"),
    ];
    for (answer, message) in endless {
        let provider = Provider::script([answer]);
        ask_once(llm(Format::OpenAi, &provider)).await.expect_error(message);
        assert_eq!(provider.requests().len(), 1);
    }
}

#[tokio::test]
async fn a_flood_of_calls_is_refused() {
    let calls = (0..1100).fold(Answer::default(), |answer, _| answer.and_raw_call("echo", ""));
    for format in Format::ALL {
        let provider = Provider::script([calls.clone().habit(Habit::Gemini)]);
        let said = ask_once(llm(format, &provider)).await;
        said.expect_error("was cut off");
        assert_eq!(said.calls().len(), 0);
    }
}

#[tokio::test]
async fn every_servers_words_for_an_overflow_lead_to_a_compaction() {
    let in_other_words = [
        Answer::status(413, "Request exceeds the maximum allowed number of bytes."),
        Answer::status(400, "This model's maximum context length is 4096 tokens. However, you requested 5000"),
        Answer::status(400, "Prompt contains 40000 tokens, too large for model with 32768 maximum context length"),
        Answer::status(400, "request (5000 tokens) exceeds the available context size (4096 tokens)"),
        Answer::raw(400, json!([{"error": {"message": "The input token count (9) exceeds the maximum number of tokens allowed (8192)."}}]).to_string()),
    ];
    let own_words = Format::ALL.map(|format| (format, Answer::overflow(format, 9000, 8000)));
    for (format, overflow) in
        own_words.into_iter().chain(in_other_words.map(|it| (Format::OpenAi, it)))
    {
        let echo = Answer::call("echo", json!({}));
        let answers =
            [echo.clone(), echo, overflow, Answer::text("my notes"), Answer::text("done")];
        let provider = Provider::script(answers);
        assert_eq!(ask_once(llm(format, &provider)).await.answer(), "done");
        let requests = provider.requests();
        assert!(requests[3].is_for_summary() && requests[4].prompt().contains("my notes"));
    }
}

#[tokio::test]
async fn a_stalled_stream_times_out() {
    for format in Format::ALL {
        let provider = Provider::script([Answer::text("The answer is").ending(End::Stalled)]);
        let said = ask_once(llm(format, &provider).stall_timeout(Duration::from_millis(100))).await;
        said.expect_error("sent nothing for 100ms");
    }
}

#[tokio::test]
async fn a_server_that_accepts_and_never_answers_times_out() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    let llm = llm_at(Format::OpenAi, &url).stall_timeout(Duration::from_millis(100));
    ask_once(llm).await.expect_error("timed out");
}

#[tokio::test]
async fn keep_alive_comments_are_no_stall() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    let chat = Chat::open(llm_at(Format::OpenAi, &url).stall_timeout(Duration::from_secs(1))).await;
    let serve = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        let _ = socket.read_u8().await;
        let _ =
            socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n").await;
        for _ in 0..60 {
            sleep(Duration::from_millis(25)).await;
            let _ = socket.write_all(b": thinking\n\n").await;
        }
        let choice = json!({"index": 0, "delta": {"content": "at last"}, "finish_reason": "stop"});
        let reply = format!("data: {}\n\ndata: [DONE]\n\n", json!({"choices": [choice]}));
        let _ = socket.write_all(reply.as_bytes()).await;
        std::future::pending::<()>().await;
    };
    // The server shares this thread, so a starved thread is a true stall.
    let mut starved = false;
    let watch = async {
        while !starved {
            let before = Instant::now();
            sleep(Duration::from_millis(10)).await;
            starved = before.elapsed() > Duration::from_millis(150);
        }
    };
    let said = tokio::select! {
        biased;
        _ = futures::future::join(watch, serve) => unreachable!("the server never ends"),
        said = chat.ask("go") => said,
    };
    assert!(said.outcome.text == "at last" || starved, "{:?}", said.outcome);
}

#[tokio::test]
async fn a_body_that_is_no_reply_is_an_error() {
    for format in Format::ALL {
        for body in ["", "<html>Welcome</html>", "data: [DONE]\n\n", "data: {broken\n\n"] {
            let provider = Provider::script([Answer::raw(200, body)]);
            ask_once(llm(format, &provider)).await.expect_error("");
        }
    }
}

#[tokio::test]
async fn a_refusal_is_an_error_and_no_blank_answer() {
    let ask = async |delta: serde_json::Value| {
        let event = json!({"choices": [{"index": 0, "delta": delta, "finish_reason": "stop"}]});
        let body = format!("data: {event}\n\ndata: [DONE]\n\n");
        let provider = Provider::script([Answer::raw(200, body)]);
        ask_once(llm(Format::OpenAi, &provider)).await
    };
    ask(json!({"refusal": "I cannot"})).await.expect_error("refused to answer");
    assert_eq!(ask(json!({"content": "yes", "refusal": null})).await.answer(), "yes");

    let stream =
        Answer::text("I cannot").stream(Format::Responses).replace("output_text", "refusal");
    let provider = Provider::script([Answer::raw(200, stream)]);
    ask_once(llm(Format::Responses, &provider)).await.expect_error("refused to answer");
}

#[tokio::test]
async fn passing_trouble_is_retried_with_a_warning() {
    for format in Format::ALL {
        let busy = [429, 500, 529].map(|status| Answer::status(status, "busy"));
        let rest = [Answer::text("").ending(End::Overloaded), Answer::text("at last")];
        let provider = Provider::script(busy.into_iter().chain(rest));
        let said = ask_once(llm(format, &provider)).await;
        assert_eq!((said.answer(), said.warnings.len()), ("at last", 4));
        assert!(said.warnings[0].contains("429 Too Many Requests: busy (retry 1 of 5"));
    }
}

#[tokio::test]
async fn retries_are_bounded() {
    for format in Format::ALL {
        let provider = Provider::script([Answer::status(503, "down")]);
        ask_once(llm(format, &provider).retries(2)).await.expect_error("down (tried 3 times)");
        assert_eq!(provider.requests().len(), 3);
    }
}

#[tokio::test]
async fn retry_after_is_honoured_as_seconds_and_as_a_date() {
    let busy = || Answer::status(429, "slow down");
    let as_date = busy()
        .header("date", "Wed, 21 Oct 2015 07:28:00 GMT")
        .header("retry-after", "Wed, 21 Oct 2015 07:28:01 GMT");
    let check = async |format, answer| {
        let provider = Provider::script([answer, Answer::text("now")]);
        assert_eq!(ask_once(llm(format, &provider)).await.answer(), "now");
        let requests = provider.requests();
        assert!(requests[1].at - requests[0].at >= Duration::from_secs(1));
    };
    tokio::join!(
        check(Format::Anthropic, busy().header("retry-after", "1")),
        check(Format::OpenAi, as_date)
    );
}

#[tokio::test]
async fn what_no_short_wait_mends_is_not_retried() {
    let quota = json!({"error": {"code": "insufficient_quota", "message": "no credit"}});
    let answers = [
        (Answer::status(400, "prompt is too long"), "prompt is too long"),
        (Answer::status(404, "no such model"), "check the model's name"),
        (Answer::status(429, "later").header("retry-after", "3600"), "a wait of 3600 s"),
        (Answer::status(429, "spend limit").header("x-should-retry", "false"), "spend limit"),
        (Answer::raw(429, quota.to_string()), "no credit"),
        (Answer::raw(307, "").header("location", "/v1/messages"), "redirects are not followed"),
    ];
    for (answer, message) in answers {
        let provider = Provider::script([answer]);
        ask_once(llm(Format::Anthropic, &provider)).await.expect_error(message);
        assert_eq!(provider.requests().len(), 1);
    }
}

#[tokio::test]
async fn an_error_is_one_short_line_without_the_key() {
    for format in Format::ALL {
        let provider = Provider::script([Answer::raw(400, "<p>\x1b[2J\n".repeat(10_000))]);
        let said = ask_once(llm(format, &provider)).await;
        let text = said.expect_error("400 Bad Request");
        assert!(text.len() < 500 && !text.contains(char::is_control), "{text}");

        let said = ask_once(llm(format, &provider).key("another-dummy-key")).await;
        assert!(!said.expect_error(format.key_variable()).contains("another-dummy-key"));
        assert!(provider.take_refusals()[0].contains("another-dummy-key"));
    }
}

#[tokio::test]
async fn an_unreachable_endpoint_fails_at_once() {
    let (_port, url) = closed_port();
    let said = ask_once(llm_at(Format::OpenAi, &url)).await;
    said.expect_error(&format!("cannot reach {url}: Connection refused"));
    assert_eq!(said.warnings, [""; 0]);
}
