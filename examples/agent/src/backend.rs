//! What answers the prompt: a script, a model, or Claude Code.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{ArgGroup, Args};
use scopetree_claude::ClaudeCode;
use scopetree_host::{Agent, Backend, parse_duration};
use scopetree_llm::Llm;

use crate::app::App;
use crate::cli::at_least_one;
use crate::exit::Failure;
use crate::script::{Script, ScriptModel};

#[derive(Debug, Args)]
#[command(next_help_heading = "Backend (choose one)")]
#[command(group(ArgGroup::new("backend").required(true).args(["script", "model", "claude"])))]
pub(crate) struct BackendArgs {
    /// A scripted model, which needs no key. Its tools and jobs are real
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
    /// A provider's model, such as anthropic::NAME or openai::NAME
    #[arg(long, value_name = "PROVIDER::NAME")]
    model: Option<String>,
    /// Where --model is served, such as http://127.0.0.1:8080/v1/
    #[arg(long, value_name = "URL", conflicts_with_all = ["script", "claude"])]
    base_url: Option<String>,
    /// The limit of each reply of --model [default: the model's own]
    #[arg(long, value_name = "N", value_parser = at_least_one, conflicts_with_all = ["script", "claude"])]
    max_tokens: Option<NonZeroU32>,
    /// How long --model may send nothing before the call fails [default: 5m]
    #[arg(long, value_name = "D", value_parser = parse_duration, conflicts_with_all = ["script", "claude"])]
    stall_timeout: Option<Duration>,
    /// Claude Code's program
    #[arg(long, value_name = "PATH")]
    claude: Option<PathBuf>,
    /// Arguments for the --claude program
    #[arg(last = true, value_name = "CLAUDE_ARGS")]
    claude_args: Vec<OsString>,
}

/// A backend whose flags, files and keys have been checked. Nothing has started yet.
pub(crate) enum Choice {
    Script(Script),
    Ready(Arc<dyn Backend>),
}

impl BackendArgs {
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

    pub(crate) async fn choose(&self) -> Result<Choice, Failure> {
        if let Some(path) = &self.script {
            return Ok(Choice::Script(Script::load(path).await?));
        }
        let backend = match (&self.model, &self.claude) {
            (Some(model), _) => self.model(model)?,
            (_, Some(program)) => Arc::new(ClaudeCode::new(program).args(&self.claude_args)),
            (None, None) => return Err(Failure::usage("pass --script, --model or --claude")),
        };
        Ok(Choice::Ready(backend))
    }

    fn model(&self, model: &str) -> Result<Arc<dyn Backend>, Failure> {
        let mut llm = Llm::builder(model);
        if let Some(url) = &self.base_url {
            llm = llm.base_url(url);
        }
        if let Some(tokens) = self.max_tokens {
            llm = llm.max_tokens(tokens.get());
        }
        if let Some(timeout) = self.stall_timeout {
            if timeout.is_zero() {
                return Err(Failure::usage("--stall-timeout must be more than 0"));
            }
            llm = llm.stall_timeout(timeout);
        }
        Ok(Arc::new(Agent::new(llm.build().map_err(Failure::usage)?)))
    }
}

impl Choice {
    /// Whether its calls need no approval, since the user wrote each of them.
    pub(crate) fn is_trusted(&self) -> bool {
        matches!(self, Self::Script(_))
    }

    pub(crate) fn default_prompt(&self) -> Option<&str> {
        match self {
            Self::Script(script) => script.prompt(),
            Self::Ready(_) => None,
        }
    }

    pub(crate) fn into_backend(self, app: &App) -> Arc<dyn Backend> {
        match self {
            Self::Script(script) => {
                Arc::new(Agent::new(ScriptModel::new(script, app.plugins.clone())))
            }
            Self::Ready(backend) => backend,
        }
    }
}
