use serde::Deserialize;

/// What a commit has survived once it returns. The file stays sound with either.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Durability {
    /// A killed process. A power cut may undo the latest commits, whole and newest first, back to
    /// the last time that a host closed.
    #[default]
    Process,
    /// A power cut too: each group of commits waits for the disk.
    Power,
}

/// How a [`SqliteStore`](crate::SqliteStore) is opened.
#[derive(Debug, Clone)]
#[must_use]
pub struct SqliteOptions {
    pub(crate) durability: Durability,
    pub(crate) database_bytes: u64,
    pub(crate) verify_bytes: u64,
}

impl Default for SqliteOptions {
    fn default() -> Self {
        Self { durability: Durability::Process, database_bytes: 2 << 30, verify_bytes: 4 << 20 }
    }
}

impl SqliteOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// What a commit survives. Default: [`Durability::Process`].
    pub fn durability(self, durability: Durability) -> Self {
        Self { durability, ..self }
    }

    /// Above this size, pruning drops history sooner than the
    /// [`Retention`](scopetree_host::store::Retention) asks: closed sessions and then jobs, the
    /// oldest first. What retention never drops still stays. Default: 2 GiB.
    pub fn database_bytes(self, database_bytes: u64) -> Self {
        Self { database_bytes, ..self }
    }

    /// A file up to this size has every page checked when it is opened. In a larger one, damage
    /// beyond the header and the schema is found when it is reached. Default: 4 MiB.
    pub fn verify_bytes(self, verify_bytes: u64) -> Self {
        Self { verify_bytes, ..self }
    }
}
