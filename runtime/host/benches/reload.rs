//! What reloading one plugin costs the calls of the others. See docs/benchmarks/reload.md.
//!
//! An argument sets the number of reloads, which is 1,000 by default.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use scopetree_host::{
    Activation, Decision, Host, Location, Needs, NoArguments, PluginEntry, Reload, Session,
    SessionOptions, Tool,
};
use serde_json::json;

const SESSIONS: usize = 100;
const PLUGINS: usize = 20;
const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
struct Case {
    reload: Reload,
    /// The place in the list of the plugin that is reloaded.
    place: usize,
    /// Whether that plugin has a hook, which every call must then wait for.
    has_hook: bool,
    /// Whether a tool waits for a millisecond. Otherwise it only yields, and the workers never rest.
    tool_waits: bool,
}

impl Case {
    /// Each plugin takes a millisecond to start, and has a tool. The first also has a hook.
    fn list(self, revision: usize) -> impl Iterator<Item = PluginEntry> {
        (0..PLUGINS).map(move |place| {
            let activate = async move |plugin: Activation| {
                tokio::time::sleep(MILLISECOND).await;
                if place == 0 || place == self.place && self.has_hook {
                    plugin.before_call(async |_, _| Ok(Decision::Allow))?;
                }
                let work = async move |_, _: NoArguments| {
                    match self.tool_waits {
                        true => tokio::time::sleep(MILLISECOND).await,
                        false => tokio::task::yield_now().await,
                    }
                    Ok(())
                };
                Ok(plugin.tool(Tool::new(format!("tool{place}"), "Works.", work))?)
            };
            let entry = PluginEntry::from_fn(format!("plugin{place}"), activate);
            let revision = if place == self.place { revision } else { 0 };
            entry.needs(Needs::nothing()).revision(revision.to_string())
        })
    }

    /// Calls the kept plugins' tools in turn, and gives each call's delay.
    async fn call_until(self, session: Session, stop: Arc<AtomicBool>) -> Result<Vec<Duration>> {
        let kept = (0..PLUGINS).filter(|place| *place != self.place);
        let tools: Vec<_> = kept.map(|place| format!("tool{place}")).collect();
        let mut delays = Vec::new();
        for tool in tools.iter().cycle().take_while(|_| !stop.load(Ordering::Relaxed)) {
            let began = Instant::now();
            let (result, receipt) = session.call_tool(tool, json!({})).await;
            receipt.acknowledge().await?;
            delays.push(began.elapsed());
            ensure!(!result.is_error, "a call of a kept plugin failed: {}", result.output);
        }
        Ok(delays)
    }

    /// The sorted delays of the calls that are made while `meanwhile` runs, and how long that took.
    async fn measure(
        self,
        meanwhile: impl AsyncFnOnce(&Location) -> Result<()>,
    ) -> Result<(Vec<Duration>, Duration)> {
        let host = Host::builder().build().await?;
        let (location, stop) = (host.location(".")?, Arc::new(AtomicBool::new(false)));
        location.set_reload(self.reload);
        location.activate(self.list(0)).await?;
        let mut callers = Vec::new();
        for _ in 0..SESSIONS {
            let (session, stop) = (location.open(SessionOptions::new()).await?, stop.clone());
            callers.push(host.scope().fork("caller", move |_| self.call_until(session, stop)));
        }
        let began = Instant::now();
        meanwhile(&location).await?;
        let took = began.elapsed();
        stop.store(true, Ordering::Relaxed);
        let mut delays = Vec::new();
        for caller in callers {
            delays.extend(caller.join().await?);
        }
        host.close().await?;
        delays.sort_unstable();
        Ok((delays, took))
    }

    async fn print_row(self, reloads: usize) -> Result<()> {
        let reload = async |location: &Location| {
            for revision in 1..=reloads {
                let rebuild = location.activate(self.list(revision)).await?;
                ensure!(rebuild.kept.len() == PLUGINS - 1 && rebuild.started.len() == 1);
            }
            Ok(())
        };
        let (with, took) = self.measure(reload).await?;
        let rest = async |_: &Location| {
            tokio::time::sleep(took).await;
            Ok(())
        };
        let (without, _) = self.measure(rest).await?;
        let ms = |delays: &[Duration], percent: usize| {
            delays[delays.len() * percent / 100].as_secs_f64() * 1000.0
        };
        println!(
            "| {:?}, place {}{} | {} | {:.1} s | {} | {:.2}, {:.2} | {:.2}, {:.2} | {:.2} |",
            self.reload,
            self.place + 1,
            if self.has_hook { ", with a hook" } else { "" },
            if self.tool_waits { "Waits 1 ms" } else { "Yields" },
            took.as_secs_f64(),
            with.len(),
            ms(&without, 50),
            ms(&without, 99),
            ms(&with, 50),
            ms(&with, 99),
            ms(&with, 50) / ms(&without, 50),
        );
        Ok(())
    }
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<()> {
    let reloads = std::env::args().skip(1).find_map(|word| word.parse().ok()).unwrap_or(1000);
    println!(
        "| Reloaded | Tool | Time | Calls | No reloads: median, p99 (ms) | With reloads | Ratio |\n\
         |---|---|--:|--:|--:|--:|--:|"
    );
    let plugins = [
        (Reload::Affected, PLUGINS / 2 - 1, false),
        (Reload::Suffix, PLUGINS - 1, false),
        (Reload::Affected, PLUGINS / 2 - 1, true),
    ];
    for (reload, place, has_hook) in plugins {
        for tool_waits in [true, false] {
            Case { reload, place, has_hook, tool_waits }.print_row(reloads).await?;
        }
    }
    Ok(())
}
