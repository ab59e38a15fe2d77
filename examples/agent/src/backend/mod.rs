//! What answers the prompt: a script, a model, or Claude Code.

mod agents;

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::{ArgGroup, Args};
use scopetree::Scope;
use scopetree_claude::ClaudeCode;
use scopetree_host::{Agent, Backend, parse_duration};
use scopetree_llm::{Llm, LlmBuilder};

use crate::app::App;
use crate::cli::at_least_one;
use crate::config::{Config, PluginList, Settings};
use crate::exit::Failure;
use crate::script::{Script, ScriptModel};
use crate::text::one_line;

#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Backend (choose one)")]
#[command(group(ArgGroup::new("backend").args(["script", "model", "claude"])))]
pub(crate) struct BackendArgs {
    /// A scripted model, which needs no key. Its tools and jobs are real
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
    /// A provider's model: anthropic::NAME, openai::NAME or openai-responses::NAME [default: the config's]
    #[arg(long, value_name = "PROVIDER::NAME")]
    model: Option<String>,
    /// Where --model is served, such as http://127.0.0.1:8080/v1/
    #[arg(long, value_name = "URL", conflicts_with_all = ["script", "claude"])]
    base_url: Option<String>,
    /// The limit of each reply of --model [default: the model's own]
    #[arg(long, value_name = "N", value_parser = at_least_one, conflicts_with_all = ["script", "claude"])]
    max_tokens: Option<NonZeroU32>,
    /// The context size of --model in tokens, where it is not known or should be smaller
    #[arg(long, value_name = "N", value_parser = at_least_one, conflicts_with_all = ["script", "claude"])]
    context: Option<NonZeroU32>,
    /// Answer as this agent of the config. If it names a model, that comes before any other
    #[arg(long, value_name = "NAME")]
    pub(crate) agent: Option<String>,
    /// The start of the system prompt of --model
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["script", "claude"])]
    system: Option<String>,
    /// How long --model may send nothing before the call fails [default: 5m]
    #[arg(long, value_name = "D", value_parser = parse_duration, conflicts_with_all = ["script", "claude"])]
    stall_timeout: Option<Duration>,
    /// Claude Code's program
    #[arg(long, value_name = "PATH")]
    claude: Option<PathBuf>,
    /// Offer --claude this host's tools too. Their jobs hold the answer
    #[arg(long, requires = "claude", conflicts_with_all = ["script", "model"])]
    share_tools: bool,
    /// Arguments for the --claude program
    #[arg(last = true, value_name = "CLAUDE_ARGS")]
    claude_args: Vec<OsString>,
    #[arg(skip)]
    demo: bool,
}

/// A backend whose flags, files and keys have been checked. Nothing has started yet.
#[derive(Clone)]
pub(crate) enum Choice {
    Script(Arc<Script>),
    Model(Arc<Agent>, Llm),
    Claude(Arc<ClaudeCode>),
}

impl BackendArgs {
    /// The script that is built into the program.
    pub(crate) fn demo() -> Self {
        Self { demo: true, ..Self::default() }
    }

    /// Without `--claude`, `--` only ends the flags, so that a prompt can start with a hyphen.
    pub(crate) fn prompt(&self, given: Option<String>) -> Result<Option<String>, Failure> {
        if self.claude.is_some() || self.claude_args.is_empty() {
            return Ok(given);
        }
        match (given, &self.claude_args[..]) {
            (None, [prompt]) => match prompt.to_str() {
                Some(prompt) => Ok(Some(prompt.to_owned())),
                None => Err(Failure::usage("the prompt is not UTF-8")),
            },
            _ => Err(Failure::usage("without --claude, only the one prompt can follow --")),
        }
    }

    /// Whether its calls need no approval, since the user wrote each of them.
    pub(crate) fn is_trusted(&self) -> bool {
        self.script.is_some() || self.demo
    }

    pub(crate) async fn choose(&self, config: &Config) -> Result<Choice, Failure> {
        let Settings { models, base_url, .. } = &config.settings;
        let names: Vec<_> = config.settings.agents.iter().map(|(name, ..)| name).collect();
        if let Some(name) = self.agent.as_deref().filter(|name| !names.contains(name)) {
            let known = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
            let name = one_line(name, 64);
            return Err(Failure::usage(format!(
                "there is no agent {name:?}; the config has {known}"
            )));
        }
        if let Some(path) = &self.script {
            return Ok(Choice::Script(Script::load(path, &config.catalogue).await?.into()));
        }
        if self.demo {
            return Ok(Choice::Script(Script::demo(&config.catalogue)?.into()));
        }
        let configured = config.settings.model.as_deref().or(self.model_of_agent(&config.settings));
        let choice = match (&self.claude, &self.model, configured) {
            (Some(program), ..) => self.claude(program, &config.plugins),
            (_, Some(model), _) => self.agent(models.builder(model, None), None)?,
            (_, _, Some(model)) => {
                let llm = models.builder(model, base_url.as_deref());
                self.agent(llm, config.settings.system.as_ref())?
            }
            (None, None, None) => {
                let advice = "pass --script, --model or --claude, or set `model` in the config";
                return Err(Failure::usage(advice));
            }
        };
        if self.claude.is_none() && config.plugins.has_only_permissions() {
            tracing::warn!(
                "the config's list of plugins has no tools; `extend = true` keeps the defaults"
            );
        }
        Ok(choice)
    }

    /// In its bare mode Claude Code calls no hooks, so it is told the denied tools itself.
    fn claude(&self, program: &Path, plugins: &PluginList) -> Choice {
        let permissions = &plugins.permissions;
        let mut claude = ClaudeCode::new(program).args(&self.claude_args);
        if permissions.denied_names().next().is_some() {
            claude = claude.disallowed_tools(permissions.denied_names());
        }
        if self.share_tools {
            claude = claude.share_tools();
        }
        if !permissions.denies_by_prefix() && !plugins.has_other_guards() {
            claude = claude.allow_bare_mode();
        }
        Choice::Claude(claude.into())
    }

    fn agent(&self, llm: LlmBuilder, system: Option<&String>) -> Result<Choice, Failure> {
        if self.stall_timeout.is_some_and(|timeout| timeout.is_zero()) {
            return Err(Failure::usage("--stall-timeout must be more than 0"));
        }
        let llm = self.tuned(llm, true).build().map_err(Failure::usage)?;
        let mut agent = Agent::new(llm.clone());
        if let Some(system) = self.system.as_ref().or(system) {
            agent = agent.system(system);
        }
        Ok(Choice::Model(agent.into(), llm))
    }

    /// Applies the flags. Those about sizes are meant only for the model that answers the prompt.
    fn tuned(&self, mut llm: LlmBuilder, answers_prompt: bool) -> LlmBuilder {
        if let Some(url) = &self.base_url {
            llm = llm.base_url(url);
        }
        if let Some(tokens) = self.max_tokens.filter(|_| answers_prompt) {
            llm = llm.max_tokens(tokens.get());
        }
        if let Some(tokens) = self.context.filter(|_| answers_prompt) {
            llm = llm.context_size(tokens.get().into());
        }
        if let Some(timeout) = self.stall_timeout {
            llm = llm.stall_timeout(timeout);
        }
        llm
    }
}

impl Choice {
    pub(crate) fn default_prompt(&self) -> Option<&str> {
        match self {
            Self::Script(script) => script.prompt(),
            Self::Model(..) | Self::Claude(_) => None,
        }
    }

    /// Has a model read its catalogue, which its first call would otherwise wait for.
    pub(crate) fn warm_up(&self, scope: &Scope) {
        if let Self::Model(_, llm) = self.clone() {
            scope.fork("catalogue", async move |_| Ok(llm.price()));
        }
    }

    pub(crate) fn into_backend(self, app: &App) -> Arc<dyn Backend> {
        match self {
            Self::Script(script) => {
                Arc::new(Agent::new(ScriptModel::new(script, app.plugins.clone())))
            }
            Self::Model(agent, _) => agent,
            Self::Claude(claude) => claude,
        }
    }
}
