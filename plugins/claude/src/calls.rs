//! The tool calls that await their results.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use scopetree_host::{Error, ErrorCode, Link, ToolResult, ToolUse};
use serde_json::Value;

pub(crate) const OPEN_CALLS: usize = 4096;

#[derive(Clone, Default)]
pub(crate) struct Calls(Arc<Mutex<HashMap<String, ToolUse>>>);

impl Calls {
    /// The hooks also hear of the calls that are still open when `link`'s scope closes.
    pub(crate) fn new(link: &Link) -> anyhow::Result<Self> {
        let calls = Self::default();
        let (left, reporter) = (calls.clone(), link.clone());
        link.scope().defer(async move |_| {
            let left = std::mem::take(&mut *left.lock());
            for call in left.into_values() {
                let error = Error::new(ErrorCode::Cancelled, "Claude Code ended during the call");
                reporter.report_tool(call, error.into()).await;
            }
            Ok(())
        })?;
        Ok(calls)
    }

    /// Keeps a call that is known already as it is, since a hook may have rewritten it.
    pub(crate) fn open(&self, call: &ToolUse) -> anyhow::Result<()> {
        let mut calls = self.lock();
        anyhow::ensure!(
            calls.len() < OPEN_CALLS,
            "Claude Code has left {OPEN_CALLS} tool calls without a result"
        );
        calls.entry(call.id.clone()).or_insert_with(|| call.clone());
        Ok(())
    }

    /// Notes the arguments that the call runs with.
    pub(crate) fn rewrite(&self, id: &str, input: &Value) {
        if let Some(call) = self.lock().get_mut(id) {
            call.input.clone_from(input);
        }
    }

    pub(crate) fn close(&self, id: &str) -> ToolUse {
        self.lock().remove(id).unwrap_or_else(|| ToolUse::new("", Value::Null).with_id(id))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, ToolUse>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A result made only of text has it under `text`, as those of the host's own tools do.
pub(crate) fn result_of(content: &Value, is_error: bool) -> ToolResult {
    let texts: Option<Vec<_>> = (content.as_array())
        .and_then(|blocks| blocks.iter().map(|block| block["text"].as_str()).collect());
    ToolResult::new(
        texts.map_or_else(|| content.clone(), |texts| texts.join("\n").into()),
        is_error,
    )
}
