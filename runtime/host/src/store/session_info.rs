use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::own_values::{self, PROFILE, Profile};
use super::{SessionRecord, Store, ValueQuery};
use crate::base::SessionId;
use crate::data::{Budget, Usage};

/// A stored session, as a listing shows it. Times are in milliseconds since the Unix epoch.
///
/// What an earlier release or a store [without values](Store::keeps_values) did not keep is empty.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SessionInfo {
    /// The id to resume it by.
    pub session: SessionId,
    /// Its location.
    pub cwd: PathBuf,
    /// The name of its agent.
    pub agent: Option<String>,
    /// The start of its first prompt.
    pub title: Option<String>,
    /// What it has cost, subagents included, as of their last stored messages.
    pub usage: Usage,
    /// What it may cost, apart from any budget of its agent.
    pub budget: Budget,
    /// The embedder's own data.
    pub metadata: Value,
    /// How many messages its conversation has.
    pub messages: u64,
    /// When it was created.
    pub created_ms: Option<u64>,
    /// When it was created or last closed.
    pub used_ms: u64,
    /// Whether a live host has it open.
    pub is_open: bool,
    /// The session whose subagent it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<SessionId>,
    /// The session that it is a fork of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forked_from: Option<SessionId>,
}

impl SessionInfo {
    /// Reads the rest of what `store` knows of a session, for a program that starts no host.
    pub async fn read(store: &dyn Store, record: SessionRecord) -> anyhow::Result<Self> {
        let (mut profile, mut usage) = <(Profile, Usage)>::default();
        if store.keeps_values() {
            let query = ValueQuery::Exact(own_values::key(&record.id, PROFILE));
            if let Some(stored) = store.values(&query).await?.first() {
                profile = own_values::decode(stored)?;
            }
            let spent = store.values(&ValueQuery::Prefix(profile.usage_key(&record.id))).await?;
            usage = own_values::total_usage(&spent)?;
        }
        Ok(Self {
            session: record.id,
            cwd: record.cwd,
            agent: profile.agent,
            title: profile.title,
            usage,
            budget: profile.budget,
            metadata: profile.metadata,
            messages: record.messages,
            created_ms: profile.created_ms,
            used_ms: record.used_ms,
            is_open: record.owner.is_some(),
            parent: record.parent,
            forked_from: profile.forked_from,
        })
    }
}
