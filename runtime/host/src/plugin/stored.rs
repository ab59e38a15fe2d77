//! What a plugin keeps in the host's store.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Activation;
use crate::base::{Error, SessionId, shorten};
use crate::data::weight_of;
use crate::env::{Env, Front, Lane};
use crate::session::Session;
use crate::state::State;
use crate::store::{ValueKey, ValueRecord, Write};

const NAME_BYTES: usize = 1024;

/// A plugin's own values in the host's store, by name. They outlast rebuilds and the host.
///
/// Each is stored as JSON, within the [limit](crate::Limits::message_bytes) of a message. A write
/// that fails at the store deadline may still be applied. With a store that keeps no values, every
/// call is [`Unsupported`](crate::ErrorCode::Unsupported).
#[derive(Clone)]
pub struct PluginState {
    env: Arc<Env>,
    namespace: String,
    session: Option<Session>,
    lane: Lane,
}

impl Activation {
    /// The values of this plugin's id in this location. They never expire.
    pub fn state(&self) -> PluginState {
        let (env, cwd) = (self.location().env().clone(), self.location().cwd().to_string_lossy());
        let namespace = format!("plugin:{}", json!([&*self.owner().id, cwd]));
        let lane = env.lanes.of(&SessionId::from(namespace.as_str()));
        PluginState { env, namespace, session: None, lane }
    }

    /// The values of this plugin's id for one open session. They are removed with the stored session.
    pub fn session_state(&self, session: &Session) -> PluginState {
        PluginState {
            env: session.env().clone(),
            namespace: format!("plugin:{}", self.owner().id),
            session: Some(session.clone()),
            lane: session.core().lane.clone(),
        }
    }
}

impl PluginState {
    /// The value of `name`, if it has one. One that does not fit `T` is an error.
    pub async fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        let key = self.key(name)?;
        // After the writes whose callers have given up.
        drop(self.env.front_of(&self.lane).await?);
        self.read(&key).await
    }

    /// Stores `value` under `name`.
    pub async fn set<T: Serialize + ?Sized>(&self, name: &str, value: &T) -> Result<(), Error> {
        let write = self.put(self.key(name)?, value)?;
        self.commit(self.turn_to_write().await?, write).await
    }

    /// Changes the value of `name`, or else the default, and returns it. No other write of this
    /// host comes in between.
    pub async fn update<T: Serialize + DeserializeOwned + Default>(
        &self,
        name: &str,
        change: impl FnOnce(&mut T),
    ) -> Result<T, Error> {
        let key = self.key(name)?;
        let front = self.turn_to_write().await?;
        let mut value = self.read(&key).await?.unwrap_or_default();
        change(&mut value);
        self.commit(front, self.put(key, &value)?).await?;
        Ok(value)
    }

    /// Removes the value of `name`, if it has one.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        let write = Write::RemoveValue(self.key(name)?);
        self.commit(self.turn_to_write().await?, write).await
    }

    fn key(&self, name: &str) -> Result<ValueKey, Error> {
        self.env.require_values("a plugin's state")?;
        if name.len() > NAME_BYTES {
            return Err(Error::limit(
                "bytes in a value's name",
                NAME_BYTES,
                "choose a shorter one",
            ));
        }
        let key = ValueKey::new(&self.namespace, name);
        Ok(match &self.session {
            Some(session) => key.session(session.id()),
            None => key,
        })
    }

    async fn read<T: DeserializeOwned>(&self, key: &ValueKey) -> Result<Option<T>, Error> {
        let value = self.env.value(key).await?;
        value.map(serde_json::from_value).transpose().map_err(|error| unfit(key, error))
    }

    fn put<T: Serialize + ?Sized>(&self, key: ValueKey, value: &T) -> Result<Write, Error> {
        let value: Value = serde_json::to_value(value).map_err(|error| unfit(&key, error))?;
        let limit = self.env.limits.message_bytes;
        if weight_of(&value) > limit {
            return Err(Error::limit("bytes in a stored value", limit, "keep it in a file"));
        }
        Ok(Write::PutValue(ValueRecord::new(key, value)))
    }

    async fn turn_to_write(&self) -> Result<Front, Error> {
        if let Some(session) = &self.session {
            if session.state().read(State::is_closed) {
                return Err(Error::closed(format_args!("session {}", session.id())));
            }
            session.store_once().await?;
        }
        self.env.front_of(&self.lane).await
    }

    async fn commit(&self, front: Front, write: Write) -> Result<(), Error> {
        self.env.commit_or_refuse(front, vec![write], Vec::new()).await
    }
}

fn unfit(key: &ValueKey, error: serde_json::Error) -> Error {
    let error = error.to_string();
    Error::invalid(format!("the value {:?} does not fit: {}", key.name, shorten(&error, 200)))
}

impl std::fmt::Debug for PluginState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("PluginState").field(&self.namespace).field(&self.session).finish()
    }
}
