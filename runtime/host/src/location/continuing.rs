//! Going on from stored sessions: taking them over from another host, and forking them.

use futures::StreamExt;

use super::Location;
use crate::base::{Error, SessionId};
use crate::session::{Fork, Origin, Session, SessionOptions};
use crate::state::State;

const RESUMES_AT_ONCE: usize = 16;

impl Location {
    /// Resumes each of this location's sessions that was open when its host was
    /// [suspended](crate::Host::suspend) or died, and has it [carry on](Session::carry_on). Returns
    /// each session's id with the result of resuming it.
    ///
    /// Activate the plugins first. Each session keeps its own agent, budget, metadata and
    /// [approvals by id](SessionOptions::approvals_by_id), whatever `options` says.
    /// A session that fails to resume does not affect the others, and one that a
    /// live host still has open is skipped. A later call tries both again.
    pub async fn take_over(
        &self,
        options: SessionOptions,
    ) -> Result<Vec<(SessionId, Result<Session, Error>)>, Error> {
        let (env, options) = (self.env(), &options.for_any_session());
        let mut left = env.unclosed_sessions().await?;
        left.retain(|it| it.cwd == self.cwd() && it.owner.as_ref().is_none_or(|it| *it == env.id));
        let take_over = |id: SessionId| async move {
            // It may have been resumed here for a request that came first.
            if let Some(session) = self.session(&id).filter(|it| it.state().read(State::was_opened))
            {
                return session.carry_on().then_some((id, Ok(session)));
            }
            let resumed = self.resume_as_it_was(&id, options.clone()).await;
            Some((id, resumed.inspect(|session| _ = session.carry_on())))
        };
        let resumes: Vec<_> = left.into_iter().map(|record| take_over(record.id)).collect();
        let resumed: Vec<_> =
            futures::stream::iter(resumes).buffered(RESUMES_AT_ONCE).collect().await;
        Ok(resumed.into_iter().flatten().collect())
    }

    async fn resume_as_it_was(
        &self,
        id: &SessionId,
        mut options: SessionOptions,
    ) -> Result<Session, Error> {
        if self.env().profile(id).await?.approvals_by_id {
            options = options.approvals_by_id();
        }
        self.resume(id, options).await
    }

    /// Opens a new session that starts with the first `messages` messages of the stored session `of`.
    ///
    /// It has that session's agent, budget and metadata, unless `options` sets others. It has spent
    /// nothing, and has none of its jobs, wakes or queued prompts. The original may be open.
    pub async fn fork(
        &self,
        of: &SessionId,
        messages: u64,
        options: SessionOptions,
    ) -> Result<Session, Error> {
        let env = self.env();
        env.require_values("a fork")?;
        let record = env.retry_briefly(|| env.store.session(of)).await?;
        let record = record.ok_or_else(|| Error::unknown_session(of))?;
        if messages > record.messages {
            let length = record.messages;
            return Err(Error::invalid(format!(
                "session {of} has {length} messages, not {messages}"
            )));
        }
        let mut kept = env.retry_briefly(|| env.store.messages(of, 0)).await?;
        kept.truncate(usize::try_from(messages).unwrap_or(usize::MAX));
        let origin = Origin::Fork(Fork { of: of.clone(), messages: kept });
        Session::open(self, &self.0.sessions_scope, origin, options).await
    }
}
