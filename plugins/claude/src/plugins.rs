//! Keeps the CLI in step with the location's plugins: their instructions, tools and hooks.

use futures::FutureExt;
use futures::future::{BoxFuture, Fuse};
use scopetree_host::{Event, Events, Link, Session};
use serde_json::{Value, json};

use crate::bare::{self, OwnRules};
use crate::input::Input;
use crate::{ClaudeCode, requests, shared};

/// What the CLI must now be told, or what it has answered.
pub(crate) enum Change {
    Tools,
    /// It asks about every call, and these were its rules before.
    AsksAboutEveryCall(OwnRules),
}

type Pending<T> = Fuse<BoxFuture<'static, T>>;

pub(crate) struct Plugins {
    session: Session,
    input: Input,
    events: Events,
    initialized: Pending<anyhow::Result<Value>>,
    listing: Pending<anyhow::Result<Value>>,
    has_hooks: Pending<bool>,
    own_rules: Pending<anyhow::Result<OwnRules>>,
    is_bare: bool,
    is_asking: bool,
    /// The caller has vouched for the hooks, and no plugin has started since.
    may_skip_hooks: bool,
}

impl Plugins {
    /// Sends the first requests. The CLI reads its input in order, so no prompt waits for them.
    pub(crate) async fn introduce(
        options: &ClaudeCode,
        link: &Link,
        input: &Input,
    ) -> anyhow::Result<Self> {
        let session = link.session();
        let events = session.events(session.cursor());
        let initialize = initialize(options, link).await?;
        let mut plugins = Self {
            session: session.clone(),
            input: input.clone(),
            events,
            initialized: input.request(initialize).boxed().fuse(),
            listing: input.request(json!({ "subtype": "get_hooks_listing" })).boxed().fuse(),
            has_hooks: Fuse::terminated(),
            own_rules: Fuse::terminated(),
            is_bare: options.asks_for_bare_mode(),
            is_asking: false,
            may_skip_hooks: options.allows_bare_mode && !session.has_tool_list(),
        };
        if plugins.may_miss_hooks() && checks_calls(session).await {
            plugins.ask_about_every_call();
        }
        Ok(plugins)
    }

    /// Cancel safe.
    pub(crate) async fn next(&mut self) -> anyhow::Result<Change> {
        loop {
            tokio::select! {
                biased;
                // Without its hooks the CLI would run tools that no guard has seen.
                reply = &mut self.initialized => drop(reply?),
                rules = &mut self.own_rules => return Ok(Change::AsksAboutEveryCall(rules?)),
                true = &mut self.has_hooks => self.ask_about_every_call(),
                // An older CLI refuses the question.
                Ok(listing) = &mut self.listing => {
                    let mode = listing.get("bareMode");
                    self.is_bare |= mode.is_some_and(|mode| !mode.is_null() && mode != false);
                    self.look_for_hooks();
                }
                Some((_, event)) = self.events.next() => {
                    self.may_skip_hooks &= match event {
                        Event::Plugins(rebuild) => rebuild.started.is_empty(),
                        Event::Gap { .. } => false,
                        _ => continue,
                    };
                    self.look_for_hooks();
                    return Ok(Change::Tools);
                }
            }
        }
    }

    fn may_miss_hooks(&self) -> bool {
        self.is_bare && !self.is_asking && !self.may_skip_hooks
    }

    /// The answer waits for any rebuild, and the CLI's output must not.
    fn look_for_hooks(&mut self) {
        if self.may_miss_hooks() {
            let session = self.session.clone();
            self.has_hooks = async move { checks_calls(&session).await }.boxed().fuse();
        }
    }

    fn ask_about_every_call(&mut self) {
        self.is_asking = true;
        self.own_rules = bare::ask_about_every_call(&self.input).boxed().fuse();
    }
}

async fn checks_calls(session: &Session) -> bool {
    session.has_tool_list() || session.location().has_call_hooks().await
}

async fn initialize(options: &ClaudeCode, link: &Link) -> anyhow::Result<Value> {
    let (mut request, session) = (requests::initialize(), link.session());
    let mut paragraphs = session.offer().await.instructions;
    if options.shares_tools {
        paragraphs.insert(0, shared::INSTRUCTIONS.to_owned());
        request["sdkMcpServers"] = json!([shared::SERVER]);
        // The tools have their own time limits, and their own way into the background.
        let limits = json!({ "timeout": i32::MAX, "disableAutoBackground": true });
        request["sdkMcpServerConfigs"] = json!({ shared::SERVER: limits });
    }
    paragraphs.splice(..0, session.system_prompt().map(str::to_owned));
    if !paragraphs.is_empty() {
        // This field replaces what the flags have appended.
        paragraphs.splice(..0, options.appended_prompt(session.cwd()).await?);
        request["appendSystemPrompt"] = paragraphs.join("\n\n").into();
    }
    Ok(request)
}
