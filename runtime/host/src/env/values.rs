//! Reading values, which a store written for an earlier release does not keep.

use serde_json::Value;

use super::Env;
use crate::base::{Error, ErrorCode};
use crate::store::{ValueKey, ValueQuery, ValueRecord};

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

    #[allow(dead_code)]
    pub(crate) async fn value(&self, key: &ValueKey) -> Result<Option<Value>, Error> {
        Ok(self.values(&ValueQuery::exact(key)).await?.pop().map(|record| record.value))
    }
}
