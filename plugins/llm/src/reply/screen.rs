//! Looks at each event before rig does: for what rig overlooks, and for what would harm it.

use std::collections::{BTreeMap, HashSet};

use scopetree_host::Usage;
use serde_json::Value;

use crate::failure::Failure;
use crate::format::Format;
use crate::model::Settings;

/// rig allocates by a block's index, and takes quadratic time in the number of blocks.
const BLOCKS: usize = 1024;
/// rig adds token counts without checking for overflow.
const TOKENS: f64 = 1e12;

/// What the events have shown.
#[derive(Default)]
pub(super) struct Seen {
    /// The reason for ending, in the server's own word.
    pub(super) stop_reason: String,
    /// More came after that reason.
    pub(super) went_on: bool,
    /// The `[DONE]` of Chat Completions has come, which some servers never send.
    pub(super) is_done: bool,
    /// OpenAI sends a refusal in a field of its own, and then ends the reply as usual.
    pub(super) has_refusal: bool,
    /// How many calls were begun, at the least. rig drops one that has no name.
    pub(super) calls: usize,
    /// What is billed even if the stream now breaks.
    pub(super) usage: Option<Usage>,
}

pub(super) struct Screen<'a> {
    settings: &'a Settings,
    pub(super) seen: Seen,
    blocks: usize,
    call_indexes: HashSet<u64>,
    last_call_id: Option<String>,
    /// Held back and joined, by item: for each piece, rig copies all of a call's arguments so far.
    arguments: BTreeMap<(Option<u64>, String), Value>,
}

impl<'a> Screen<'a> {
    pub(super) fn new(settings: &'a Settings) -> Self {
        Self {
            settings,
            seen: Seen::default(),
            blocks: 0,
            call_indexes: HashSet::new(),
            last_call_id: None,
            arguments: BTreeMap::new(),
        }
    }

    /// The events to decode now, given this one.
    pub(super) fn pass(&mut self, data: String) -> Result<Vec<String>, Failure> {
        if data.trim() == "[DONE]" {
            self.seen.is_done = true;
            return Ok(vec!["[DONE]".to_owned()]);
        }
        let settings = self.settings;
        let mut event: Value = serde_json::from_str(&data).map_err(|error| {
            Failure::broken(settings, &format!("an event is not valid JSON ({error})"))
        })?;
        if let Some(error) = error_in(&event) {
            return Err(Failure::reported(settings, error));
        }
        if !has_sane_numbers(&event) {
            return Err(Failure::cut_off(settings, "an index or a token count is out of range"));
        }
        let events = match settings.endpoint.format {
            Format::Messages => {
                self.messages(&event);
                vec![data]
            }
            Format::Chat => vec![if self.chat(&mut event) { event.to_string() } else { data }],
            Format::Responses => self.responses(event, data),
        };
        if self.blocks.max(self.arguments.len()) > BLOCKS {
            return Err(Failure::cut_off(settings, &format!("it has more than {BLOCKS} parts")));
        }
        Ok(events)
    }

    fn messages(&mut self, event: &Value) {
        self.blocks += event["content"].as_array().map_or(0, Vec::len);
        self.note_reason(&event["delta"]["stop_reason"]);
        self.note_reason(&event["stop_reason"]);
        if event["type"] == "content_block_start" {
            self.blocks += 1;
            self.seen.calls += usize::from(event["content_block"]["type"] == "tool_use");
        }
        if let usage @ Value::Object(_) = &event["message"]["usage"] {
            let count = |field: &str| usage[field].as_u64().unwrap_or(0);
            let mut billed = Usage::new(count("input_tokens"), count("output_tokens"));
            billed.cache_read_tokens = count("cache_read_input_tokens");
            billed.cache_write_tokens = count("cache_creation_input_tokens");
            billed.input_tokens += billed.cache_read_tokens + billed.cache_write_tokens;
            self.seen.usage = Some(billed);
        }
    }

    /// Whether it changed the event.
    fn chat(&mut self, event: &mut Value) -> bool {
        let Some(choice) = event.pointer_mut("/choices/0") else { return false };
        let delta = &choice["delta"];
        self.seen.went_on |=
            text(&delta["content"]).is_some() || delta["tool_calls"][0].is_object();
        self.note_reason(&choice["finish_reason"]);
        let part = if choice["delta"].is_object() { "delta" } else { "message" };
        self.seen.has_refusal |= text(&choice[part]["refusal"]).is_some();
        let calls = choice.get_mut(part).and_then(|delta| delta.get_mut("tool_calls"));
        let mut is_changed = false;
        for call in calls.and_then(Value::as_array_mut).into_iter().flatten() {
            let index = call["index"].as_u64();
            let id = text(&call["id"]).map(str::to_owned);
            let is_named = text(&call["function"]["name"]).is_some();
            let is_new_index = index.is_some_and(|index| self.call_indexes.insert(index));
            let is_new_id = id.is_some() && id != self.last_call_id;
            let is_new = match index {
                Some(_) => is_new_index || is_new_id && is_named,
                None => is_new_id || id.is_none() && is_named,
            };
            if is_new {
                self.blocks += 1;
                self.last_call_id = id;
            } else if let (None, Some(id), Some(call)) =
                (index, &self.last_call_id, call.as_object_mut())
            {
                // Without an id, rig parses all the arguments so far to find the piece's call.
                call.insert("id".into(), id.as_str().into());
                is_changed = true;
            }
        }
        self.seen.calls = self.call_indexes.len();
        is_changed
    }

    fn responses(&mut self, event: Value, data: String) -> Vec<String> {
        let kind = event["type"].as_str().unwrap_or_default();
        if kind == "response.function_call_arguments.delta" {
            let item = (event["output_index"].as_u64(), event["item_id"].to_string());
            match (
                self.arguments.get_mut(&item).and_then(|held| held.get_mut("delta")),
                &event["delta"],
            ) {
                (Some(Value::String(held)), Value::String(more)) => held.push_str(more),
                (None, Value::String(_)) => drop(self.arguments.insert(item, event)),
                _ => {}
            }
            return Vec::new();
        }
        let output = event["response"]["output"].as_array().map_or(&[][..], Vec::as_slice);
        self.blocks =
            self.blocks.max(output.len()) + usize::from(kind == "response.output_item.added");
        let is_call =
            kind == "response.output_item.added" && event["item"]["type"] == "function_call";
        self.seen.calls += usize::from(is_call);
        let items = output.iter().chain([&event["item"]]);
        let mut parts = items.filter_map(|item| item["content"].as_array()).flatten();
        self.seen.has_refusal |=
            kind.starts_with("response.refusal.") || parts.any(|part| part["type"] == "refusal");
        self.note_reason(&event["response"]["incomplete_details"]["reason"]);
        let held = std::mem::take(&mut self.arguments).into_values().map(|held| held.to_string());
        held.chain([data]).collect()
    }

    fn note_reason(&mut self, reason: &Value) {
        if let Some(reason) = text(reason) {
            reason.clone_into(&mut self.seen.stop_reason);
            self.seen.went_on = false;
        }
    }
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

fn error_in(event: &Value) -> Option<&Value> {
    let places = [&event["error"], &event["response"]["error"], &event["choices"][0]["error"]];
    let error = places.into_iter().find(|error| error.is_object() || text(error).is_some());
    error.or((event["type"] == "error" || event["object"] == "error").then_some(event))
}

fn has_sane_numbers(event: &Value) -> bool {
    let choices = event["choices"].as_array().into_iter().flatten();
    let calls = choices.clone().filter_map(|choice| choice["delta"]["tool_calls"].as_array());
    let mut indexed = choices.chain(calls.flatten()).chain([event]);
    let has_sane_indexes = |part: &Value| {
        ["index", "output_index", "content_index", "summary_index"]
            .iter()
            .all(|field| is_at_most(&part[field], BLOCKS as f64))
    };
    let usages = [&event["usage"], &event["message"]["usage"], &event["response"]["usage"]];
    let mut counts = usages.into_iter().filter_map(Value::as_object).flatten();
    indexed.all(has_sane_indexes)
        && counts.all(|(field, count)| !field.contains("tokens") || is_at_most(count, TOKENS))
}

/// rig also reads a number from a string.
fn is_at_most(value: &Value, limit: f64) -> bool {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    number.is_none_or(|number| number <= limit)
}
