//! What every subcommand is given.

use std::path::PathBuf;

use etcetera::BaseStrategy;
use scopetree::Scope;
use scopetree_host::{AgentSpec, Host};
use scopetree_sqlite::SqliteStore;

use crate::cli::Common;
use crate::config::{Catalogue, StoreSettings};
use crate::exit::Failure;
use crate::signals::Signals;

#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) common: Common,
    /// Closed when the command returns.
    pub(crate) scope: Scope,
    pub(crate) signals: Signals,
    pub(crate) catalogue: Catalogue,
}

impl Context {
    /// The state directory, as an absolute path. It may not exist yet.
    pub(crate) fn state_dir(&self) -> Result<PathBuf, Failure> {
        let default = || {
            let user = etcetera::choose_base_strategy().ok()?;
            Some(user.state_dir().unwrap_or_else(|| user.data_dir()).join("scopetree"))
        };
        let dir = (self.common.state.clone().or_else(default))
            .ok_or_else(|| Failure::usage("there is no home directory, so pass --state DIR"))?;
        std::path::absolute(&dir)
            .map_err(|error| Failure::usage(format!("bad --state {}: {error}", dir.display())))
    }

    /// A host on the state directory, with no location yet. It closes with the command.
    ///
    /// Every host prunes, so every command must pass the config's `settings`.
    pub(crate) async fn open_host(
        &self,
        settings: &StoreSettings,
        agents: Vec<AgentSpec>,
    ) -> Result<Host, Failure> {
        let builder = Host::builder().store(self.open_store(settings).await?);
        let builder = agents.into_iter().fold(builder, |builder, agent| builder.agent(agent));
        let builder = builder.retention(settings.retention()).parent(&self.scope);
        #[cfg(feature = "otel")]
        let builder = builder.trace_content(crate::otel::wants_content());
        Ok(builder.state_dir(self.state_dir()?).build().await?)
    }

    pub(crate) async fn open_store(
        &self,
        settings: &StoreSettings,
    ) -> Result<SqliteStore, Failure> {
        SqliteStore::open_with(self.state_dir()?, settings.options()).await.map_err(|error| {
            let error = anyhow::Error::from(error);
            Failure::usage(format!("cannot use the state directory: {error:#}"))
        })
    }
}
