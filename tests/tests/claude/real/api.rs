//! A scripted Messages API. A reply can wait at a gate, so tests order events without timing them.
//!
//! A conversation's first prompt says `play:NAME`, and it is given that part's steps in order. Past
//! its steps, `main` says which tasks it has heard of, so an answer shows whether it is stale.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use scopetree::{RootScope, Scope};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::support::patiently;

#[derive(Clone)]
pub(super) struct Step {
    /// `None` is an HTTP error.
    blocks: Option<Vec<Value>>,
    gate: Option<&'static str>,
}

impl Step {
    /// Keeps the reply back until the test opens `gate`.
    pub(super) fn after(self, gate: &'static str) -> Self {
        Self { gate: Some(gate), ..self }
    }

    /// Adds `other`'s blocks to the reply.
    pub(super) fn and(mut self, other: Self) -> Self {
        self.blocks.get_or_insert_default().extend(other.blocks.unwrap_or_default());
        self
    }
}

pub(super) fn say(text: &str) -> Step {
    Step { blocks: Some(vec![json!({ "type": "text", "text": text })]), gate: None }
}

pub(super) fn call(tool: &str, input: Value) -> Step {
    let block = json!({ "type": "tool_use", "name": tool, "input": input });
    Step { blocks: Some(vec![block]), gate: None }
}

pub(super) fn fail() -> Step {
    Step { blocks: None, gate: None }
}

pub(super) fn subagent(part: &str) -> Step {
    let (prompt, kind) = (format!("play:{part}"), "general-purpose");
    let input = json!({
        "description": part, "prompt": prompt, "subagent_type": kind, "run_in_background": true,
    });
    call("Agent", input)
}

pub(super) fn bash(command: &str) -> Step {
    call("Bash", json!({ "command": command }))
}

pub(super) fn background_bash(command: &str, description: &str) -> Step {
    call(
        "Bash",
        json!({ "command": command, "description": description, "run_in_background": true }),
    )
}

#[derive(Default)]
struct Stage {
    parts: HashMap<&'static str, Vec<Step>>,
    open_gates: Vec<&'static str>,
    /// The part, the step and the body of each request.
    requests: Vec<(String, usize, Value)>,
}

type Shared = Arc<watch::Sender<Stage>>;

pub(super) struct Api {
    pub(super) url: String,
    stage: Shared,
    _server: RootScope,
}

impl Api {
    pub(super) async fn start(parts: impl IntoIterator<Item = (&'static str, Vec<Step>)>) -> Self {
        let stage = Stage { parts: parts.into_iter().collect(), ..Stage::default() };
        let stage = Arc::new(watch::Sender::new(stage));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes = Router::new().route("/v1/messages", axum::routing::post(reply));
        let (routes, server) = (routes.with_state(stage.clone()), Scope::root("api"));
        server.fork("serve", async move |_| Ok(axum::serve(listener, routes).await?));
        Self { url, stage, _server: server }
    }

    pub(super) fn open(&self, gate: &'static str) {
        self.stage.send_modify(|stage| stage.open_gates.push(gate));
    }

    /// Waits for the request for this step, counted from 0, and returns it as text.
    pub(super) async fn request(&self, part: &str, step: usize) -> String {
        let find = |stage: &Stage| {
            let found = stage.requests.iter().find(|seen| seen.0 == part && seen.1 == step);
            found.map(|seen| seen.2.to_string())
        };
        let mut stage = self.stage.subscribe();
        find(&patiently(stage.wait_for(|stage| find(stage).is_some())).await.unwrap()).unwrap()
    }

    /// Each costs 100 tokens in and 10 out.
    pub(super) fn request_count(&self) -> usize {
        self.stage.borrow().requests.len()
    }
}

/// The words that follow each `marker` in `text`.
fn words_after<'a>(text: &'a str, marker: &'a str) -> impl Iterator<Item = &'a str> {
    let rests = text.split(marker).skip(1);
    rests.filter_map(|rest| rest.split(|c: char| !c.is_ascii_lowercase()).next())
}

async fn reply(State(stage): State<Shared>, Json(body): Json<Value>) -> Response {
    let (replies, told): (Vec<_>, Vec<_>) =
        body["messages"].as_array().unwrap().iter().partition(|m| m["role"] == "assistant");
    let (told, index) = (json!(told).to_string(), replies.len());
    let part = words_after(&told, "play:").next().unwrap_or_default();
    let mut number = 0;
    stage.send_modify(|stage| {
        stage.requests.push((part.to_owned(), index, body.clone()));
        number = stage.requests.len();
    });
    let scripted = stage.borrow().parts.get(part).and_then(|steps| steps.get(index).cloned());
    let step = scripted.unwrap_or_else(|| {
        let heard: BTreeSet<_> = words_after(&told, "done-by-").collect();
        say(&format!("heard {}", Vec::from_iter(heard).join(" ")))
    });
    if let Some(gate) = step.gate {
        drop(stage.subscribe().wait_for(|stage| stage.open_gates.contains(&gate)).await);
    }
    let Some(blocks) = step.blocks else {
        let error = json!({ "type": "api_error", "message": "scripted failure" });
        let body = Json(json!({ "type": "error", "error": error }));
        return (StatusCode::INTERNAL_SERVER_ERROR, body).into_response();
    };
    let frame =
        |event: Value| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap());
    let stream: String = events(number, &body["model"], blocks).into_iter().map(frame).collect();
    ([("content-type", "text/event-stream")], stream).into_response()
}

fn events(number: usize, model: &Value, blocks: Vec<Value>) -> Vec<Value> {
    let mut stop_reason = "end_turn";
    let mut events = vec![json!({ "type": "message_start", "message": {
        "id": format!("msg_{number}"), "type": "message", "role": "assistant", "model": model,
        "content": [], "usage": { "input_tokens": 100, "output_tokens": 0 },
    }})];
    for (index, mut block) in blocks.into_iter().enumerate() {
        let delta = if block["type"] == "text" {
            json!({ "type": "text_delta", "text": std::mem::replace(&mut block["text"], json!("")) })
        } else {
            (stop_reason, block["id"]) = ("tool_use", json!(format!("toolu_{number}_{index}")));
            let input = std::mem::replace(&mut block["input"], json!({}));
            json!({ "type": "input_json_delta", "partial_json": input.to_string() })
        };
        events
            .push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
        events.push(json!({ "type": "content_block_delta", "index": index, "delta": delta }));
        events.push(json!({ "type": "content_block_stop", "index": index }));
    }
    let (delta, usage) = (json!({ "stop_reason": stop_reason }), json!({ "output_tokens": 10 }));
    events.push(json!({ "type": "message_delta", "delta": delta, "usage": usage }));
    events.push(json!({ "type": "message_stop" }));
    events
}
