use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::SessionId;

/// Names a stored value.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use]
pub struct ValueKey {
    /// Whose value it is: the host's or a plugin's.
    pub namespace: String,
    /// The session that it is deleted with. A value of no session never expires.
    pub session: Option<SessionId>,
    /// Its name, which is unique within the namespace and the session.
    pub name: String,
}

impl ValueKey {
    /// The key of a value that belongs to no session.
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), session: None, name: name.into() }
    }

    /// Sets [`session`](#structfield.session).
    pub fn session(self, session: &SessionId) -> Self {
        Self { session: Some(session.clone()), ..self }
    }
}

/// A JSON value in a store that [keeps values](super::Store::keeps_values).
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ValueRecord {
    /// Names it.
    pub key: ValueKey,
    /// The value, which means nothing to the store.
    pub value: Value,
    /// Whether it keeps its closed top-level session from expiring, as an unread result does.
    pub keeps_session: bool,
}

impl ValueRecord {
    /// A value that does not keep its session.
    pub fn new(key: ValueKey, value: Value) -> Self {
        Self { key, value, keeps_session: false }
    }
}

/// Selects stored values.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum ValueQuery {
    /// The one with this key.
    Exact(ValueKey),
    /// Those in this key's namespace and session whose names start with its name.
    Prefix(ValueKey),
    /// Those with this key's namespace and name, in any session or none.
    InEverySession(ValueKey),
}
