//! The last compaction, stored as the backend's state. The stored messages never change.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::recap::Recap;
use crate::{Error, Link, Message};

const KEY: &str = "agent";
const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    version: u32,
    /// The number of the first message that is still in view.
    pub(super) start: u64,
    pub(super) recap: Recap,
    /// The recap as the model was shown it. Other words would miss the provider's cache.
    pub(super) shown: Message,
}

impl Checkpoint {
    pub(super) fn new(start: u64, recap: Recap, shown: Message) -> Self {
        Self { version: VERSION, start, recap, shown }
    }

    /// One that cannot be read costs only a new compaction.
    pub(super) async fn load(link: &Link) -> Result<Option<Self>, Error> {
        let checkpoint = Self::deserialize(&link.saved_state().await?[KEY]).ok();
        Ok(checkpoint.filter(|checkpoint| checkpoint.version == VERSION))
    }

    /// Keeps what another backend has stored for this session.
    pub(super) async fn save(&self, link: &Link) -> Result<(), Error> {
        let saved = link.saved_state().await?;
        let mut state = if saved.is_object() { saved } else { json!({}) };
        state[KEY] = json!(self);
        link.save_state(state).await
    }
}
