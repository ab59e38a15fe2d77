//! 2,000 tool calls through a context of 30,000 tokens, with jobs, rebuilds and a crash.

use std::sync::{Arc, Mutex};

use scopetree_tests::provider::{Answer, End, Format, Provider, Request};
use scopetree_tests::{Running, Sandbox, Signal, sandbox};
use serde_json::{Value, json};

use crate::support::{run, shell};

const TASK: &str = "Count every grain of sand, and report in Latin.";
const SUBTASK: &str = "Sift the dunes.";
const CONTEXT: usize = 30_000;
const STEPS: usize = 100;
const CALLS_IN_A_STEP: usize = 20;
const CRASH: usize = 55;

fn until_exists(file: &str) -> String {
    format!("until [ -e {file} ]; do sleep 0.1; done")
}

fn background(file: &str) -> Answer {
    Answer::call("shell", json!({"command": until_exists(file), "background": true}))
}

/// The main agent's reply. At a gate it waits for the test.
fn reply(step: usize) -> Answer {
    let first = match step {
        0 => background("never"),
        5 => Answer::call("subagent", json!({"prompt": SUBTASK, "background": true})),
        20 | 40 | 75 | 90 => shell(&until_exists(&format!("gate{step}"))),
        57 => background("baked"),
        CRASH => return Answer::text("The host dies here").ending(End::Stalled),
        _ if step > STEPS => return Answer::text("numerus est infinitus"),
        _ => shell(&format!("seq {step} 500")),
    };
    let filler = |answer: Answer, _| answer.and_call("wake_list", json!({}));
    (1..CALLS_IN_A_STEP).fold(first, filler).reasoning(&format!("this is step {step}"))
}

/// The main agent's requests as text, each with the step that it led to.
type Asked = Arc<Mutex<Vec<(usize, String)>>>;

fn answer(request: &Request, asked: &Asked) -> Answer {
    if request.prompt() == SUBTASK {
        let is_done = !request.results().is_empty();
        return if is_done { Answer::text("sifted") } else { shell(&until_exists("sifted")) };
    }
    let mut asked = asked.lock().unwrap();
    let step = asked.last().map_or(0, |(step, text)| step + usize::from(!is_summary(text)));
    asked.push((step, format!("{:?}", request.entries)));
    if request.is_for_summary() { Answer::text("I counted some sand.") } else { reply(step) }
}

fn is_summary(text: &str) -> bool {
    text.contains("<summary-request>")
}

async fn until_gate(run: &mut Running, step: usize) {
    let command = until_exists(&format!("gate{step}"));
    run.until_event(|event| event["input"]["command"] == command).await;
}

async fn rebuild_at(sandbox: &Sandbox, run: &mut Running, step: usize, plugins: &[&str]) {
    until_gate(run, step).await;
    write_plugins(sandbox, plugins);
    run.until("plugins").await;
    sandbox.write(format!("gate{step}"), "");
}

fn write_plugins(sandbox: &Sandbox, ids: &[&str]) {
    sandbox.write_config(
        ids.iter().map(|id| format!("[[plugin]]\nid = '{id}'\n")).collect::<String>(),
    );
}

async fn a_long_run(format: Format) {
    let (sandbox, asked) = (sandbox!(), Asked::default());
    let log = asked.clone();
    let provider = Provider::start(move |request| answer(request, &log)).with_context(CONTEXT);
    let start = |args: &[&str]| {
        run(&sandbox, format, &provider.url(), &[&["--allow", "shell"], args].concat())
    };

    write_plugins(&sandbox, &["shell", "wake", "subagent"]);
    let mut first = start(&[TASK, "--context", &CONTEXT.to_string()]);
    let session = first.until("started").await["session"].as_str().unwrap().to_owned();
    rebuild_at(&sandbox, &mut first, 20, &["shell", "wake", "subagent", "jobs"]).await;
    until_gate(&mut first, 40).await;
    sandbox.write("sifted", "");
    first.until_event(|event| event["text"] == "sifted").await;
    sandbox.write("gate40", "");
    first.until_event(|event| event["text"] == "The hos").await;
    first.signal(Signal::KILL);
    let first = first.finish().await;
    sandbox.wait_until_nothing_left().await;
    assert_eq!(provider.overflows(), 0, "a known size is never passed");

    // This host has to learn the size from an overflow.
    let mut second = start(&["", "--resume", &session]);
    rebuild_at(&sandbox, &mut second, 75, &["shell", "wake", "subagent"]).await;
    until_gate(&mut second, 90).await;
    sandbox.write("baked", "");
    sandbox.write("gate90", "");
    let second = second.finish().await.expect_code(0);
    assert_eq!(second.result()["text"], "numerus est infinitus");
    assert_eq!(provider.overflows(), 1);

    let of_main = |kind: &str| -> Vec<Value> {
        let all = first.events_of(kind).into_iter().chain(second.events_of(kind));
        all.filter(|event| event["session"] == session).collect()
    };
    assert_eq!(of_main("tool_result").len(), STEPS * CALLS_IN_A_STEP);
    assert!(of_main("compacted").len() >= 5);
    let notices = of_main("notice");
    let states: Vec<_> = notices.iter().map(|notice| &notice["state"]).collect();
    assert_eq!(states, ["completed", "lost", "completed"]);

    let asked = asked.lock().unwrap();
    assert!(asked.iter().all(|(_, text)| text.contains(TASK)));
    for (notice, started) in notices.iter().zip([5, 0, 57]) {
        let job = notice["job"].as_str().unwrap();
        let announced = |text: &str| {
            let notices = text.split("<job-notice>").skip(1);
            notices.filter(|it| it.split("</job-notice>").next().unwrap().contains(job)).count()
        };
        let heard = asked.iter().position(|(_, text)| announced(text) > 0).unwrap();
        let while_live = asked[..heard].iter().filter(|(step, _)| *step > started);
        assert!(while_live.clone().any(|(_, text)| is_summary(text)), "{job} saw no compaction");
        // The summary just before a notice is made when the job has already ended.
        for (step, text) in while_live.filter(|(step, _)| *step < asked[heard].0) {
            assert!(text.contains(job), "step {step} does not name {job}");
        }
        let counts: Vec<_> = asked[heard..].iter().map(|(_, text)| announced(text)).collect();
        assert!(counts[0] == 1 && counts.is_sorted_by(|a, b| a >= b), "{job}: {counts:?}");
    }
}

#[tokio::test]
async fn in_the_anthropic_format() {
    a_long_run(Format::Anthropic).await;
}

#[tokio::test]
async fn in_the_chat_format() {
    a_long_run(Format::OpenAi).await;
}

#[tokio::test]
async fn in_the_responses_format() {
    a_long_run(Format::Responses).await;
}
