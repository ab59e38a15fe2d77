//! Reading values, which a store written for an earlier release does not keep.

use serde_json::Value;

use super::Env;
use crate::base::{Error, ErrorCode, SessionId};
use crate::store::own_values::{self, OPEN, PROFILE, Profile};
use crate::store::{SessionRecord, ValueKey, ValueQuery, ValueRecord};

impl Env {
    /// Refuses `feature` if the store could not remember it.
    pub(crate) fn require_values(&self, feature: &str) -> Result<(), Error> {
        if self.keeps_values {
            return Ok(());
        }
        let message = format!("{feature} needs a store that implements `Store::values`");
        Err(Error::new(ErrorCode::Unsupported, message))
    }

    pub(crate) async fn values(&self, query: &ValueQuery) -> Result<Vec<ValueRecord>, Error> {
        self.require_values("stored state")?;
        self.retry_briefly(|| self.store.values(query)).await
    }

    pub(crate) async fn profile(&self, session: &SessionId) -> Result<Profile, Error> {
        if !self.keeps_values {
            return Ok(Profile::default());
        }
        let stored = self.values(&ValueQuery::Exact(own_values::key(session, PROFILE))).await?;
        stored.first().map_or_else(|| Ok(Profile::default()), own_values::decode)
    }

    /// The top-level sessions that have not been closed on purpose since they were last opened.
    pub(crate) async fn unclosed_sessions(&self) -> Result<Vec<SessionRecord>, Error> {
        self.require_values("taking over sessions")?;
        let marks = ValueQuery::InEverySession(own_values::key(&"".into(), OPEN));
        let mut records = Vec::new();
        for id in self.values(&marks).await?.into_iter().filter_map(|mark| mark.key.session) {
            records.extend(self.retry_briefly(|| self.store.session(&id)).await?);
        }
        Ok(records)
    }

    pub(crate) async fn value(&self, key: &ValueKey) -> Result<Option<Value>, Error> {
        let query = ValueQuery::Exact(key.clone());
        Ok(self.values(&query).await?.pop().map(|record| record.value))
    }
}
