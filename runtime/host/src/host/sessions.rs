//! Listing stored sessions, and handing the open ones to another host.

use futures::future::join_all;

use super::Host;
use crate::base::{Error, ErrorCode, SessionId, within};
use crate::state::State;
use crate::store::{SessionInfo, SessionQuery, SessionRecord};

impl Host {
    /// The stored top-level sessions that match, the most recently created or closed first.
    ///
    /// It is [`Unsupported`](ErrorCode::Unsupported) on a store that cannot list them.
    pub async fn sessions(&self, query: &SessionQuery) -> Result<Vec<SessionInfo>, Error> {
        let mut query = query.clone();
        if let Some(cwd) = query.cwd.clone() {
            // A session outlives its directory.
            let find = move || cwd.canonicalize().or_else(|_| std::path::absolute(&cwd)).ok();
            query.cwd = self.env.blocking.run(find).await.flatten().or(query.cwd);
        }
        let list = || async {
            // No retry would help with that.
            self.env.store.sessions(&query).await.map(Ok).or_else(|error| {
                let lack =
                    error.downcast_ref::<Error>().filter(|it| it.code() == ErrorCode::Unsupported);
                lack.cloned().map(Err).ok_or(error)
            })
        };
        self.describe(self.env.retry_briefly(list).await??).await
    }

    /// One stored session, which may be a subagent's.
    pub async fn session_info(&self, id: &SessionId) -> Result<SessionInfo, Error> {
        let record = self.env.retry_briefly(|| self.env.store.session(id)).await?;
        self.describe(Vec::from_iter(record)).await?.pop().ok_or_else(|| Error::unknown_session(id))
    }

    /// The sessions that were open when their host was suspended or died, and that no host has open
    /// now.
    ///
    /// Each one's `cwd` is the location that should [take it over](crate::Location::take_over).
    pub async fn sessions_left_open(&self) -> Result<Vec<SessionInfo>, Error> {
        let mut left = self.env.unclosed_sessions().await?;
        left.retain(|record| record.owner.is_none());
        self.describe(left).await
    }

    /// Closes the host so that the next one can [take over](crate::Location::take_over), as during
    /// a deploy.
    ///
    /// No new step starts, and the model and tool calls in flight get the [grace
    /// period](crate::Deadlines::grace) to finish. Subagents, detached and remote jobs, queued
    /// prompts, stored approvals and unfinished turns are left to the next host. All other jobs are
    /// stopped, and their notices say why. Queries end as `interrupted`.
    ///
    /// Otherwise it is like [`close`](Self::close). If the store [keeps no
    /// values](crate::store::Store::keeps_values), this fails and closes nothing.
    pub async fn suspend(&self) -> Result<(), Error> {
        struct Finish<'a>(&'a Host);
        impl Drop for Finish<'_> {
            fn drop(&mut self) {
                self.0.env.suspension.begin();
                self.0.scope().request_close();
            }
        }
        self.env.require_values("a suspend")?;
        let _also_if_dropped = Finish(self);
        within(self.env.deadlines.grace, self.come_to_rest()).await;
        self.env.suspension.begin();
        self.close().await.map_err(|error| Error::new(ErrorCode::Failed, &error).with_source(error))
    }

    /// A step that ends may have opened a subagent or woken a call, so this looks until none has.
    async fn come_to_rest(&self) {
        loop {
            let mut busy: Vec<_> = self.locations().iter().flat_map(|it| it.sessions()).collect();
            busy.iter().for_each(|session| session.state().update(State::wind_up));
            busy.retain(|session| !session.state().read(State::is_at_rest));
            if busy.is_empty() {
                return;
            }
            join_all(busy.iter().map(|session| session.state().until(State::is_at_rest))).await;
        }
    }

    async fn describe(&self, records: Vec<SessionRecord>) -> Result<Vec<SessionInfo>, Error> {
        let mut described = Vec::new();
        for record in records {
            let read = || SessionInfo::read(self.store(), record.clone());
            described.push(self.env.retry_briefly(read).await?);
        }
        Ok(described)
    }
}
