//! Seeded damage to each format's stream: no panic, no false success, no call from a broken reply.

use std::sync::{Arc, Mutex};

use fastrand::Rng;
use scopetree_host::{Message, Model, ModelReply, ModelRequest};
use scopetree_llm::Llm;
use scopetree_tests::provider::{Answer, End, Format, Habit, Provider};
use serde_json::{Value, json};

use crate::support::{Chat, llm};

const SEEDS: u64 = 250;

struct Rig {
    _provider: Provider,
    next: Arc<Mutex<Answer>>,
    chat: Chat,
    llm: Llm,
}

/// A reply, and what must be made of it.
struct Sample {
    answer: Answer,
    text: String,
    inputs: Vec<Value>,
}

impl Rig {
    async fn new(format: Format) -> Self {
        let next = Arc::new(Mutex::new(Answer::default()));
        let served = next.clone();
        let provider = Provider::start(move |_| served.lock().unwrap().clone());
        let builder = llm(format, &provider).retries(0);
        let (chat, llm) = (Chat::open(builder.clone()).await, builder.build().unwrap());
        Self { _provider: provider, next, chat, llm }
    }

    /// Serves `stream`, split at random bytes.
    async fn receive(&self, rng: &mut Rng, mut stream: &[u8]) -> Option<ModelReply> {
        let longest = rng.choice([8, 200, 4000]).unwrap();
        let mut chunks = Vec::new();
        while !stream.is_empty() {
            let length = rng.usize(1..=longest).min(stream.len());
            chunks.push(stream.split_off(..length).unwrap().to_vec());
        }
        *self.next.lock().unwrap() = Answer::chunks(chunks);
        let session = &self.chat.session;
        let request = ModelRequest::new(session, session.scope());
        self.llm.respond(&request.with_messages(vec![Message::user("go")])).await.ok()
    }
}

impl Sample {
    fn new(rng: &mut Rng) -> Self {
        let mut words = |count: usize| -> String {
            let words = ["größer ", "日本語", "🦀", "\"quoted\"", "a\nb", "data: x", "\\", "}"];
            (0..count).map(|_| rng.choice(words).unwrap()).collect()
        };
        let (text, thought, says) = (words(3), words(2), [words(1), words(4)]);
        let inputs: Vec<_> =
            says[..rng.usize(..=2)].iter().map(|say| json!({"say": say})).collect();
        let text = if inputs.is_empty() || rng.bool() { text } else { String::new() };
        let mut answer = Answer::text(&text).habit(rng.choice(Habit::ALL).unwrap());
        if rng.bool() {
            answer = answer.reasoning(&thought);
        }
        let answer =
            inputs.iter().fold(answer, |answer, input| answer.and_call("echo", input.clone()));
        Self { answer, text, inputs }
    }

    fn is(&self, reply: &ModelReply) -> bool {
        reply.text == self.text && reply.calls.iter().map(|call| &call.input).eq(&self.inputs)
    }
}

fn odd_value(rng: &mut Rng) -> Value {
    let huge = u64::MAX.to_string();
    let odd = json!([null, true, -1, 1e300, u64::MAX, 4_000_000_000_u64, huge, "", [], [[1]], {}]);
    rng.choice(odd.as_array().unwrap()).unwrap().clone()
}

/// Changes the events of `stream` that are JSON.
fn edit(stream: &str, mut change: impl FnMut(&mut Value)) -> String {
    let line = |line: &str| match line.strip_prefix("data: ").and_then(|data| data.parse().ok()) {
        Some(mut event) => {
            change(&mut event);
            format!("data: {event}\n")
        }
        None => format!("{line}\n"),
    };
    stream.lines().map(line).collect()
}

fn visit(value: &mut Value, visitor: &mut impl FnMut(&mut Value)) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(|value| visit(value, visitor)),
        Value::Array(items) => items.iter_mut().for_each(|value| visit(value, visitor)),
        _ => {}
    }
    visitor(value);
}

#[tokio::test]
async fn neither_splits_nor_unknown_fields_change_a_reply() {
    for format in Format::ALL {
        let rig = Rig::new(format).await;
        for seed in 0..SEEDS {
            let rng = &mut Rng::with_seed(seed);
            let sample = Sample::new(rng);
            let mut stream = sample.answer.stream(format);
            if rng.bool() {
                stream = edit(&stream, |event| {
                    visit(event, &mut |value| {
                        if value.as_object().is_some_and(|it| !it.is_empty()) && rng.u8(..4) == 0 {
                            value["x_novel"] = odd_value(rng);
                        }
                    });
                });
            }
            let reply = rig.receive(rng, stream.as_bytes()).await;
            assert!(reply.as_ref().is_some_and(|it| sample.is(it)), "{format:?} {seed}: {reply:?}");
        }
    }
}

#[tokio::test]
async fn a_stream_that_is_cut_gives_the_whole_reply_or_none() {
    for format in Format::ALL {
        let rig = Rig::new(format).await;
        for seed in 0..SEEDS {
            let rng = &mut Rng::with_seed(seed);
            let sample = Sample::new(rng);
            let end =
                rng.choice([End::Complete, End::Complete, End::TokenLimit, End::Filtered]).unwrap();
            let stream = sample.answer.clone().ending(end).stream(format);
            let last_event = ["\"stop_reason\":\"", "\"finish_reason\":\"", "response.completed"];
            let last_event = last_event.iter().find_map(|mark| stream.find(mark)).unwrap_or(0);
            let cut = if rng.bool() {
                rng.usize(..stream.len())
            } else {
                rng.usize(last_event..=stream.len())
            };
            if let Some(reply) = rig.receive(rng, &stream.as_bytes()[..cut]).await {
                let is_whole = end == End::Complete && cut > last_event && sample.is(&reply);
                assert!(is_whole, "{format:?} {seed}: {reply:?}");
            }
        }
    }
}

#[tokio::test]
async fn fields_of_the_wrong_kind_never_make_a_success_of_an_unfinished_reply() {
    for format in Format::ALL {
        let rig = Rig::new(format).await;
        for seed in 0..SEEDS * 2 {
            let rng = &mut Rng::with_seed(seed);
            let sample = Sample::new(rng);
            let ends = [End::Complete, End::Complete, End::TokenLimit, End::Overloaded, End::Cut];
            let end = rng.choice(ends).unwrap();
            let rarity = rng.choice([10, 100]).unwrap();
            let stream = edit(&sample.answer.clone().ending(end).stream(format), |event| {
                visit(event, &mut |value| {
                    if rng.u8(..rarity) == 0 {
                        *value = odd_value(rng);
                    }
                });
            });
            if let Some(reply) = rig.receive(rng, stream.as_bytes()).await {
                // A server may have a word of its own for a normal end, but must then say no more.
                let has_own_word =
                    stream.contains(&format!("_reason\":\"{}", u64::MAX)) && end == End::TokenLimit;
                assert!(
                    end == End::Complete || has_own_word,
                    "{format:?} {seed}: {reply:?}\n{stream}"
                );
                assert!(!reply.text.trim().is_empty() || !reply.calls.is_empty());
            }
        }
    }
}

#[tokio::test]
async fn arguments_that_are_cut_anywhere_are_never_completed() {
    const WHOLE: &str = r#"{"say": "rm -rf build/cache", "more": [1, {"a": null}]}"#;
    for format in Format::ALL {
        let rig = Rig::new(format).await;
        for length in 1..WHOLE.len() {
            let stream = Answer::default().and_raw_call("echo", &WHOLE[..length]).stream(format);
            let reply = rig.receive(&mut Rng::with_seed(0), stream.as_bytes()).await.unwrap();
            assert_eq!(reply.calls[0].input, WHOLE[..length], "{format:?}");
        }
    }
}
