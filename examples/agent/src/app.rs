//! A host with one location, whose plugins follow the config file.

use std::path::PathBuf;

use scopetree::Scope;
use scopetree_host::{AgentSpec, Host, Location, PluginEntry, Rebuild, SessionId};

use crate::config::{self, Config, ConfigFile, Plugins, Settings};
use crate::context::Context;
use crate::exit::Failure;

/// What a subcommand adds to the common flags.
#[derive(Debug, Default)]
pub(crate) struct Setup {
    /// Tools that need no approval. The config's `deny` still holds.
    pub(crate) allow: Vec<String>,
    /// Without `--cwd`, work in this stored session's directory.
    pub(crate) resume: Option<SessionId>,
    /// For a client that knows its own project.
    pub(crate) without_project: bool,
}

impl Setup {
    /// For a caller that is trusted, or has permission checks of its own.
    pub(crate) fn allow_all() -> Self {
        Self { allow: vec!["all".into()], ..Self::default() }
    }

    pub(crate) async fn load(self, context: &Context) -> Result<Loaded, Failure> {
        let catalogue = context.catalogue.clone();
        let catalogue = if self.without_project { catalogue.disable("project") } else { catalogue };
        let file = ConfigFile::find(context.common.config.as_deref(), self.allow, catalogue)?;
        let (text, config) = file.load().await?;
        Ok(Loaded {
            file,
            text,
            config,
            agents: Vec::new(),
            resume: self.resume,
            added: Vec::new(),
        })
    }
}

/// A setup whose config has been read. Nothing has started yet.
pub(crate) struct Loaded {
    file: ConfigFile,
    text: String,
    pub(crate) config: Config,
    /// The config's agents, for a command that has a backend to run them on.
    pub(crate) agents: Vec<AgentSpec>,
    resume: Option<SessionId>,
    added: Vec<PluginEntry>,
}

impl Loaded {
    /// The same setup with the config as it is now, and `added` after its plugins.
    pub(crate) async fn again(&self, added: Vec<PluginEntry>) -> Result<Self, Failure> {
        let (text, config) = self.file.reload(&self.text).await?;
        let (agents, resume) = (self.agents.clone(), self.resume.clone());
        Ok(Self { file: self.file.clone(), text, config, agents, resume, added })
    }
}

pub(crate) struct App {
    pub(crate) host: Host,
    pub(crate) location: Location,
    /// As the config file was at the start.
    pub(crate) settings: Settings,
    pub(crate) plugins: Plugins,
    pub(crate) first_activation: Rebuild,
    watcher: Scope,
}

impl App {
    /// Reads the config, opens the host, activates the plugins and starts to watch the config.
    pub(crate) async fn open(context: &Context, setup: Setup) -> Result<Self, Failure> {
        let open = async { Self::start(context, setup.load(context).await?).await };
        context.signals.or_stop(open).await?
    }

    /// Like [`open`](Self::open), for a caller that needs the config first.
    pub(crate) async fn start(context: &Context, loaded: Loaded) -> Result<Self, Failure> {
        let Loaded { file, text, config, agents, resume, added } = loaded;
        // Older than the host, so that it still answers while the host closes.
        let control = context.scope.child("control");
        let host = context.open_host(&config.settings.store, agents).await?;
        if let Err(error) = scopetree_control::serve(&control, host.clone(), &context.state_dir()?)
        {
            tracing::warn!("`tree` and `jobs stop` cannot reach this host: {error}");
        }
        let cwd = match (&context.common.cwd, &resume) {
            (Some(cwd), _) => cwd.clone(),
            (None, Some(session)) => directory_of(context, &host, session).await?,
            (None, None) => ".".into(),
        };
        let location = host.location_async(cwd).await?;
        let plugins = Plugins::new(location.clone()).adding(added);
        let first_activation = plugins.apply(config.plugins).await?;
        settle_dead_jobs(&location).await;

        let (watcher, watched) = (context.scope.child("config"), plugins.clone());
        watcher.fork("watch", async move |_| config::watch(file, text, watched).await);
        Ok(Self { host, location, settings: config.settings, plugins, first_activation, watcher })
    }

    /// Stops everything, and waits until no process is left and every ending is stored.
    pub(crate) async fn close(&self) -> Result<(), Failure> {
        self.watcher.request_close();
        Ok(self.host.close().await?)
    }
}

/// Ends what killed hosts have left in this directory. A failure here must not stop new work.
async fn settle_dead_jobs(location: &Location) {
    let lost = location.settle_dead_jobs().await;
    let lost = lost.inspect_err(|error| tracing::warn!("cannot look for dead jobs: {error}"));
    for job in lost.iter().flatten().filter(|job| !job.survivors.is_empty()) {
        tracing::warn!("{} died with its host, and left {}", job.job, job.survivors.join(", "));
    }
}

async fn directory_of(context: &Context, host: &Host, id: &SessionId) -> Result<PathBuf, Failure> {
    let state = context.state_dir()?;
    let unknown = || Failure::usage(format!("there is no session {id} in {}", state.display()));
    Ok(host.store().session(id).await?.ok_or_else(unknown)?.cwd)
}
