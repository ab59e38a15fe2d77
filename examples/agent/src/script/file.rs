//! A script as it is written, and the checks that need no conversation.

use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value};
use toml::Spanned;

use super::progress::BUILT_IN;
use super::template;
use crate::config::Catalogue;
use crate::toml_file::{self, FileError, Flag, Problem};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Script {
    prompt: Option<String>,
    #[serde(default, rename = "step")]
    steps: Vec<Spanned<Step>>,
    #[serde(default, rename = "subagent")]
    subagents: Vec<Subagent>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Subagent {
    prompt: Spanned<String>,
    #[serde(default, rename = "step")]
    steps: Vec<Spanned<Step>>,
}

/// One reply of the model.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Step {
    #[serde(default)]
    pub(super) after: Vec<Spanned<String>>,
    pub(super) wait: Option<Flag<Duration>>,
    pub(super) rebuild: Option<Spanned<String>>,
    pub(super) say: Option<Spanned<String>>,
    #[serde(default, rename = "call")]
    pub(super) calls: Vec<Call>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Call {
    name: Option<Spanned<String>>,
    pub(super) tool: String,
    input: Option<Spanned<Map<String, Value>>>,
}

impl Call {
    pub(super) fn name(&self) -> Option<&str> {
        self.name.as_ref().map(|name| name.get_ref().trim())
    }

    pub(super) fn input(&self) -> Value {
        self.input.clone().map(Spanned::into_inner).unwrap_or_default().into()
    }
}

impl Script {
    pub(crate) async fn load(path: &Path, catalogue: &Catalogue) -> Result<Self, FileError> {
        let text = toml_file::read(path).await?;
        Self::parse(&text, catalogue).map_err(|problem| problem.in_file(path, &text))
    }

    pub(crate) fn demo(catalogue: &Catalogue) -> Result<Self, FileError> {
        let text = include_str!("../../scripts/demo.toml");
        Self::parse(text, catalogue).map_err(|problem| problem.in_file("demo.toml".as_ref(), text))
    }

    fn parse(text: &str, catalogue: &Catalogue) -> Result<Self, Problem> {
        let script: Self = toml_file::deserialize(toml_file::parse(text)?)?;
        if script.steps.is_empty() {
            return Err(Problem::at(0..0, "the script has no [[step]]"));
        }
        check(&script.steps, catalogue)?;
        for subagent in &script.subagents {
            if subagent.steps.is_empty() {
                let message = "this subagent has no [[subagent.step]]";
                return Err(Problem::at(subagent.prompt.span(), message));
            }
            check(&subagent.steps, catalogue)?;
        }
        Ok(script)
    }

    /// The prompt to use when the command line has none.
    pub(crate) fn prompt(&self) -> Option<&str> {
        self.prompt.as_deref()
    }

    pub(super) fn steps(&self) -> &[Spanned<Step>] {
        &self.steps
    }

    /// The steps of the subagent whose `prompt` is the longest that occurs in this one.
    pub(super) fn subagent_steps(&self, prompt: &str) -> Option<&[Spanned<Step>]> {
        let keys = self.subagents.iter().map(|agent| (agent.prompt.get_ref().trim(), agent));
        let best =
            keys.filter(|(key, _)| prompt.contains(key)).rev().max_by_key(|(key, _)| key.len());
        best.map(|(_, subagent)| &subagent.steps[..])
    }
}

/// Each name must have been given, once, by an earlier step.
fn check(steps: &[Spanned<Step>], catalogue: &Catalogue) -> Result<(), Problem> {
    let mut names = BUILT_IN.to_vec();
    for spanned in steps {
        let step = spanned.get_ref();
        if step.say.is_none() && step.calls.is_empty() {
            return Err(Problem::at(spanned.span(), "a step needs a `say` or a `call`"));
        }
        step.rebuild.iter().try_for_each(|id| catalogue.check_id(id))?;
        let calls = &names[BUILT_IN.len()..];
        if let Some(name) = step.after.iter().find(|name| !calls.contains(&name.get_ref().trim())) {
            return Err(Problem::unknown(name.span(), "call name", name.get_ref(), calls));
        }
        let say = step.say.iter().map(|say| (say.span(), say.get_ref().as_str().into()));
        let inputs = step.calls.iter().filter_map(|c| Some((c.input.as_ref()?.span(), c.input())));
        for (span, value) in say.chain(inputs) {
            template::fill_value(&value, &|reference| {
                let name = reference.split('.').next().unwrap_or_default();
                let unknown = || Problem::unknown(span.clone(), "name", name, &names);
                names.contains(&name).then_some(Value::Null).ok_or_else(unknown)
            })?;
        }
        for spanned in step.calls.iter().filter_map(|call| call.name.as_ref()) {
            let name = spanned.get_ref().trim();
            if !template::is_name(name) {
                return Err(Problem::at(spanned.span(), "a name has letters, digits, `_` and `-`"));
            }
            if names.contains(&name) {
                return Err(Problem::at(spanned.span(), format!("the name `{name}` is taken")));
            }
            names.push(name);
        }
    }
    Ok(())
}
