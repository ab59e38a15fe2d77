//! Someone else's MCP server as a plugin.

mod connection;
mod names;
mod results;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use scopetree_host::{Activation, DurationArg, Plugin, Tool, ToolSpec, async_trait};
use scopetree_process::{Command, Stdin};
use serde::{Deserialize, Deserializer};
use serde_json::json;

use self::connection::Connection;
use crate::clip;

/// Shorter than the host's deadline for an activation, whose error could not show stderr.
const START_TIMEOUT: Duration = Duration::from_secs(25);
const CALL_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_TOOLS: usize = 512;
const MAX_DESCRIPTION_CHARS: usize = 4096;
const STDERR_BYTES: u64 = 1 << 20;
/// What every server inherits. A list of what to hide would miss the next provider's key.
const INHERITED: [&str; 10] =
    ["HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"];

/// A plugin that runs an MCP server on stdio, and offers its tools as `NAME__TOOL`.
///
/// Its id is `mcp:NAME`. The server and all that it starts end with the plugin's activation. Of the
/// host's environment it gets only `HOME`, `PATH`, the locale and the like, so no keys.
///
/// In a config, the keys are `name`, `command`, `args`, `env`, `pass_env`, `cwd`, `tools`,
/// `start_timeout` and `call_timeout`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct McpPlugin {
    #[serde(rename = "name", deserialize_with = "id_from_name")]
    id: String,
    command: PathBuf,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    pass_env: Vec<String>,
    cwd: Option<PathBuf>,
    tools: Option<Vec<String>>,
    start_timeout: Option<DurationArg>,
    call_timeout: Option<DurationArg>,
}

const ID_PREFIX: &str = "mcp:";

fn id_from_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let name = String::deserialize(deserializer)?;
    names::check_server_name(&name).map_err(serde::de::Error::custom)?;
    Ok(format!("{ID_PREFIX}{name}"))
}

impl McpPlugin {
    /// Runs `command`, a program and not a shell line. `name` is up to 32 ASCII letters, digits,
    /// `_` and `-`; with any other, the activation fails.
    pub fn new(name: impl AsRef<str>, command: impl Into<PathBuf>) -> Self {
        Self {
            id: format!("{ID_PREFIX}{}", name.as_ref()),
            command: command.into(),
            args: Vec::new(),
            env: BTreeMap::new(),
            pass_env: Vec::new(),
            cwd: None,
            tools: None,
            start_timeout: None,
            call_timeout: None,
        }
    }

    /// Adds an argument.
    pub fn arg(mut self, arg: impl Into<String>) -> Self {
        self.args.push(arg.into());
        self
    }

    /// Adds several arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Lets the server inherit one of the host's variables, such as a key.
    pub fn pass_env(mut self, name: impl Into<String>) -> Self {
        self.pass_env.push(name.into());
        self
    }

    /// Sets the working directory, taken from the location's, which is also the default.
    pub fn cwd(mut self, dir: impl Into<PathBuf>) -> Self {
        self.cwd = Some(dir.into());
        self
    }

    /// Offers only these tools, by the server's names for them.
    pub fn tools(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.tools = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// How long the server has to list its tools. Default: 25 s. The host's
    /// [activation deadline](scopetree_host::Deadlines::activation) also holds.
    pub fn start_timeout(mut self, limit: Duration) -> Self {
        self.start_timeout = Some(limit.into());
        self
    }

    /// How long a call may go without an answer or progress before it is cancelled. Default: 5 min.
    pub fn call_timeout(mut self, limit: Duration) -> Self {
        self.call_timeout = Some(limit.into());
        self
    }

    fn name(&self) -> &str {
        &self.id[ID_PREFIX.len()..]
    }

    fn command(&self, plugin: &Activation) -> Command {
        let passed = INHERITED.into_iter().chain(self.pass_env.iter().map(String::as_str));
        Command::new(&self.command)
            .name(&self.id)
            .args(&self.args)
            .current_dir(plugin.location().cwd().join(self.cwd.clone().unwrap_or_default()))
            .env_clear()
            .envs(passed.filter_map(|name| Some((name, std::env::var_os(name)?))))
            .envs(&self.env)
            .stdin(Stdin::Pipe)
            .pipe_stdout()
            .output_limit(STDERR_BYTES)
    }

    fn select(&self, mut tools: Vec<rmcp::model::Tool>) -> anyhow::Result<Vec<rmcp::model::Tool>> {
        if let Some(wanted) = &self.tools {
            for name in wanted {
                let offered = || tools.iter().map(|tool| &*tool.name);
                if offered().all(|offered| offered != name) {
                    let hint = scopetree_host::util::nearest(name, offered());
                    let hint = hint.map(|near| format!("; did you mean {near:?}?"));
                    anyhow::bail!("it has no tool {name:?}{}", hint.unwrap_or_default());
                }
            }
            tools.retain(|tool| wanted.iter().any(|name| *name == tool.name));
        }
        let count = tools.len();
        ensure!(count <= MAX_TOOLS, "it has {count} tools; choose up to {MAX_TOOLS} with `tools`");
        Ok(tools)
    }
}

#[async_trait]
impl Plugin for McpPlugin {
    fn id(&self) -> &str {
        &self.id
    }

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        let name = self.name();
        names::check_server_name(name)?;
        let start_timeout = self.start_timeout.map_or(START_TIMEOUT, Duration::from);
        let call_timeout = self.call_timeout.map_or(CALL_TIMEOUT, Duration::from);
        let (connection, tools) =
            Connection::start(plugin.scope(), name, &self.command(&plugin), start_timeout).await?;
        let tools = self.select(tools).with_context(|| format!("the MCP server {name:?}"))?;
        let connection = Arc::new(connection);
        for tool in tools {
            let mut schema = (*tool.input_schema).clone();
            schema.insert("type".into(), json!("object"));
            schema.entry("properties").or_insert_with(|| json!({}));
            let description = tool.description.as_deref().or(tool.title.as_deref());
            let spec = ToolSpec::new(
                names::tool_name(name, &tool.name, |name| plugin.earlier_tool(name).is_some()),
                clip(description.unwrap_or(&tool.name), MAX_DESCRIPTION_CHARS),
                schema.into(),
            );
            let (connection, tool) = (connection.clone(), tool.name);
            plugin.tool(Tool::from_spec(spec, async move |call, input| {
                let result = connection.call(call.scope(), &tool, input, call_timeout).await?;
                Ok(results::convert(result))
            }))?;
        }
        Ok(())
    }
}

/// Leaves out the arguments and the environment, which may hold secrets.
impl std::fmt::Debug for McpPlugin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("McpPlugin").field("id", &self.id).finish_non_exhaustive()
    }
}
