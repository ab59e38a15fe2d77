//! The config's agents, on the models that they name.

use scopetree_host::{Agent, AgentSpec, Backend, Link, async_trait};

use super::BackendArgs;
use crate::config::Settings;
use crate::exit::Failure;

/// An agent whose model cannot be set up, as for lack of a key. Only using it is an error.
struct Unusable(String);

#[async_trait]
impl Backend for Unusable {
    async fn run(&self, _: Link) -> anyhow::Result<()> {
        anyhow::bail!("{}", self.0)
    }
}

impl BackendArgs {
    /// The agents for the host. A script plays every one of them, whatever model it names.
    pub(crate) fn agents(&self, settings: &Settings) -> Result<Vec<AgentSpec>, Failure> {
        let mut agents = Vec::new();
        for (name, mut spec, model) in settings.agents.iter() {
            let is_chosen = self.agent.as_deref() == Some(name);
            if let Some(system) = self.system.as_ref().filter(|_| is_chosen) {
                spec = spec.system(system);
            }
            agents.push(
                match model.filter(|_| !self.is_trusted()).map(|it| self.on_model(it, settings)) {
                    None => spec,
                    Some(Ok(backend)) => spec.backend(backend),
                    Some(Err(why)) if is_chosen => return Err(Failure::usage(why)),
                    Some(Err(why)) => {
                        spec.backend(Unusable(format!("agent {name:?} cannot run: {why}")))
                    }
                },
            );
        }
        Ok(agents)
    }

    /// The model that `--agent` names, for a run that has no other.
    pub(super) fn model_of_agent<'a>(&self, settings: &'a Settings) -> Option<&'a str> {
        settings.agents.iter().find(|(name, ..)| self.agent.as_deref() == Some(name))?.2
    }

    /// The run's base URL serves only the models of the run's provider, so no key goes astray.
    fn on_model(&self, model: &str, settings: &Settings) -> Result<Agent, String> {
        let (main, configured_url) = match &self.model {
            Some(main) => (Some(main.as_str()), None),
            None => (
                settings.model.as_deref().or(self.model_of_agent(settings)),
                settings.base_url.as_deref(),
            ),
        };
        let is_alike = main.is_some_and(|main| provider(main) == provider(model));
        let mut llm = settings.models.builder(model, configured_url.filter(|_| is_alike));
        if is_alike {
            llm = self.tuned(llm, self.model_of_agent(settings) == Some(model));
        }
        llm.build().map(Agent::new).map_err(|error| error.to_string())
    }
}

/// OpenAI's two formats share their key and their URL.
fn provider(model: &str) -> String {
    model.split([':', '-']).next().unwrap_or_default().trim().to_ascii_lowercase()
}
