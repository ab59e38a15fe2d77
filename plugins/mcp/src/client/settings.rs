//! What a config entry or the builder says about a server.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{bail, ensure};
use scopetree_host::DurationArg;
use scopetree_process::{Command, Stdin};
use serde::{Deserialize, Deserializer};

use super::{http, names, server::Address};

/// Shorter than the host's deadline for an activation, whose error could not show stderr.
const START_TIMEOUT: Duration = Duration::from_secs(25);
const CALL_TIMEOUT: Duration = Duration::from_secs(300);
const BACKGROUND_CALL_TIMEOUT: Duration = Duration::from_secs(3600);
const STDERR_BYTES: u64 = 1 << 20;
/// What every server inherits. A list of what to hide would miss the next provider's key.
const INHERITED: [&str; 10] =
    ["HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"];

/// Its `Debug` form has secrets in it, and is only for the revision.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Settings {
    #[serde(deserialize_with = "valid_name")]
    pub(super) name: String,
    pub(super) command: Option<PathBuf>,
    #[serde(default)]
    pub(super) args: Vec<String>,
    #[serde(default)]
    pub(super) env: BTreeMap<String, String>,
    #[serde(default)]
    pub(super) pass_env: Vec<String>,
    pub(super) cwd: Option<PathBuf>,
    pub(super) url: Option<String>,
    pub(super) token_env: Option<String>,
    #[serde(default)]
    pub(super) headers: BTreeMap<String, String>,
    pub(super) tools: Option<Vec<String>>,
    #[serde(default)]
    pub(super) hooks: bool,
    #[serde(default)]
    pub(super) watch: Vec<PathBuf>,
    pub(super) start_timeout: Option<DurationArg>,
    pub(super) call_timeout: Option<DurationArg>,
    pub(super) hook_timeout: Option<DurationArg>,
    pub(super) background_after: Option<DurationArg>,
}

fn valid_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let name = String::deserialize(deserializer)?;
    names::check_server_name(&name).map(|()| name).map_err(serde::de::Error::custom)
}

impl Settings {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        names::check_server_name(&self.name)?;
        let for_program =
            !self.args.is_empty() || !self.env.is_empty() || !self.pass_env.is_empty();
        let for_url = self.token_env.is_some() || !self.headers.is_empty();
        match (&self.command, &self.url) {
            (Some(_), None) => ensure!(!for_url, "`token_env` and `headers` need a `url`"),
            (None, Some(url)) => {
                ensure!(!for_program, "`args`, `env` and `pass_env` need a `command`");
                http::parse_url(url)?;
            }
            (Some(_), Some(_)) => bail!("give a `command` or a `url`, not both"),
            (None, None) => bail!("give the server's `command` or its `url`"),
        }
        // What is not a name may be the token itself, so it is not quoted.
        let is_variable = |name: &String| {
            let allowed = |c: char| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_';
            !name.is_empty() && name.chars().all(allowed) || std::env::var_os(name).is_some()
        };
        ensure!(
            self.token_env.as_ref().is_none_or(is_variable),
            "`token_env` must be the name of a variable that is set, not the token"
        );
        Ok(())
    }

    /// No shell sees a config's paths, so `~` is expanded here.
    pub(super) fn expand_home(&mut self) {
        let Some(home) = std::env::home_dir() else { return };
        for path in self.command.iter_mut().chain(&mut self.cwd).chain(&mut self.watch) {
            if let Ok(rest) = path.strip_prefix("~") {
                *path = home.join(rest);
            }
        }
        for arg in self.args.iter_mut().filter(|arg| Path::new(arg).starts_with("~")) {
            arg.replace_range(..1, &home.to_string_lossy());
        }
    }

    pub(super) fn start_timeout(&self) -> Duration {
        self.start_timeout.map_or(START_TIMEOUT, Duration::from)
    }

    pub(super) fn call_timeout(&self) -> Duration {
        let default = self.background_after.map_or(CALL_TIMEOUT, |_| BACKGROUND_CALL_TIMEOUT);
        self.call_timeout.map_or(default, Duration::from)
    }

    /// Where the server runs, for a location in `cwd`.
    fn directory(&self, cwd: &Path) -> PathBuf {
        cwd.join(self.cwd.clone().unwrap_or_default())
    }

    pub(super) fn watched(&self, cwd: &Path) -> Vec<PathBuf> {
        self.watch.iter().map(|file| self.directory(cwd).join(file)).collect()
    }

    pub(super) fn address(&self, id: &str, cwd: &Path) -> anyhow::Result<Address> {
        let Some(program) = &self.command else {
            let url = self.url.as_deref().unwrap_or_default();
            let endpoint = http::Endpoint::new(url, self.token_env.as_deref(), &self.headers)?;
            return Ok(Address::Url(Arc::new(endpoint)));
        };
        let passed = INHERITED.into_iter().chain(self.pass_env.iter().map(String::as_str));
        let command = Command::new(program)
            .name(id)
            .args(&self.args)
            .current_dir(self.directory(cwd))
            .env_clear()
            .envs(passed.filter_map(|name| Some((name, std::env::var_os(name)?))))
            .envs(&self.env)
            .stdin(Stdin::Pipe)
            .pipe_stdout()
            .output_limit(STDERR_BYTES);
        Ok(Address::Program(command.into()))
    }
}
