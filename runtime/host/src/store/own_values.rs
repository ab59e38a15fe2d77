//! The values that the host keeps for a session. Their names and shapes are part of the format.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ValueKey, ValueRecord, Write};
use crate::base::{Error, SessionId};
use crate::data::{Budget, Usage};

/// A [`Profile`].
pub(crate) const PROFILE: &str = "profile";
/// A [`Presence`], from a top-level session's opening until it is closed on purpose.
pub(crate) const OPEN: &str = "open";
/// Followed by a number: a [`QueuedPrompt`], which no turn has taken.
pub(crate) const PROMPT: &str = "prompt/";
/// Followed by its id: the approval of a call that has not begun to run.
pub(crate) const APPROVAL: &str = "approval/";
/// Followed by the path to a subagent: what one session of the tree has spent itself. All are kept
/// under the top-level session, so that a prefix selects a subtree and each has one writer.
const USAGE: &str = "usage/";

/// Who a session is.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Profile {
    pub(crate) agent: Option<String>,
    /// The sessions above a subagent, from the top.
    pub(crate) ancestors: Vec<Ancestor>,
    /// Where a subagent works, if not in its location's directory.
    pub(crate) cwd: Option<PathBuf>,
    pub(crate) budget: Budget,
    pub(crate) metadata: Value,
    pub(crate) title: Option<String>,
    pub(crate) created_ms: Option<u64>,
    pub(crate) forked_from: Option<SessionId>,
    /// As it was last opened. A host that takes it over must not refuse its stored approvals.
    pub(crate) approvals_by_id: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ancestor {
    pub(crate) session: SessionId,
    pub(crate) agent: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Presence {
    /// The conversation's length when a turn last ended with no answer, as at an interrupt. At any
    /// other length, a conversation that ends with no answer was cut off with its host.
    pub(crate) given_up_at: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct QueuedPrompt {
    pub(crate) text: String,
    /// Whether the text is what the hooks have made of it.
    #[serde(default)]
    pub(crate) is_screened: bool,
}

impl Profile {
    pub(crate) fn usage_key(&self, session: &SessionId) -> ValueKey {
        let mut path = self.ancestors.iter().map(|ancestor| &ancestor.session).chain([session]);
        let top = path.next().unwrap_or(session);
        key(top, path.fold(USAGE.to_owned(), |name, id| name + id + "/"))
    }
}

pub(crate) fn key(session: &SessionId, name: impl Into<String>) -> ValueKey {
    ValueKey::new("scopetree", name).session(session)
}

pub(crate) fn put(key: ValueKey, value: &impl Serialize, keeps_session: bool) -> Write {
    Write::PutValue(ValueRecord { key, value: json!(value), keeps_session })
}

pub(crate) fn decode<T: DeserializeOwned>(record: &ValueRecord) -> Result<T, Error> {
    T::deserialize(&record.value).map_err(|error| {
        Error::store(anyhow::anyhow!("its value {:?} is damaged: {error}", record.key.name))
    })
}

pub(crate) fn total_usage(records: &[ValueRecord]) -> Result<Usage, Error> {
    let mut total = Usage::default();
    for record in records {
        total += decode(record)?;
    }
    Ok(total)
}
