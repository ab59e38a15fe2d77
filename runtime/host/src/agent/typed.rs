//! Getting an answer in the format that a query asks for.
//!
//! The model gives it as the arguments of a tool. A call that fits becomes a plain reply whose text
//! is the JSON, so that it is stored, held and resumed like any other answer.

use serde_json::{Map, Value, json};

use super::turn::Turn;
use crate::{AnswerFormat, Error, Event, Message, ToolResult, ToolSpec, ToolUse};

const TOOL: &str = "final_answer";
/// How many answers of one turn may fail to fit before the query ends.
const MISFITS: usize = 4;
const DESCRIPTION: &str = "Gives your final answer, and ends your turn. The answer counts only if it \
    is given through this tool. Call it by itself, once the work is done.";
const REMINDER: &str = "[An answer in text does not count here. Call final_answer with it.]";
const NOT_ALONE: &str = "call final_answer by itself, once the other calls have returned";

pub(super) fn tool(format: &AnswerFormat) -> ToolSpec {
    let mut schema = format.schema().clone();
    let mut outer = Map::new();
    if let Some(fields) = schema.as_object_mut() {
        fields.remove("$schema");
        // A reference starts from the root.
        let shared = ["$defs", "definitions"].into_iter().filter(|_| is_wrapped(format));
        outer.extend(shared.filter_map(|name| fields.remove_entry(name)));
    }
    if is_wrapped(format) {
        outer.insert("properties".into(), json!({ "value": schema }));
        outer.insert("required".into(), json!(["value"]));
        schema = outer.into();
    }
    schema["type"] = "object".into();
    ToolSpec::new(TOOL, DESCRIPTION, schema)
}

/// A tool's arguments are an object, and some providers take only plain names for them. So any
/// other answer goes in their field `value`.
fn is_wrapped(format: &AnswerFormat) -> bool {
    let is_plain = |name: &String| {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
        (1..=64).contains(&name.len()) && name.bytes().all(is_allowed)
    };
    let schema = format.schema();
    let properties = schema["properties"].as_object();
    schema.get("type").map_or(properties.is_none(), |kind| kind != "object")
        || properties.is_some_and(|properties| !properties.keys().all(is_plain))
}

fn answer_in<'a>(format: &AnswerFormat, call: &'a ToolUse) -> Result<&'a Value, String> {
    let answer = if is_wrapped(format) { call.input.get("value") } else { Some(&call.input) };
    let answer = answer.ok_or("`value` is missing")?;
    format.check(answer).map(|()| answer)
}

impl Turn<'_> {
    /// The text of the answer that `calls` give, if they are one call that fits.
    pub(super) async fn typed_answer(&self, calls: &[ToolUse]) -> Option<String> {
        let (format, [call]) = (self.link.answer_format()?, calls) else { return None };
        let answer = answer_in(&format, call).ok().filter(|_| call.tool == TOOL)?.to_string();
        self.link.emit(Event::text(self.link.session().id(), &answer)).await;
        Some(answer)
    }

    /// Sends the model back to work if `text` would be the query's answer and does not fit.
    pub(super) async fn insist_on_format(&mut self, text: &str) -> Result<bool, Error> {
        let Some(format) = self.link.answer_format() else { return Ok(false) };
        if self.link.expects_another_turn() || format.parse(text).is_some() {
            return Ok(false);
        }
        let mismatch = serde_json::from_str(text).ok().and_then(|json| format.check(&json).err());
        self.count_misfit(
            mismatch.as_deref().unwrap_or("it was text, and no call of final_answer"),
        )?;
        let reminder = mismatch.map_or(REMINDER.to_owned(), |why| {
            format!("[That answer does not fit: {why}. Call final_answer with one that does.]")
        });
        self.history.push(self.link.record(Message::note(reminder)).await?);
        Ok(true)
    }

    /// Tells the model what is wrong with each answer among `calls`, and returns the other calls.
    pub(super) async fn refuse_misfits(
        &mut self,
        calls: Vec<ToolUse>,
    ) -> Result<Vec<ToolUse>, Error> {
        let Some(format) = self.link.answer_format() else { return Ok(calls) };
        let (answers, others): (Vec<_>, _) = calls.into_iter().partition(|call| call.tool == TOOL);
        let (session, mut last) = (self.link.session().id(), None);
        for call in &answers {
            let why = answer_in(&format, call).err().unwrap_or_else(|| NOT_ALONE.to_owned());
            let output = ToolResult::from(Error::invalid(&why)).output;
            self.link.emit(Event::tool_call(session, call)).await;
            let result = Message::tool_result(call, output.clone(), true);
            self.history.push(self.link.record(result).await?);
            self.link.emit(Event::tool_result(session, call, output, true)).await;
            last = Some(why);
        }
        last.map_or(Ok(()), |why| self.count_misfit(&why)).map(|()| others)
    }

    fn count_misfit(&mut self, why: &str) -> Result<(), Error> {
        self.misfits += 1;
        if self.misfits < MISFITS {
            return Ok(());
        }
        Err(Error::invalid(format!("none of {MISFITS} answers fitted the schema; the last: {why}")))
    }
}
