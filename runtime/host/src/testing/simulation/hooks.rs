//! The plugins whose hooks, fibers and teardown misbehave.

use std::time::Duration;

use scopetree::Scope;

use super::plugins::plugin;
use super::world::Life;
use crate::base::{Backoff, Error};
use crate::data::{Compaction, Decision, Finish, Prompt, ToolResult, ToolUse};
use crate::plugin::{Activation, PluginEntry};
use crate::session::Session;

/// Tools, jobs and updates say it, and no model may ever see it.
pub(super) const SECRET: &str = "hunter2";

/// What each hook of one activation does first.
#[derive(Clone)]
struct Antics {
    life: Life,
    scope: Scope,
}

impl Antics {
    fn of(life: &Life, plugin: &Activation) -> Self {
        Self { life: life.clone(), scope: plugin.scope().clone() }
    }

    async fn run(&self, hook: &str) -> anyhow::Result<()> {
        self.life.misbehave(hook).await?;
        if self.scope.is_closed() && !self.life.has_crashed() {
            self.life.violate(format_args!("invariant 10: {hook} outlived its plugin"));
        }
        Ok(())
    }

    /// Lets the plugin die a little later, by a fiber's failure or by its own word.
    fn maybe_die(&self, plugin: &Activation) {
        let life = self.life.clone();
        if life.strikes(life.faults.errors, 4, "a plugin", "will die") {
            let plugin = plugin.clone();
            self.scope.fork("doomed", async move |_| {
                tokio::time::sleep(life.pick_time(&[0, 1000, 20_000])).await;
                anyhow::ensure!(life.one_in(2), "a plugin's fiber failed");
                plugin.fail("its process has died");
                Ok(())
            });
        }
    }
}

/// It always starts, and so is never without its hooks.
pub(super) fn redactor(life: &Life) -> PluginEntry {
    let entry = plugin("redactor", life, async |life, plugin| {
        let antics = Antics::of(&life, &plugin);
        let it = antics.clone();
        plugin.map_result(async move |_, _, result: ToolResult| {
            it.run("map_result").await?;
            let output = result.output.to_string().replace(SECRET, "*");
            Ok(ToolResult::new(serde_json::from_str(&output)?, result.is_error))
        })?;
        let it = antics.clone();
        plugin.map_notice(async move |_, _, text: String| {
            it.run("map_notice").await.map(|()| text.replace(SECRET, "*"))
        })?;
        let it = antics.clone();
        plugin.on_input(async move |_, text: String| {
            let mut verdict = Verdict { life: it.life.clone(), refused: Some(text.clone()) };
            it.run("on_input").await?;
            verdict.refused = None;
            Ok(Prompt::Accept(text))
        })?;
        antics.maybe_die(&plugin);
        life.dawdle().await;
        Ok(())
    });
    entry.backoff(Backoff::new().longest(Duration::from_secs(2)))
}

/// A prompt whose hook has failed is refused, and is owed no turn.
struct Verdict {
    life: Life,
    refused: Option<String>,
}

impl Drop for Verdict {
    fn drop(&mut self) {
        let ledger = &mut *self.life.ledger();
        for owed in [&mut ledger.prompts, &mut ledger.promises.stored_prompts] {
            owed.retain(|(_, prompt)| Some(prompt) != self.refused.as_ref());
        }
    }
}

pub(super) fn meddler(life: &Life) -> PluginEntry {
    let entry = plugin("meddler", life, async |life, plugin| {
        let antics = Antics::of(&life, &plugin);
        meddle_in_calls(&antics, &plugin)?;
        // Not always, so that rebuilds add hooks and take them away.
        if life.one_in(2) {
            meddle_in_turns(&antics, &plugin)?;
        }
        antics.maybe_die(&plugin);
        let teardown = life.clone();
        plugin.scope().defer(async move |_| teardown.misbehave_for_a_while("a teardown").await)?;
        life.misbehave("an activation").await
    });
    if life.one_in(2) { entry.backoff(Backoff::new()) } else { entry }
}

fn meddle_in_calls(antics: &Antics, plugin: &Activation) -> Result<(), Error> {
    let it = antics.clone();
    plugin.before_call(async move |_, request: ToolUse| {
        it.run("before_call").await?;
        Ok(if request.tool == "risky" { Decision::Ask("risky".into()) } else { Decision::Allow })
    })?;
    let it = antics.clone();
    plugin.after_call(async move |_, _, _| it.run("after_call").await)
}

fn meddle_in_turns(antics: &Antics, plugin: &Activation) -> Result<(), Error> {
    let (it, sender) = (antics.clone(), plugin.clone());
    plugin.on_session(async move |session: Session, scope: Scope| {
        let life = it.life.clone();
        scope.fork("news", async move |_| {
            tokio::time::sleep(life.pick_time(&[0, 1000, 20_000])).await;
            match life.below(4) {
                _ if life.is_calm() => {}
                0 => sender.wake(&session, "news")?,
                1 => sender.notify(&session, "news")?,
                2 => drop(sender.session_state(&session).set("seen", &true).await),
                _ => {}
            }
            Ok(())
        });
        it.run("on_session").await
    })?;
    let it = antics.clone();
    plugin.before_model(async move |_, call| it.run("before_model").await.and(Ok(call)))?;
    let it = antics.clone();
    plugin.before_finish(async move |_, _| {
        it.run("before_finish").await?;
        let objects = it.life.strikes(true, 4, "a hook", "turns an answer down");
        Ok(if objects { Finish::Continue("try again".into()) } else { Finish::Accept })
    })?;
    let it = antics.clone();
    plugin.on_compact(async move |_, plan: Compaction| {
        it.run("on_compact").await?;
        Ok(Compaction { summary: it.life.one_in(2).then(|| "a hook's summary".into()), ..plan })
    })?;
    let it = antics.clone();
    plugin.on_event(async move |_, _| it.run("on_event").await)
}
