//! The tool calls that await their results.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use scopetree_host::{Checked, Error, ErrorCode, Link, ToolResult, ToolUse};
use serde_json::Value;

/// Past this the oldest is forgotten, since the CLI need not show every result.
pub(crate) const OPEN_CALLS: usize = 1024;

#[derive(Clone, Default)]
pub(crate) struct Calls(Arc<Mutex<VecDeque<Open>>>);

struct Open {
    /// With the arguments as the hooks left them.
    call: ToolUse,
    passage: Passage,
}

/// How far a call has come.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Passage {
    Unchecked,
    PastHooks,
    Approved,
    /// It is of one of the host's tools, so the host takes it past the hooks when it runs.
    Shared,
}

impl Calls {
    /// The hooks also hear of the calls that are still open when `link`'s scope closes.
    pub(crate) fn new(link: &Link) -> anyhow::Result<Self> {
        let calls = Self::default();
        let (left, reporter) = (calls.clone(), link.clone());
        link.scope().defer(async move |_| {
            let left = std::mem::take(&mut *left.0.lock());
            for Open { call, .. } in left.into_iter().filter(|it| it.passage != Passage::Shared) {
                let error = Error::new(
                    ErrorCode::Cancelled,
                    "Claude Code ended with no result for this call",
                );
                reporter.report_tool(call, error.into()).await;
            }
            Ok(())
        })?;
        Ok(calls)
    }

    /// Leaves a known call as it is, since a hook may have rewritten it.
    pub(crate) fn open(&self, call: &ToolUse) {
        let mut calls = self.0.lock();
        if calls.iter().all(|open| open.call.id != call.id) {
            if calls.len() == OPEN_CALLS {
                calls.pop_front();
            }
            calls.push_back(Open { call: call.clone(), passage: Passage::Unchecked });
        }
    }

    pub(crate) fn passed(&self, id: &str, checked: &Checked) {
        if let Some(open) = self.0.lock().iter_mut().find(|open| open.call.id == id) {
            open.call.input.clone_from(&checked.input);
            open.passage = if checked.approved { Passage::Approved } else { Passage::PastHooks };
        }
    }

    pub(crate) fn share(&self, id: &str) {
        if let Some(open) = self.0.lock().iter_mut().find(|open| open.call.id == id) {
            open.passage = Passage::Shared;
        }
    }

    /// With other arguments than those that passed, a call starts again.
    pub(crate) fn passage(&self, call: &ToolUse) -> Passage {
        let calls = self.0.lock();
        calls.iter().find(|open| open.call == *call).map_or(Passage::Unchecked, |open| open.passage)
    }

    pub(crate) fn close(&self, id: &str) -> (ToolUse, Passage) {
        let mut calls = self.0.lock();
        let open = calls.iter().position(|open| open.call.id == id).and_then(|at| calls.remove(at));
        let unknown = || (ToolUse::new("", Value::Null).with_id(id), Passage::Unchecked);
        open.map_or_else(unknown, |open| (open.call, open.passage))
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
