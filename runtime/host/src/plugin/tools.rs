//! Offering, wrapping, changing and denying tools.

use std::collections::HashSet;
use std::sync::Arc;

use super::activation::Draft;
use super::dispose::dispose;
use super::registry::ListedTool;
use super::{Activation, Owned};
use crate::base::Error;
use crate::data::{Decision, Event, Rebuild, ToolUse};
use crate::tool::Tool;

impl Activation {
    /// Offers a tool. A name that is taken, or that providers would reject, is an error.
    pub fn tool(&self, tool: Tool) -> Result<(), Error> {
        tool.spec().validate()?;
        let tool = Arc::new(tool);
        self.register(|draft| {
            if draft.visible_tool(&tool.spec().name).is_some() {
                return Err(name_taken(&tool));
            }
            draft.registry.tools.push(self.listed(&tool));
            draft.values.tools.push(tool.clone());
            Ok(())
        })
    }

    /// Offers `tools` in place of all that this plugin has offered, at any time while it runs.
    ///
    /// Calls in flight go on, and the tools that it wraps stay. If one name is bad or taken,
    /// nothing changes. After `activate`, sessions get an [`Event::Plugins`] with
    /// [`tools_changed`](Rebuild::tools_changed).
    pub fn set_tools(&self, tools: impl IntoIterator<Item = Tool>) -> Result<(), Error> {
        let tools: Vec<_> = tools.into_iter().map(Arc::new).collect();
        let mut names = HashSet::new();
        for tool in &tools {
            tool.spec().validate()?;
            if !names.insert(&tool.spec().name) || self.is_tool_name_taken(&tool.spec().name) {
                return Err(name_taken(tool));
            }
        }
        let (old, is_running) = self.with_draft(|draft| {
            self.refuse_if_closing()?;
            draft.registry.tools = tools.iter().map(|tool| self.listed(tool)).collect();
            let old = std::mem::replace(&mut draft.values.tools, tools.clone());
            Ok::<_, Error>((old, draft.earlier.is_none()))
        })?;
        if is_running {
            self.location().gate().refresh();
            let tools_changed = vec![self.owner().id.to_string()];
            let report = Rebuild { tools_changed, ..Rebuild::default() };
            self.location().broadcast(&Event::Plugins(report.into()));
        }
        old.into_iter().for_each(dispose);
        Ok(())
    }

    /// Whether another plugin has a tool of this name. During `activate`, only earlier ones count.
    pub fn is_tool_name_taken(&self, name: &str) -> bool {
        if let Some(earlier) = self.with_draft(|draft| draft.earlier.clone()) {
            return earlier.tool(name).is_some();
        }
        let mut others = self.location().gate().active();
        others.retain(|other| other.owner().id != self.owner().id);
        others.iter().any(|other| other.registered(|own| own.tool(name).is_some()))
    }

    /// A tool that this or an earlier plugin has registered, to wrap and [replace](Self::replace_tool).
    pub fn earlier_tool(&self, name: &str) -> Option<Tool> {
        let tool = self.register(|draft| {
            draft.needs = std::mem::take(&mut draft.needs).tool(name);
            Ok(draft.visible_tool(name).and_then(|tool| tool.code.get()))
        });
        tool.ok().flatten().map(Arc::unwrap_or_clone)
    }

    /// Offers `tool` in place of the one with its name, for as long as this plugin is active.
    pub fn replace_tool(&self, tool: Tool) -> Result<(), Error> {
        tool.spec().validate()?;
        let (tool, name) = (Arc::new(tool.clone()), &tool.spec().name);
        if self.earlier_tool(name).is_none() {
            self.register(|_| Ok(()))?;
            return Err(Error::invalid(format!("no earlier plugin has a tool named {name:?}")));
        }
        self.register(|draft| {
            draft.registry.replacements.push(self.listed(&tool));
            draft.keep(tool.clone());
            Ok(())
        })
    }

    /// Denies every call of the tools whose names pass `test`, and keeps them from the
    /// [offer](crate::Location::offer). `test` must be quick.
    pub fn deny_tools(
        &self,
        test: impl Fn(&str) -> bool + Send + Sync + 'static,
    ) -> Result<(), Error> {
        let (test, id) = (Arc::new(test), self.owner().id.clone());
        self.register(|draft| {
            let test = draft.keep(test.clone() as _);
            draft.registry.denials.push(test);
            Ok(())
        })?;
        self.before_call(async move |_, ToolUse { tool, .. }| {
            Ok(match test(&tool) {
                true => Decision::Deny(format!("plugin {id:?} has denied the tool `{tool}`")),
                false => Decision::Allow,
            })
        })
    }

    /// Whether it offers or wraps this tool.
    pub(super) fn has_tool(&self, name: &str) -> bool {
        self.registered(|own| own.tools.iter().chain(&own.replacements).any(named(name)))
    }

    fn listed(&self, tool: &Arc<Tool>) -> ListedTool {
        ListedTool { spec: tool.shared_spec(), code: Owned::new(self.owner(), tool) }
    }
}

impl Draft {
    fn visible_tool(&self, name: &str) -> Option<&ListedTool> {
        let mut own = self.registry.tools.iter().chain(&self.registry.replacements);
        own.rfind(|tool| named(name)(tool)).or_else(|| self.earlier.as_ref()?.tool(name))
    }
}

fn named(name: &str) -> impl Fn(&ListedTool) -> bool {
    move |tool| tool.spec.name == name
}

fn name_taken(tool: &Tool) -> Error {
    Error::invalid(format!("there already is a tool named {:?}", tool.spec().name))
}
