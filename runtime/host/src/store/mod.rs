//! Where sessions, conversations, jobs, wakes and values are kept.
//!
//! A notice has no record of its own: it is a [`JobRecord`] that has ended and is not yet
//! acknowledged. So an ending cannot be stored without its notice, or announced twice.

mod memory;
pub(crate) mod own_values;
mod record;
mod session_info;
mod session_query;
mod value;

use std::path::Path;

use async_trait::async_trait;

pub use self::memory::MemoryStore;
pub(crate) use self::record::SUBAGENT_RUNNER;
pub use self::record::{Claim, JobFilter, JobQuery, JobRecord, Retention, SessionRecord, Write};
pub use self::session_info::SessionInfo;
pub use self::session_query::SessionQuery;
pub use self::value::{ValueKey, ValueQuery, ValueRecord};
use crate::base::{Error, ErrorCode, HostId, JobId, SessionId};
use crate::data::{Message, Wake};

/// The storage behind a host. Several hosts may share one.
///
/// Records serialise with serde, and fields are only ever added with a default, so a store can
/// keep them as JSON beside the columns that it searches by. The test kit has a conformance suite.
///
/// A store that handles today's writes, filters and retention settings keeps working. A later
/// release sends a new one only to a store that opts in, through a new method with a default.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Counts `host` as alive until [`leave`](Self::leave), or until its process ends.
    async fn join(&self, host: &HostId) -> anyhow::Result<()>;

    /// Counts `host` as gone, which frees its sessions. Its earlier commits are kept.
    async fn leave(&self, host: &HostId) -> anyhow::Result<()>;

    /// Applies all of `writes` in order, or none. An unknown kind of write must be an error.
    ///
    /// The host repeats a commit that failed, so applying one twice must change nothing more. One
    /// that has not returned after three store deadlines is dropped and repeated. It may still be
    /// applied, but should not overtake a later one.
    async fn commit(&self, writes: &[Write]) -> anyhow::Result<()>;

    /// Makes `host` the session's owner, unless another host that is alive owns it.
    async fn claim(&self, session: &SessionId, host: &HostId) -> anyhow::Result<Claim>;

    /// One session. Its `owner` is set only if that host is alive.
    async fn session(&self, id: &SessionId) -> anyhow::Result<Option<SessionRecord>>;

    /// The top-level sessions that match, in descending order of `used_ms` and then of id. `owner`
    /// is set as in [`session`](Self::session).
    ///
    /// By default it fails with [`ErrorCode::Unsupported`].
    async fn sessions(&self, _query: &SessionQuery) -> anyhow::Result<Vec<SessionRecord>> {
        Err(Error::new(ErrorCode::Unsupported, "this store cannot list its sessions").into())
    }

    /// A conversation in order, from the message numbered `from`. The first is number 0.
    async fn messages(&self, session: &SessionId, from: u64) -> anyhow::Result<Vec<Message>>;

    /// One job.
    async fn job(&self, id: &JobId) -> anyhow::Result<Option<JobRecord>>;

    /// The jobs that match, in the order in which they were first stored.
    async fn jobs(&self, query: &JobQuery) -> anyhow::Result<Vec<JobRecord>>;

    /// A session's wakes, the earliest first.
    async fn wakes(&self, session: &SessionId) -> anyhow::Result<Vec<Wake>>;

    /// The wakes of all sessions in the location `cwd` that are due by `by_ms`, the earliest first.
    async fn due_wakes(&self, cwd: &Path, by_ms: u64) -> anyhow::Result<Vec<Wake>>;

    /// Whether it handles [`Write::PutValue`], [`Write::RemoveValue`] and [`values`](Self::values).
    ///
    /// If not, which is the default, the host sends it none of them. It then refuses as
    /// [`ErrorCode::Unsupported`] whatever needs them, such as named agents, budgets and a suspend.
    fn keeps_values(&self) -> bool {
        false
    }

    /// The values that match, in the order of their keys. An unknown kind of query must be an
    /// error.
    async fn values(&self, _query: &ValueQuery) -> anyhow::Result<Vec<ValueRecord>> {
        Err(Error::new(ErrorCode::Unsupported, "this store keeps no values").into())
    }

    /// Drops what `retention` no longer keeps. Returns the jobs whose files should be deleted;
    /// a later call may name one again.
    ///
    /// The sessions of a host that has gone count as released at `now_ms`, so that one which was
    /// open for longer than the retention can still be resumed.
    async fn prune(&self, retention: &Retention, now_ms: u64) -> anyhow::Result<Vec<JobId>>;
}

impl std::fmt::Debug for dyn Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Store")
    }
}
