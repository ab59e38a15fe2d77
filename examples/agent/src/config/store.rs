//! The `[store]` table.

use std::time::Duration;

use scopetree_host::store::Retention;
use scopetree_sqlite::{Durability, SqliteOptions};
use serde::Deserialize;

use crate::toml_file::Flag;

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StoreSettings {
    #[serde(default)]
    durability: Durability,
    keep_for: Option<Flag<Duration>>,
    keep_jobs: Option<usize>,
    keep_sessions: Option<usize>,
    keep_unread_for: Option<Flag<Duration>>,
    max_log_mib: Option<u32>,
    max_database_mib: Option<u32>,
}

impl StoreSettings {
    /// For a command that does not read the config, and so must not prune by the defaults.
    pub(crate) fn keep_all() -> Self {
        Self {
            keep_for: Some(Flag(Duration::MAX)),
            keep_jobs: Some(usize::MAX),
            keep_sessions: Some(usize::MAX),
            max_log_mib: Some(u32::MAX),
            max_database_mib: Some(u32::MAX),
            ..Self::default()
        }
    }

    pub(crate) fn options(&self) -> SqliteOptions {
        let options = SqliteOptions::new().durability(self.durability);
        match self.max_database_mib {
            Some(limit) => options.database_bytes(bytes(limit)),
            None => options,
        }
    }

    pub(crate) fn retention(&self) -> Retention {
        let mut retention = Retention::new();
        retention.age = self.keep_for.map_or(retention.age, |age| age.0);
        retention.jobs = self.keep_jobs.unwrap_or(retention.jobs);
        retention.sessions = self.keep_sessions.unwrap_or(retention.sessions);
        retention.abandoned = self.keep_unread_for.map(|age| age.0);
        retention.file_bytes = self.max_log_mib.map_or(retention.file_bytes, bytes);
        retention
    }
}

fn bytes(mebibytes: u32) -> u64 {
    u64::from(mebibytes) << 20
}
