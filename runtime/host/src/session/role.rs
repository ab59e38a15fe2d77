//! Who a session is: its agent, the tools that it may use, its budget and its metadata.

use std::sync::Arc;

use serde_json::Value;

use super::{AgentSpec, Origin, Session, SessionOptions};
use crate::base::{Error, ErrorCode, SessionId, contain, shorten};
use crate::data::{Budget, Offer, weight_of};
use crate::location::Location;
use crate::state::State;
use crate::store::ValueQuery;
use crate::store::own_values::{Ancestor, Profile, total_usage};

const METADATA_BYTES: usize = 64 << 10;

/// Settled before a session opens.
#[derive(Clone, Default)]
pub(crate) struct Role {
    pub(super) profile: Profile,
    pub(super) agent: Option<AgentSpec>,
    /// The agents of the sessions above it, whose tool lists bind it too.
    superiors: Vec<AgentSpec>,
}

impl Role {
    /// Works out the role of a session that is to be opened, and completes `options` from it.
    pub(super) async fn cast(
        location: &Location,
        origin: &Origin,
        options: &mut SessionOptions,
    ) -> Result<Self, Error> {
        let env = location.env();
        let created_ms = Some(env.clock.now_ms());
        let mut profile = match origin {
            Origin::Inspected(_) => return Ok(Self::default()),
            Origin::Subagent { role, .. } => return Ok(Self::clone(role)),
            Origin::New => Profile { created_ms, ..Profile::default() },
            Origin::Fork(fork) => {
                let Profile { agent, budget, metadata, title, .. } = env.profile(&fork.of).await?;
                let forked_from = Some(fork.of.clone());
                Profile {
                    agent,
                    budget,
                    metadata,
                    title,
                    created_ms,
                    forked_from,
                    ..Profile::default()
                }
            }
            Origin::Stored(lineage) => {
                let profile = env.profile(&lineage.id).await?;
                refuse_another_agent(&lineage.id, &profile, options)?;
                profile
            }
        };
        options.check_store(env)?;
        profile.approvals_by_id = options.approvals_by_id;
        profile.agent = options.agent.take().or(profile.agent);
        profile.budget = options.budget.take().unwrap_or_default().or(profile.budget);
        profile.metadata = options.metadata.take().map_or(Ok(profile.metadata), bounded)?;

        let mut role = Self { profile, ..Self::default() };
        for name in role.profile.ancestors.iter().filter_map(|ancestor| ancestor.agent.as_ref()) {
            role.superiors.push(location.agent(name).await?);
        }
        if let Some(name) = &role.profile.agent {
            let agent = location.agent(name).await?;
            options.backend = agent.backend.clone().or(options.backend.take());
            options.max_turns = options.max_turns.or(agent.max_turns);
            role.agent = Some(agent);
        }
        check_budget(role.budget(), options)?;
        Ok(role)
    }

    /// The role of a new subagent of `parent`: the agent called `name`, or else the parent's own.
    pub(super) async fn under(parent: &Session, name: Option<&str>) -> Result<Self, Error> {
        let (own, location) = (&parent.0.role, parent.location());
        let agent = match name {
            Some(name) => Some(location.agent(name).await?),
            None => own.agent.clone(),
        };
        let mut ancestors = own.profile.ancestors.clone();
        ancestors.push(Ancestor { session: parent.id().clone(), agent: own.profile.agent.clone() });
        let profile = Profile {
            agent: agent.as_ref().map(|agent| agent.name.clone()),
            ancestors,
            cwd: own.profile.cwd.clone(),
            metadata: parent.metadata(),
            created_ms: Some(parent.env().clock.now_ms()),
            ..Profile::default()
        };
        let superiors = own.superiors.iter().chain(&own.agent).cloned().collect();
        Ok(Self { profile, agent, superiors })
    }

    pub(super) fn budget_of_agent(&self) -> Budget {
        self.agent.as_ref().map(|agent| agent.budget).unwrap_or_default()
    }

    pub(super) fn budget(&self) -> Budget {
        self.profile.budget.or(self.budget_of_agent())
    }

    /// The nearest agent whose list lacks `tool`.
    fn barring(&self, tool: &str) -> Option<&AgentSpec> {
        self.agent.iter().chain(self.superiors.iter().rev()).find(|agent| !agent.allows(tool))
    }
}

impl Session {
    /// The name of its [agent](AgentSpec). A subagent that was given none has its parent's.
    pub fn agent(&self) -> Option<&str> {
        self.0.role.profile.agent.as_deref()
    }

    /// How its agent's system prompt starts, if that has one of its own.
    pub fn system_prompt(&self) -> Option<&str> {
        self.0.role.agent.as_ref()?.system.as_deref()
    }

    /// Whether the [tool lists](AgentSpec::tools) of this session's agent and of the agents above
    /// it all allow `tool`.
    pub fn may_call(&self, tool: &str) -> bool {
        self.0.role.barring(tool).is_none()
    }

    /// Whether this session's agent, or an agent above it, has a [tool list](AgentSpec::tools).
    pub fn has_tool_list(&self) -> bool {
        let Role { agent, superiors, .. } = &self.0.role;
        agent.iter().chain(superiors).any(|agent| agent.tools.is_some())
    }

    /// Its location's [offer](Location::offer), with only the tools that it may call. The
    /// instructions also name the agents that it can start, and a directory of its own.
    pub async fn offer(&self) -> Offer {
        Arc::unwrap_or_clone(self.shared_offer().await)
    }

    /// Like [`offer`](Self::offer), but spares a backend a copy of every schema at each model call.
    pub async fn shared_offer(&self) -> Arc<Offer> {
        let mut offer = self.location().shared_offer().await;
        if self.has_tool_list() {
            offer = offer.with_only(|name| self.may_call(name));
        }
        if offer.tools.iter().any(|tool| tool.name == "subagent") {
            let describe = |it: &AgentSpec| format!("\n- {}: {}", it.name, it.description);
            let listed: String = self.location().agents().iter().map(describe).collect();
            if !listed.is_empty() {
                let heading = "The subagent tool takes these names as `agent`:";
                Arc::make_mut(&mut offer).instructions.push(format!("{heading}{listed}"));
            }
        }
        if let Some(cwd) = &self.0.role.profile.cwd {
            let own = format!("Your own working directory is {cwd:?}.");
            Arc::make_mut(&mut offer).instructions.push(own);
        }
        offer
    }

    /// The budget in force: the session's own limits, and its agent's for any that it does not set.
    pub fn budget(&self) -> Budget {
        self.state().read(State::budget)
    }

    /// Replaces the session's own budget, for example to let it continue after the old one is
    /// spent.
    ///
    /// The budget is stored before this returns. If that takes longer than the store deadline, this
    /// returns an error and the host keeps trying.
    pub async fn set_budget(&self, budget: Budget) -> Result<(), Error> {
        check_budget(budget, self.options())?;
        self.change_profile("a budget", |state| state.set_budget(budget)).await
    }

    /// The embedder's data, or null. A subagent starts with its parent's.
    pub fn metadata(&self) -> Value {
        self.state().read(|state| state.profile().metadata.clone())
    }

    /// Replaces its metadata, of at most 64 KiB, and stores that like a [budget](Self::set_budget).
    pub async fn set_metadata(&self, metadata: Value) -> Result<(), Error> {
        let metadata = bounded(metadata)?;
        self.change_profile("a session's metadata", |state| state.set_metadata(metadata)).await
    }

    /// A subagent that is resumed alone still spends its ancestors' budgets.
    pub(super) async fn load_budgets_of_ancestors(&self) -> Result<(), Error> {
        let (env, role) = (self.env(), &self.0.role);
        for Ancestor { session, agent } in &role.profile.ancestors {
            let profile = env.profile(session).await?;
            let agent = role.superiors.iter().find(|it| Some(&it.name) == agent.as_ref());
            let budget = profile.budget.or(agent.map(|it| it.budget).unwrap_or_default());
            check_budget(budget, self.options())?;
            let usage = env.values(&ValueQuery::Prefix(profile.usage_key(session))).await?;
            let spent = total_usage(&usage)?;
            self.state().update(|state| state.bind_by_ancestor(budget, spent));
        }
        Ok(())
    }

    pub(crate) fn permit(&self, tool: &str) -> Result<(), Error> {
        let Some(agent) = self.0.role.barring(tool) else { return Ok(()) };
        let message =
            format!("{:?} is not among the tools of agent {:?}", shorten(tool, 64), agent.name);
        Err(Error::new(ErrorCode::Denied, message))
    }

    async fn change_profile(
        &self,
        what: &str,
        change: impl FnOnce(&mut State),
    ) -> Result<(), Error> {
        self.env().require_values(what)?;
        self.store_once().await?;
        self.state().update(|state| state.refuse_unless_saving().map(|()| change(state)))?;
        self.core().save().await
    }
}

/// Refuses a budget that is malformed, or that the backend in `options` cannot be held to.
pub(super) fn check_budget(budget: Budget, options: &SessionOptions) -> Result<(), Error> {
    budget.validate()?;
    let lacks_price = || options.backend.as_ref().is_some_and(|backend| backend.lacks_price());
    budget.check_price(contain("`Backend::lacks_price`", lacks_price).unwrap_or(true))
}

fn bounded(metadata: Value) -> Result<Value, Error> {
    if weight_of(&metadata) > METADATA_BYTES {
        return Err(Error::limit("bytes of metadata", METADATA_BYTES, "store a key to the rest"));
    }
    Ok(metadata)
}

fn refuse_another_agent(
    id: &SessionId,
    stored: &Profile,
    options: &SessionOptions,
) -> Result<(), Error> {
    match (&stored.agent, &options.agent) {
        (Some(stored), Some(asked)) if stored != asked => Err(Error::invalid(format!(
            "session {id} belongs to agent {stored:?}, not to {:?}",
            shorten(asked, 64)
        ))),
        _ => Ok(()),
    }
}
