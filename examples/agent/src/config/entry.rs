//! One `[[plugin]]` table.

use std::ops::Range;
use std::path::{Path, PathBuf};

use scopetree_host::util::nearest;
use scopetree_host::{Plugin, PluginEntry};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::toml_file::{self, Problem};

pub(super) struct Entry<'a> {
    pub(super) id: Spanned<String>,
    /// Without the `id`.
    options: Spanned<DeTable<'a>>,
    config_dir: &'a Path,
    /// The variables that hold the tokens of the file's MCP servers.
    pub(super) tokens: Vec<String>,
}

impl<'a> Entry<'a> {
    pub(super) fn new(value: Spanned<DeValue<'a>>, config_dir: &'a Path) -> Result<Self, Problem> {
        let span = value.span();
        let DeValue::Table(mut table) = value.into_inner() else {
            return Err(not_a_list(span));
        };
        let Some(id) = table.remove("id") else {
            return Err(match table.keys().find(|key| nearest(key.get_ref(), ["id"]).is_some()) {
                Some(key) => Problem::unknown(key.span(), "key", key.get_ref(), &["id"]),
                None => Problem::at(span, "this plugin has no `id`"),
            });
        };
        let name = id.get_ref().as_str().map(|name| name.trim().to_owned());
        let name = name.ok_or_else(|| Problem::at(id.span(), "`id` must be a string"))?;
        let (id, options) = (Spanned::new(id.span(), name), Spanned::new(span, table));
        Ok(Self { id, options, config_dir, tokens: Vec::new() })
    }

    /// A plugin that the file does not mention.
    pub(super) fn implied(id: &str, config_dir: &'a Path) -> Self {
        let (id, options) = (Spanned::new(0..0, id.into()), Spanned::new(0..0, DeTable::new()));
        Self { id, options, config_dir, tokens: Vec::new() }
    }

    /// Whether this is the implied entry of the plugin that `listed` names.
    pub(super) fn is_default_for(&self, listed: &Self) -> bool {
        self.id.span().is_empty() && self.id.get_ref() == listed.id.get_ref()
    }

    pub(super) fn token_env(&self) -> Option<String> {
        Some(self.options.get_ref().get("token_env")?.get_ref().as_str()?.to_owned())
    }

    /// The keys other than `id`. `T` should deny unknown fields.
    pub(super) fn options<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        toml_file::deserialize(self.options.clone())
    }

    /// A plugin that is its own config.
    pub(super) fn plugin<P: Plugin + DeserializeOwned>(&self) -> Result<PluginEntry, Problem> {
        self.options::<P>().map(PluginEntry::new)
    }

    /// A path as the config means it: `~` is home, and a relative one starts at the file's directory.
    pub(super) fn path(&self, path: &Path) -> PathBuf {
        match (path.strip_prefix("~"), etcetera::home_dir()) {
            (Ok(rest), Ok(home)) => home.join(rest),
            _ => self.config_dir.join(path),
        }
    }

    /// Reports `message` at this entry's `id`.
    pub(super) fn problem(&self, message: impl std::fmt::Display) -> Problem {
        Problem::at(self.id.span(), message)
    }

    /// Changes with the values, but not with layout, comments or the order of keys.
    pub(super) fn revision(&self) -> Result<String, Problem> {
        let mut values: serde_json::Value = self.options()?;
        values.sort_all_objects();
        Ok(values.to_string())
    }
}

pub(super) fn not_a_list(span: Range<usize>) -> Problem {
    Problem::at(span, "write each plugin as a [[plugin]] table with an `id`")
}
