//! Finding a named agent: among the host's, and then among those that plugins have registered.

use super::Location;
use crate::base::{Error, nearest, shorten};
use crate::plugin::{Demand, Registry};
use crate::session::{AgentSpec, Roster};

impl Location {
    /// Every agent, as the plugins are now.
    pub(crate) fn agents(&self) -> Vec<AgentSpec> {
        self.agents_with(&self.gate().registry())
    }

    /// The agent called `name`, with the backend for its model. It waits for a rebuild that may
    /// change either.
    pub(crate) async fn agent(&self, name: &str) -> Result<AgentSpec, Error> {
        let find =
            |plugins: &Registry| self.agents_with(plugins).into_iter().find(|it| it.name == name);
        let demand = |plugins: &Registry| {
            let agent = find(plugins);
            let model = agent.as_ref().and_then(|it| it.model.as_ref()).map(|it| plugins.model(it));
            let owners = plugins.agents.iter().filter(|it| it.0 == name).map(|it| &it.1.owner);
            let owners = owners.chain(model.flatten().map(|model| &model.code.owner));
            Demand::default()
                .awaits(owners)
                .awaits_all_if(agent.is_none() || matches!(model, Some(None)))
        };
        let plugins = self.gate().look(demand).await;
        let mut agent = find(&plugins).ok_or_else(|| unknown(name, &self.agents_with(&plugins)))?;
        if let Some(model) = &agent.model {
            let missing = || {
                Error::invalid(format!(
                    "agent {name:?} needs the model {model:?}, which no plugin has"
                ))
            };
            agent.backend = Some(plugins.model(model).ok_or_else(missing)?.backend.clone());
        }
        Ok(agent)
    }

    fn agents_with(&self, plugins: &Registry) -> Vec<AgentSpec> {
        let mut agents =
            self.env().services.get::<Roster>().map(|it| it.0.clone()).unwrap_or_default();
        for agent in plugins.agents.iter().rev().filter_map(|(_, agent)| agent.get()) {
            if agents.iter().all(|known| known.name != agent.name) {
                agents.push(AgentSpec::clone(&agent));
            }
        }
        agents
    }
}

fn unknown(name: &str, agents: &[AgentSpec]) -> Error {
    let names: Vec<_> = agents.iter().map(|agent| agent.name.as_str()).collect();
    let hint = match nearest(name, names.iter().copied()) {
        Some(near) => format!("did you mean {near:?}?"),
        None if names.is_empty() => "no agents are defined".to_owned(),
        None => format!("the agents are {}", names.join(", ")),
    };
    Error::invalid(format!("there is no agent {:?}; {hint}", shorten(name, 64)))
}
