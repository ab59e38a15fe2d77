//! The config file.

mod catalogue;
mod entry;
mod models;
mod plugins;
mod store;
mod watch;

use std::path::{Path, PathBuf};
use std::time::Duration;

use etcetera::BaseStrategy;
use scopetree_host::Ceiling;
use scopetree_tools::Permissions;
use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::Spanned;
use toml::de::DeValue;

use self::catalogue::{CATALOGUE, DEFAULTS};
use self::entry::{Entry, not_a_list};
use self::models::Models;
use self::plugins::Listed;
pub(crate) use self::plugins::{PluginList, Plugins};
pub(crate) use self::store::StoreSettings;
pub(crate) use self::watch::watch;
use crate::exit::Failure;
use crate::toml_file::{self, FileError, Flag, Problem};

const PERMISSIONS: &str = "permissions";

pub(crate) struct Config {
    pub(crate) settings: Settings,
    pub(crate) plugins: PluginList,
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
    pub(crate) ceiling: Option<Flag<Ceiling>>,
    pub(crate) drain_grace: Option<Flag<Duration>>,
    pub(crate) max_turns: Option<std::num::NonZeroU32>,
    #[serde(default)]
    pub(crate) store: StoreSettings,
    /// Read separately, since each entry's keys depend on its `id`.
    #[serde(rename = "plugin")]
    _plugin: Option<IgnoredAny>,
}

/// Where the config is, and what the flags add to it.
pub(crate) struct ConfigFile {
    /// `None` for a user without a home.
    path: Option<PathBuf>,
    /// A file that the user named must exist.
    required: bool,
    allow: Vec<String>,
}

impl ConfigFile {
    /// Never looks in the working directory, since a config can start programs.
    pub(crate) fn find(named: Option<&Path>, allow: Vec<String>) -> Result<Self, Failure> {
        let path = named.map(std::path::absolute).transpose();
        let path = path.map_err(|error| Failure::usage(format!("bad --config: {error}")))?;
        let default = || {
            let dir = etcetera::choose_base_strategy().ok()?.config_dir();
            dir.is_absolute().then(|| dir.join("scopetree").join("config.toml"))
        };
        Ok(Self { path: path.or_else(default), required: named.is_some(), allow })
    }

    /// The config, and the text that it was read from.
    pub(crate) async fn load(&self) -> Result<(String, Config), FileError> {
        let text = self.read().await?;
        self.parse(&text).map(|config| (text, config))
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
        self.interpret(text, dir).map_err(|problem| problem.in_file(path, text))
    }

    fn interpret(&self, text: &str, dir: &Path) -> Result<Config, Problem> {
        let mut table = toml_file::parse(text)?;
        let list = table.get_mut().remove("plugin");
        let settings = toml_file::deserialize(table)?;
        let entries: Vec<_> = match list.map(|list| (list.span(), list.into_inner())) {
            None => DEFAULTS.iter().map(|id| Entry::implied(id, dir)).collect(),
            Some((_, DeValue::Array(list))) => {
                list.into_iter().map(|value| Entry::new(value, dir)).collect::<Result<_, _>>()?
            }
            Some((span, _)) => return Err(not_a_list(span)),
        };
        Ok(Config { settings, plugins: self.list(entries, dir)? })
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
            let id = entry.id.get_ref().as_str();
            let plugin = match CATALOGUE.iter().find(|(known, _)| *known == id) {
                Some((_, build)) => build(entry)?,
                None if id == PERMISSIONS => return Err(twice(id)),
                None => return Err(unknown_plugin(&entry.id)),
            };
            if listed.iter().any(|earlier| earlier.plugin.id() == plugin.id()) {
                return Err(twice(plugin.id()));
            }
            listed.push(Listed { plugin, revision: entry.revision()? });
        }
        Ok(PluginList { permissions, listed })
    }
}

/// Refuses an id that no config could give a plugin.
pub(crate) fn check_plugin_id(id: &Spanned<String>) -> Result<(), Problem> {
    let name = id.get_ref().trim();
    let is_known = name.starts_with("mcp:") || plugin_ids().contains(&name);
    if is_known { Ok(()) } else { Err(unknown_plugin(id)) }
}

fn plugin_ids() -> Vec<&'static str> {
    [PERMISSIONS].into_iter().chain(CATALOGUE.iter().map(|(id, _)| *id)).collect()
}

fn unknown_plugin(id: &Spanned<String>) -> Problem {
    Problem::unknown(id.span(), "plugin", id.get_ref().trim(), &plugin_ids())
}

fn is_absent(path: &Path) -> bool {
    use std::io::ErrorKind::{NotADirectory, NotFound};
    path.symlink_metadata().is_err_and(|error| matches!(error.kind(), NotFound | NotADirectory))
}
