//! A plugin's handle, and what it keeps of one run. Hooks are in `hooks.rs`, tools in `tools.rs`.

use std::any::Any;
use std::fmt::Display;
use std::sync::Arc;

use parking_lot::Mutex;
use scopetree::{Layer, Scope, Services};

use super::dispose::dispose;
use super::sessions::SessionHooks;
use super::{ListedModel, Needs, Owned, Owner, PluginEntry, Registry};
use crate::backend::Backend;
use crate::base::{Error, ErrorCode};
use crate::data::PluginMessage;
use crate::job::JobSpec;
use crate::location::Location;
use crate::session::{AgentSpec, Runner, Session};
use crate::tool::Tool;

/// One run of a plugin: where it registers things, and the scope that they end with.
///
/// Registrations take effect together once `activate` has returned, and are refused after that.
/// Only [`set_tools`](Self::set_tools) can change them later.
#[derive(Clone)]
pub struct Activation(Arc<Inner>);

struct Inner {
    owner: Arc<Owner>,
    scope: Scope,
    location: Location,
    draft: Mutex<Draft>,
    death: Mutex<Option<Death>>,
}

pub(super) struct Draft {
    /// What the earlier plugins have registered. `None` once `activate` has returned.
    pub(super) earlier: Option<Arc<Registry>>,
    pub(super) registry: Registry,
    /// What it has declared, and the tools that it has asked for.
    pub(super) needs: Needs,
    pub(super) sessions: SessionHooks,
    pub(super) values: Values,
    owner: Arc<Owner>,
}

/// Everything of the plugin's that has a destructor.
#[derive(Default)]
pub(super) struct Values {
    pub(super) tools: Vec<Arc<Tool>>,
    code: Vec<Box<dyn Any + Send>>,
    visible_services: Services,
    own_services: Services,
}

impl Drop for Values {
    fn drop(&mut self) {
        self.tools.drain(..).for_each(dispose);
        self.code.drain(..).for_each(dispose);
        dispose(std::mem::take(&mut self.visible_services));
        dispose(std::mem::take(&mut self.own_services));
    }
}

impl Draft {
    /// Keeps `code` alive until the plugin closes.
    pub(super) fn keep<T: ?Sized + Send + Sync + 'static>(&mut self, code: Arc<T>) -> Owned<T> {
        let owned = Owned::new(&self.owner, &code);
        self.values.code.push(Box::new(code));
        owned
    }
}

pub(super) struct Death {
    pub(super) why: String,
    /// Whether the plugin has said so itself. Otherwise one of its fibers has failed.
    pub(super) is_declared: bool,
}

impl Activation {
    /// `earlier` are the running plugins before it in the list.
    pub(super) fn new(
        entry: &PluginEntry,
        scope: Scope,
        location: &Location,
        earlier: &[Activation],
    ) -> Self {
        let owner = Owner::new(&entry.id, location.env().deadlines.hook);
        let needs = entry.needs.clone().unwrap_or_else(Needs::any_service);
        let (mut registry, mut values) = (Registry::default(), Values::default());
        for plugin in earlier {
            plugin.registered(|own| registry.extend(own));
            if needs.are_served_by(plugin) {
                values.visible_services = values.visible_services.merge(&plugin.own_services());
            }
        }
        let draft = Mutex::new(Draft {
            earlier: Some(Arc::new(registry)),
            registry: Registry::default(),
            needs,
            sessions: SessionHooks::default(),
            values,
            owner: owner.clone(),
        });
        let location = location.clone();
        let this = Self(Arc::new(Inner { owner, scope, location, draft, death: Mutex::default() }));
        this.tie_to_scope();
        this
    }

    fn tie_to_scope(&self) {
        let (watched, closed) = (self.clone(), self.clone());
        self.scope().on_fiber_failure(move |cause| {
            watched.die(format!("one of its fibers failed: {}", cause.summary()), false);
        });
        // Registered first, so it runs last. It also frees a tool that has captured this handle.
        let _ = self.scope().defer(async move |_| {
            if !closed.owner().cut_off.is_cancelled() {
                closed.fail("it closed its own scope");
            }
            let values = closed.with_draft(|draft| {
                draft.earlier = None;
                std::mem::take(&mut draft.values)
            });
            closed.location().env().blocking.run(move || drop(values)).await;
            Ok(())
        });
    }

    /// The scope for the plugin's resources and fibers. It closes when the plugin does.
    ///
    /// If a fiber whose handle was dropped fails here, the plugin is listed as failed. It is then
    /// restarted if it has a [backoff](super::Plugin::backoff), and otherwise left running.
    pub fn scope(&self) -> &Scope {
        &self.0.scope
    }

    /// The location that the plugin serves.
    pub fn location(&self) -> &Location {
        &self.0.location
    }

    /// The services of earlier plugins, and those that this one has provided.
    pub fn services(&self) -> Services {
        self.with_draft(|draft| draft.values.visible_services.clone())
    }

    /// Offers a service to later plugins, which close before this one does.
    pub fn provide<T: ?Sized + Send + Sync + 'static>(&self, service: Arc<T>) -> Result<(), Error> {
        self.provide_all(&Services::new().with(service))
    }

    /// Builds `layer` in the plugin's scope, on the services so far, and offers what it provides.
    pub async fn provide_layer(&self, layer: &Layer) -> Result<(), Error> {
        let base = self.register(|draft| Ok(draft.values.visible_services.clone()))?;
        self.provide_all(&layer.build_on(self.scope(), &base).await?.difference(&base))
    }

    fn provide_all(&self, added: &Services) -> Result<(), Error> {
        // A service that this replaces is dropped outside the lock.
        let _replaced = self.register(|draft| {
            let Values { visible_services, own_services, .. } = &mut draft.values;
            Ok([visible_services, own_services].map(|old| std::mem::replace(old, old.merge(added))))
        })?;
        Ok(())
    }

    /// Lets the host reopen and recover the jobs that name this runner.
    pub fn runner(&self, name: impl Into<String>, runner: impl Runner) -> Result<(), Error> {
        self.register(|draft| {
            let runner = draft.keep::<dyn Runner>(Arc::new(runner));
            draft.registry.runners.push((name.into(), runner));
            Ok(())
        })
    }

    /// Offers a named agent to this location's sessions and subagents.
    ///
    /// An agent of the same name from the host or from a later plugin takes precedence. An open
    /// session keeps the agent that it was opened with, so if what the agent runs on must end with
    /// this plugin, give it a [`model`](AgentSpec::model) rather than a backend.
    pub fn agent(&self, agent: AgentSpec) -> Result<(), Error> {
        agent.validate()?;
        self.register(|draft| {
            let entry = (agent.name.clone(), draft.keep(Arc::new(agent)));
            draft.registry.agents.push(entry);
            Ok(())
        })
    }

    pub(crate) fn register_model(
        &self,
        name: String,
        model: Arc<dyn Any + Send + Sync>,
        backend: Arc<dyn Backend>,
    ) -> Result<(), Error> {
        self.register(|draft| {
            let code = draft.keep(model.clone());
            draft.registry.models.push(ListedModel { name, code, backend });
            Ok(())
        })
    }

    /// Adds a paragraph to the system prompt. A backend reads it from [`Location::offer`].
    pub fn instructions(&self, text: impl Into<String>) -> Result<(), Error> {
        self.register(|draft| {
            draft.registry.instructions.push((self.owner().clone(), text.into()));
            Ok(())
        })
    }

    /// Sends a session's agent a message, which it reads at its next turn or step. The text is
    /// marked as data, not instructions.
    ///
    /// A duplicate of a message that is still waiting is skipped. It is an error if 256 messages
    /// are waiting, or if the plugin or the session is closing.
    pub fn notify(&self, session: &Session, text: &str) -> Result<(), Error> {
        self.send(session, text, false)
    }

    /// Like [`notify`](Self::notify), but starts a turn if none is running. A query does not settle
    /// before that turn, whose model calls count against its limits.
    pub fn wake(&self, session: &Session, text: &str) -> Result<(), Error> {
        self.send(session, text, true)
    }

    fn send(&self, session: &Session, text: &str, starts_turn: bool) -> Result<(), Error> {
        self.refuse_if_closing()?;
        let message = PluginMessage::new(session.id(), &self.owner().id, text);
        session.state().update(|state| state.add_plugin_message(message, starts_turn))
    }

    /// Says that the plugin cannot go on, as when its process has died.
    ///
    /// It is listed as failed and closed, and is restarted if it has a
    /// [backoff](super::Plugin::backoff). Of the other plugins, only those that may use its tools
    /// or services restart. Until it is back, its hooks that guard or redact fail.
    pub fn fail(&self, why: impl Display) {
        self.die(why.to_string(), true);
    }

    fn die(&self, why: String, is_declared: bool) {
        let mut death = self.0.death.lock();
        death.get_or_insert(Death { why, is_declared }).is_declared |= is_declared;
        self.location().plugin_list().ask_for_attention();
    }

    pub(super) fn take_death(&self) -> Option<Death> {
        self.0.death.lock().take()
    }

    pub(super) fn owner(&self) -> &Arc<Owner> {
        &self.0.owner
    }

    pub(super) fn own_services(&self) -> Services {
        self.with_draft(|draft| draft.values.own_services.clone())
    }

    pub(super) fn registered<T>(&self, read: impl FnOnce(&Registry) -> T) -> T {
        self.with_draft(|draft| read(&draft.registry))
    }

    /// Ends the registrations, and forgets them unless the plugin `has_started`. Returns what it
    /// was found to need.
    pub(super) fn seal(&self, has_started: bool) -> Needs {
        self.with_draft(|draft| {
            draft.earlier = None;
            if !has_started {
                // These then count as failing, so a redactor that cannot start lets nothing through.
                let map_notice = std::mem::take(&mut draft.registry.map_notice);
                draft.registry = Registry::default();
                draft.registry.map_notice = map_notice;
            }
            draft.needs.clone()
        })
    }

    pub(super) fn with_draft<T>(&self, change: impl FnOnce(&mut Draft) -> T) -> T {
        change(&mut self.0.draft.lock())
    }

    pub(super) fn register<T>(
        &self,
        add: impl FnOnce(&mut Draft) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut draft = self.0.draft.lock();
        if draft.earlier.is_none() {
            let id = &self.owner().id;
            let message = format!("plugin {id:?} can only register things while `activate` runs");
            return Err(Error::new(ErrorCode::Closed, message));
        }
        add(&mut draft)
    }

    pub(super) fn refuse_if_closing(&self) -> Result<(), Error> {
        if self.scope().is_closing() {
            return Err(Error::closed(format_args!("plugin {:?}", self.owner().id)));
        }
        Ok(())
    }
}

impl std::fmt::Debug for Activation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Activation").field(&self.0.scope.path()).finish()
    }
}

impl JobSpec {
    /// Stops the job before `plugin`'s resources are released. Its notice is still delivered.
    pub fn stop_with(mut self, plugin: &Activation) -> Self {
        self.stop_with = Some(plugin.scope().clone());
        self
    }
}
