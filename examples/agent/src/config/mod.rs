//! The config file.

mod agents;
mod catalogue;
mod entry;
mod models;
mod plugins;
mod store;
mod watch;

use std::path::{Path, PathBuf};
use std::time::Duration;

use etcetera::BaseStrategy;
use scopetree_host::{Ceiling, Reload};
use scopetree_tools::Permissions;
use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::de::DeValue;

use self::agents::Agents;
pub use self::catalogue::Catalogue;
use self::entry::{Entry, not_a_list};
use self::models::Models;
use self::plugins::Listed;
pub(crate) use self::plugins::{PluginList, Plugins};
pub(crate) use self::store::StoreSettings;
pub(crate) use self::watch::watch;
use crate::exit::Failure;
use crate::toml_file::{self, FileError, Flag, Problem};

const PERMISSIONS: &str = "permissions";
/// People add these at the end of the file, where TOML gives them to the last table.
const TOP_KEYS: [&str; 6] = ["model", "system", "ceiling", "drain_grace", "reload", "extend"];

pub(crate) struct Config {
    pub(crate) settings: Settings,
    pub(crate) plugins: PluginList,
    pub(crate) catalogue: Catalogue,
}

/// The keys at the top of the file.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    /// With `base_url` and `system`, for a command line that names no backend.
    pub(crate) model: Option<String>,
    pub(crate) base_url: Option<String>,
    pub(crate) system: Option<String>,
    #[serde(default)]
    pub(crate) models: Models,
    #[serde(default)]
    pub(crate) agents: Agents,
    pub(crate) ceiling: Option<Flag<Ceiling>>,
    pub(crate) drain_grace: Option<Flag<Duration>>,
    pub(crate) max_turns: Option<std::num::NonZeroU32>,
    #[serde(default)]
    reload: Reload,
    #[serde(default)]
    pub(crate) store: StoreSettings,
    /// Whether the list of plugins adds to the defaults, rather than replacing them.
    #[serde(default)]
    extend: bool,
    /// Read separately, since each entry's keys depend on its `id`.
    #[serde(rename = "plugin")]
    _plugin: Option<IgnoredAny>,
}

/// A config file in the format of the `scopetree` program, for a host of your own to
/// [`follow`](Self::follow).
#[derive(Debug, Clone)]
pub struct ConfigFile {
    /// `None` for a user without a home.
    path: Option<PathBuf>,
    /// A file that the user named must exist.
    required: bool,
    allow: Vec<String>,
    catalogue: Catalogue,
}

impl ConfigFile {
    /// The file at `path`, which can name the plugins of `catalogue`. Nothing is read yet.
    pub fn new(path: impl AsRef<Path>, catalogue: Catalogue) -> Self {
        let path = std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().into());
        Self { path: Some(path), required: true, allow: Vec::new(), catalogue }
    }

    /// Never looks in the working directory, since a config can start programs.
    pub(crate) fn find(
        named: Option<&Path>,
        allow: Vec<String>,
        catalogue: Catalogue,
    ) -> Result<Self, Failure> {
        let path = named.map(std::path::absolute).transpose();
        let path = path.map_err(|error| Failure::usage(format!("bad --config: {error}")))?;
        let default = || {
            let dir = etcetera::choose_base_strategy().ok()?.config_dir();
            dir.is_absolute().then(|| dir.join("scopetree").join("config.toml"))
        };
        Ok(Self { path: path.or_else(default), required: named.is_some(), allow, catalogue })
    }

    /// The config, and the text that it was read from.
    pub(crate) async fn load(&self) -> Result<(String, Config), FileError> {
        let text = self.read().await?;
        self.parse(&text).map(|config| (text, config))
    }

    /// Like [`load`](Self::load), for a file that gave `earlier` when it was first read.
    pub(crate) async fn reload(&self, earlier: &str) -> Result<(String, Config), FileError> {
        match self.can_be_read_again() {
            true => self.load().await,
            false => Ok((earlier.into(), self.parse(earlier)?)),
        }
    }

    /// A pipe can be read only once.
    fn can_be_read_again(&self) -> bool {
        self.path.as_ref().is_some_and(|path| path.is_file() || !path.exists())
    }

    async fn read(&self) -> Result<String, FileError> {
        match &self.path {
            Some(path) if self.required || !is_absent(path) => toml_file::read(path).await,
            _ => Ok(String::new()),
        }
    }

    fn parse(&self, text: &str) -> Result<Config, FileError> {
        let path = self.path.as_deref().unwrap_or(Path::new(""));
        let dir = path.parent().unwrap_or(path);
        let locate = |problem: Problem| problem.if_misplaced(&TOP_KEYS).in_file(path, text);
        self.interpret(text, dir).map_err(locate)
    }

    fn interpret(&self, text: &str, dir: &Path) -> Result<Config, Problem> {
        let mut table = toml_file::parse(text)?;
        let list = table.get_mut().remove("plugin");
        let settings: Settings = toml_file::deserialize(table)?;
        let mut entries = Vec::new();
        if list.is_none() || settings.extend {
            entries.extend(self.catalogue.defaults().map(|id| Entry::implied(id, dir)));
        }
        let listed = match list.map(|list| (list.span(), list.into_inner())) {
            None => Default::default(),
            Some((_, DeValue::Array(list))) => list,
            Some((span, _)) => return Err(not_a_list(span)),
        };
        for value in listed {
            let entry = Entry::new(value, dir)?;
            match entries.iter_mut().find(|earlier| earlier.is_default_for(&entry)) {
                Some(default) => *default = entry,
                None => entries.push(entry),
            }
        }
        let tokens: Vec<_> = entries.iter().filter_map(Entry::token_env).collect();
        entries.iter_mut().for_each(|entry| entry.tokens.clone_from(&tokens));
        let plugins = PluginList { reload: settings.reload, ..self.list(entries, dir)? };
        Ok(Config { settings, plugins, catalogue: self.catalogue.clone() })
    }

    fn list(&self, mut entries: Vec<Entry<'_>>, dir: &Path) -> Result<PluginList, Problem> {
        let guard = match entries.iter().position(|entry| entry.id.get_ref() == PERMISSIONS) {
            Some(place) => entries.remove(place),
            None => Entry::implied(PERMISSIONS, dir),
        };
        let permissions = guard.options::<Permissions>()?.allow(self.allow.clone());
        let mut listed =
            vec![Listed { plugin: permissions.clone().into(), revision: guard.revision()? }];
        for entry in &entries {
            let twice = |id: &str| entry.problem(format!("plugin `{id}` is listed twice"));
            if entry.id.get_ref() == PERMISSIONS {
                return Err(twice(PERMISSIONS));
            }
            let plugin = self.catalogue.build(entry)?;
            if listed.iter().any(|earlier| earlier.plugin.id() == plugin.id()) {
                return Err(twice(plugin.id()));
            }
            listed.push(Listed { plugin, revision: entry.revision()? });
        }
        Ok(PluginList { permissions, listed, reload: Reload::default() })
    }
}

fn is_absent(path: &Path) -> bool {
    use std::io::ErrorKind::{NotADirectory, NotFound};
    path.symlink_metadata().is_err_and(|error| matches!(error.kind(), NotFound | NotADirectory))
}
