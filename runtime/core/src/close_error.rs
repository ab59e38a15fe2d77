use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use crate::tree::{Node, Seen, flag};
use crate::{Cause, NodeKind, NodeState};

/// How many stragglers a [`CloseError`] prints.
const STRAGGLERS_SHOWN: usize = 10;

/// Why [`close_within`](crate::Scope::close_within) or [`drain_within`](crate::Scope::drain_within)
/// did not end cleanly: it ran out of time, something failed, or both.
#[derive(Clone, Debug)]
pub struct CloseError {
    limit: Duration,
    stragglers: Vec<Straggler>,
    cause: Option<Cause>,
}

impl CloseError {
    pub(crate) fn failed(limit: Duration, cause: Cause) -> Self {
        Self { limit, stragglers: Vec::new(), cause: Some(cause) }
    }

    /// What is left of the scope, unless it has closed after all.
    pub(crate) fn overdue(node: &Arc<Node>, limit: Duration) -> Option<Self> {
        let mut stragglers = Vec::new();
        let mut deepest_closing = None;
        let mut failures = Vec::new();
        node.walk(|seen| {
            if !seen.is_inline_finalizer {
                let own = || seen.node.failures_so_far();
                failures.extend(if seen.depth == 0 {
                    own()
                } else {
                    seen.node.failures_for_parent()
                });
            }
            if seen.is_running_code {
                stragglers.push(Straggler::new(&seen));
            } else if seen.state == NodeState::Closing {
                deepest_closing = Some(seen);
            }
        });
        if !stragglers.iter().any(Straggler::is_blocking) {
            stragglers.extend(deepest_closing.as_ref().map(Straggler::new));
        }
        stragglers.sort_by_key(|straggler| !straggler.is_blocking);
        let cause = failures.into_iter().reduce(|all, next| all.and(&next));
        (!node.has(flag::CLOSED)).then_some(Self { limit, stragglers, cause })
    }

    /// A drain that is about to stop `unfinished`.
    pub(crate) fn cut_off(limit: Duration, unfinished: &[Arc<Node>]) -> Option<Self> {
        let straggler = |node: &Arc<Node>| Straggler {
            path: node.short_path(),
            location: node.location,
            kind: node.kind.into(),
            is_blocking: true,
        };
        let stragglers: Vec<_> = unfinished.iter().map(straggler).collect();
        (!stragglers.is_empty()).then_some(Self { limit, stragglers, cause: None })
    }

    pub(crate) fn with_cause(self, cause: Option<Cause>) -> Self {
        Self { cause, ..self }
    }

    /// What was still running at the deadline, with what held up the close first. It is empty if the
    /// deadline was met.
    pub fn stragglers(&self) -> &[Straggler] {
        &self.stragglers
    }

    /// What failed. After a missed deadline these are the failures so far, which the scope also keeps.
    pub fn cause(&self) -> Option<&Cause> {
        self.cause.as_ref()
    }
}

impl fmt::Display for CloseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.stragglers.is_empty() {
            write!(f, "still running {:?} after the close began:", self.limit)?;
            for straggler in self.stragglers.iter().take(STRAGGLERS_SHOWN) {
                write!(f, "\n  - {straggler}")?;
            }
            if self.stragglers.len() > STRAGGLERS_SHOWN {
                write!(f, "\n  - {} more not shown", self.stragglers.len() - STRAGGLERS_SHOWN)?;
            }
            if self.cause.is_some() {
                f.write_str("\n")?;
            }
        }
        self.cause.as_ref().map_or(Ok(()), |cause| cause.fmt(f))
    }
}

impl std::error::Error for CloseError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.cause.as_ref()?)
    }
}

/// A body or finalizer that was still running at the deadline of a close.
#[derive(Clone, Debug)]
pub struct Straggler {
    path: String,
    location: &'static Location<'static>,
    kind: NodeKind,
    is_blocking: bool,
}

impl Straggler {
    fn new(seen: &Seen) -> Self {
        let is_blocking = seen.state == NodeState::Closing || seen.node.has(flag::AWAITED);
        Self {
            path: seen.node.short_path(),
            location: seen.location,
            kind: seen.kind,
            is_blocking: is_blocking || seen.is_inline_finalizer,
        }
    }

    /// Its path; for a finalizer, that of the scope which it cleans up. Only the last 32 names of a
    /// longer path are kept.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Where it was forked, opened or registered.
    pub fn location(&self) -> &'static Location<'static> {
        self.location
    }

    /// What sort of thing it is.
    pub fn kind(&self) -> NodeKind {
        self.kind
    }

    /// Whether the close was waiting for it. If not, its turn to stop had not come.
    pub fn is_blocking(&self) -> bool {
        self.is_blocking
    }
}

impl fmt::Display for Straggler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, location, kind, is_blocking } = self;
        let note = if *is_blocking { "" } else { ", not yet asked to stop" };
        write!(f, "{path} ({kind} at {}:{}{note})", location.file(), location.line())
    }
}
