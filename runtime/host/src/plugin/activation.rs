use std::sync::Arc;

use futures::FutureExt;
use parking_lot::Mutex;
use scopetree::{Layer, Scope, Services};

use super::dispose::dispose;
use super::{Hook, Registry};
use crate::base::{Error, ErrorCode};
use crate::data::{Decision, ToolResult, ToolUse};
use crate::job::JobSpec;
use crate::location::Location;
use crate::session::Runner;
use crate::tool::{Tool, ToolCall};

/// One run of a plugin: where it registers things, and the scope that they end with.
///
/// Registrations take effect together when `activate` returns, and are refused after that.
#[derive(Clone)]
pub struct Activation(Arc<Inner>);

struct Inner {
    plugin: Arc<str>,
    scope: Scope,
    location: Location,
    draft: Mutex<Draft>,
}

struct Draft {
    /// `None` once `activate` has returned.
    registry: Option<Registry>,
    services: Services,
}

impl Drop for Draft {
    fn drop(&mut self) {
        dispose(std::mem::take(&mut self.services));
    }
}

impl Activation {
    pub(super) fn new(plugin: &str, scope: Scope, location: Location, earlier: &Registry) -> Self {
        let draft = Draft { registry: Some(earlier.clone()), services: earlier.services.clone() };
        Self(Arc::new(Inner { plugin: plugin.into(), scope, location, draft: Mutex::new(draft) }))
    }

    /// Also breaks the cycle through a tool that has captured this handle.
    pub(super) fn seal(&self) -> Registry {
        let mut draft = self.0.draft.lock();
        let mut registry = draft.registry.take().unwrap_or_default();
        registry.services = draft.services.clone();
        registry
    }

    /// The scope for the plugin's resources and fibers. It closes when the plugin does.
    pub fn scope(&self) -> &Scope {
        &self.0.scope
    }

    /// The location that the plugin serves.
    pub fn location(&self) -> &Location {
        &self.0.location
    }

    /// The services of earlier plugins, and those that this one has provided.
    pub fn services(&self) -> Services {
        self.0.draft.lock().services.clone()
    }

    /// Offers a service to later plugins, which close before this one does.
    pub fn provide<T: ?Sized + Send + Sync + 'static>(&self, service: Arc<T>) -> Result<(), Error> {
        self.register(|_| Ok(()))?;
        let services = self.services().with(service);
        self.0.draft.lock().services = services;
        Ok(())
    }

    /// Builds `layer` in the plugin's scope, on the services so far, and offers what it provides.
    pub async fn provide_layer(&self, layer: &Layer) -> Result<(), Error> {
        self.register(|_| Ok(()))?;
        let services = layer.build_on(self.scope(), &self.services()).await?;
        self.0.draft.lock().services = services;
        Ok(())
    }

    /// Offers a tool. A name that is taken, or that providers would reject, is an error.
    pub fn tool(&self, tool: Tool) -> Result<(), Error> {
        tool.spec().validate()?;
        self.register(|registry| {
            let name = &tool.spec().name;
            if registry.tool(name).is_some() {
                return Err(Error::invalid(format!("there already is a tool named {name:?}")));
            }
            registry.tools.push(tool);
            Ok(())
        })
    }

    /// A tool that this or an earlier plugin has registered, to wrap and [replace](Self::replace_tool).
    pub fn earlier_tool(&self, name: &str) -> Option<Tool> {
        self.0.draft.lock().registry.as_ref()?.tool(name).cloned()
    }

    /// Offers `tool` in place of the one with its name, for as long as this plugin is active.
    pub fn replace_tool(&self, tool: Tool) -> Result<(), Error> {
        tool.spec().validate()?;
        self.register(|registry| {
            let name = &tool.spec().name;
            let Some(old) = registry.tools.iter_mut().find(|old| old.spec().name == *name) else {
                return Err(Error::invalid(format!("no earlier plugin has a tool named {name:?}")));
            };
            *old = tool;
            Ok(())
        })
    }

    /// Runs `hook` before each tool call, after the hooks of earlier plugins.
    ///
    /// An error, a panic or the hook deadline denies the call. The first denial ends the round.
    /// If a rebuild passes while the approver is asked, the new plugins' hooks see the call too.
    pub fn before_call<F, Fut>(&self, hook: F) -> Result<(), Error>
    where
        F: FnOnce(ToolCall, ToolUse) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<Decision>> + Send + 'static,
    {
        self.register(|registry| {
            let run = Arc::new(move |call, request| hook.clone()(call, request).boxed());
            registry.before.push(Hook { plugin: self.0.plugin.clone(), run });
            Ok(())
        })
    }

    /// Runs `hook` once after each tool call, also one that was refused or cancelled.
    ///
    /// It only observes: a failure is logged, and changes no result.
    pub fn after_call<F, Fut>(&self, hook: F) -> Result<(), Error>
    where
        F: FnOnce(ToolCall, ToolUse, ToolResult) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        self.register(|registry| {
            let run =
                Arc::new(move |call, request, result| hook.clone()(call, request, result).boxed());
            registry.after.push(Hook { plugin: self.0.plugin.clone(), run });
            Ok(())
        })
    }

    /// Lets the host reopen and recover the jobs that name this runner.
    pub fn runner(&self, name: impl Into<String>, runner: impl Runner) -> Result<(), Error> {
        self.register(|registry| {
            registry.runners.insert(name.into(), Arc::new(runner));
            Ok(())
        })
    }

    /// Adds a paragraph to the system prompt. A backend reads it from [`Location::offer`].
    pub fn instructions(&self, text: impl Into<String>) -> Result<(), Error> {
        self.register(|registry| {
            registry.instructions.push(text.into());
            Ok(())
        })
    }

    fn register(&self, add: impl FnOnce(&mut Registry) -> Result<(), Error>) -> Result<(), Error> {
        match &mut self.0.draft.lock().registry {
            Some(registry) => add(registry),
            None => Err(Error::new(
                ErrorCode::Closed,
                format!(
                    "plugin {:?} can only register things while `activate` runs",
                    self.0.plugin
                ),
            )),
        }
    }
}

impl std::fmt::Debug for Activation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Activation").field(&self.0.scope.path()).finish()
    }
}

impl JobSpec {
    /// Stops it before `plugin`'s resources are released. Its end is still announced.
    pub fn stop_with(mut self, plugin: &Activation) -> Self {
        self.stop_with = Some(plugin.scope().clone());
        self
    }
}
