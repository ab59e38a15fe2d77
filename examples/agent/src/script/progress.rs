//! How far a conversation has come through a script, and what it has learnt.
//!
//! Like a real model, this knows only what the messages say.

use std::collections::HashMap;

use anyhow::Context;
use scopetree_host::{JobId, Message};
use serde_json::Value;
use toml::Spanned;

use super::file::Step;
use crate::text::one_line;

/// Names that no call has to give.
pub(super) const BUILT_IN: &[&str] = &["prompt", "notices"];

#[derive(Default)]
pub(super) struct Progress<'a> {
    steps: &'a [Spanned<Step>],
    done: usize,
    prompt: &'a str,
    /// The name of each named call, by the call's id.
    names: HashMap<&'a str, &'a str>,
    results: HashMap<&'a str, &'a Value>,
    /// The status and text of each ended job, in the order heard.
    endings: Vec<Value>,
    last_said: &'a str,
    /// How many endings had been heard by then.
    endings_answered: usize,
}

impl<'a> Progress<'a> {
    pub(super) fn replay(steps: &'a [Spanned<Step>], messages: &'a [Message]) -> Self {
        let prompt = messages.first().and_then(Message::text).unwrap_or_default();
        let mut progress = Self { steps, prompt, ..Self::default() };
        messages.iter().for_each(|message| progress.read(message));
        progress
    }

    fn read(&mut self, message: &'a Message) {
        match message {
            Message::Assistant { text, calls, .. } => {
                let due = self.due_steps();
                if let Some(step) = due.last() {
                    let pairs = calls.iter().zip(&step.get_ref().calls);
                    self.names
                        .extend(pairs.filter_map(|(made, call)| Some((&*made.id, call.name()?))));
                    self.done += due.len();
                }
                (self.last_said, self.endings_answered) = (text, self.endings.len());
            }
            Message::User { text, ended, .. } => {
                self.hear(ended, text.lines().filter_map(|line| serde_json::from_str(line).ok()));
            }
            Message::ToolResult { call, output, ended, .. } => {
                if let Some(name) = self.names.get(call.as_str()) {
                    self.results.insert(name, output);
                }
                let listed = output["jobs"].as_array().into_iter().flatten();
                self.hear(ended, listed.chain([output]).cloned());
            }
            _ => {}
        }
    }

    fn hear(&mut self, ended: &[JobId], statuses: impl Iterator<Item = Value>) {
        let announced = |status: &Value| ended.iter().any(|job| status["job"] == job.as_str());
        self.endings.extend(statuses.filter(announced).take(ended.len()));
    }

    /// The steps that the next reply stands for, of which only the last speaks.
    ///
    /// There are several if a step would end the turn although the jobs that the next one awaits
    /// have already been heard of: no notice would come to start another turn.
    pub(super) fn due_steps(&self) -> &'a [Spanned<Step>] {
        let rest = &self.steps[self.done..];
        if rest.is_empty() || !self.awaited().is_empty() {
            return &[];
        }
        let overtaken = |pair: &&[Spanned<Step>]| {
            let (step, next) = (pair[0].get_ref(), pair[1].get_ref());
            step.calls.is_empty() && !next.after.is_empty() && self.awaited_by(next).is_empty()
        };
        &rest[..=rest.windows(2).take_while(overtaken).count()]
    }

    pub(super) fn steps_done(&self) -> usize {
        self.done
    }

    /// The names in the next step's `after` whose jobs still run.
    pub(super) fn awaited(&self) -> Vec<&'a str> {
        self.steps.get(self.done).map(|step| self.awaited_by(step.get_ref())).unwrap_or_default()
    }

    fn awaited_by(&self, step: &'a Step) -> Vec<&'a str> {
        let running = |name: &&str| {
            self.results.get(name).is_some_and(|result| {
                result["state"] == "running" && self.ending_of(result).is_none()
            })
        };
        step.after.iter().map(|name| name.get_ref().trim()).filter(running).collect()
    }

    /// The later end of a job that `result` shows as running.
    fn ending_of(&self, result: &Value) -> Option<&Value> {
        let ending = self.endings.iter().find(|ending| ending["job"] == result["job"]);
        ending.filter(|_| result["state"] == "running")
    }

    pub(super) fn lookup(&self, reference: &str) -> anyhow::Result<Value> {
        let (name, path) = reference.split_once('.').unwrap_or((reference, ""));
        let result = match name {
            "prompt" => return Ok(self.prompt.into()),
            "notices" => return Ok(describe(&self.endings).into()),
            _ => self.results.get(name).with_context(|| format!("`{name}` has no result"))?,
        };
        let pointer: String = path.split_terminator('.').flat_map(|part| ["/", part]).collect();
        let mut sources = self.ending_of(result).into_iter().chain([*result]);
        let found = sources.find_map(|source| source.pointer(&pointer)).cloned();
        found.with_context(|| {
            format!("there is no `{reference}` in {}", one_line(&result.to_string(), 300))
        })
    }

    /// The reply once the steps have run out: the last one again, and the endings heard since.
    pub(super) fn closing_words(&self) -> String {
        let news = describe(&self.endings[self.endings_answered..]);
        format!("{}\n{news}", self.last_said).trim().to_owned()
    }
}

fn describe(endings: &[Value]) -> String {
    let line = |ending: &Value| {
        let field = |name| ending[name].as_str().unwrap_or_default();
        format!("{} {}: {}", field("job"), field("state"), field("text").trim_end())
    };
    endings.iter().map(line).collect::<Vec<_>>().join("\n")
}
