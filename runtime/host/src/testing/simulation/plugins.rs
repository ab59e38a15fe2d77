//! The plugins whose tools the model calls.

use std::time::Duration;

use super::work::{self, RUNNER, SimulatedRunner};
use super::world::Life;
use super::{hooks, team};
use crate::base::Error;
use crate::job::Job;
use crate::plugin::{Activation, Needs, PluginEntry};
use crate::session::SubagentSpec;
use crate::tool::{NoArguments, Reply, Tool, ToolCall};

/// A list for a rebuild. It may lack the plugin that can find detached jobs again.
pub(super) fn list(life: &Life) -> Vec<PluginEntry> {
    let declared = |entry: PluginEntry| entry.needs(Needs::nothing());
    let changing = |entry: PluginEntry| declared(entry).revision(life.below(2).to_string());
    let mut list = vec![steady(life), changing(tools(life)), changing(hooks::redactor(life))];
    if life.is_calm() || !life.one_in(6) {
        list.insert(1, declared(runner(life)));
    }
    let meddler = hooks::meddler(life).revision(life.below(u32::MAX).to_string());
    list.push(if life.one_in(2) { declared(meddler) } else { meddler });
    list.extend(life.guest_plugins.iter().cloned());
    list
}

pub(super) fn plugin<F, Fut>(id: &str, life: &Life, activate: F) -> PluginEntry
where
    F: FnOnce(Life, Activation) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    let life = life.clone();
    PluginEntry::from_fn(id, move |plugin| activate(life, plugin))
}

fn runner(life: &Life) -> PluginEntry {
    plugin("runner", life, async |life, plugin| Ok(plugin.runner(RUNNER, SimulatedRunner(life))?))
}

/// Every rebuild keeps it, so nothing may cut its calls off.
fn steady(life: &Life) -> PluginEntry {
    plugin("steady", life, async |life, plugin| Ok(plugin.tool(steady_tool(&life, &plugin))?))
}

/// It changes its plugin's tools under its own call.
fn steady_tool(life: &Life, plugin: &Activation) -> Tool {
    let plugin = plugin.clone();
    tool("steady", life, async move |life, _| {
        let extra = life.one_in(2).then(|| tool("extra", &life, risky));
        plugin.set_tools(extra.into_iter().chain([steady_tool(&life, &plugin)]))?;
        tokio::time::sleep(life.pick_time(&[0, 30_000])).await;
        Ok(hooks::SECRET.into())
    })
}

fn tools(life: &Life) -> PluginEntry {
    plugin("tools", life, async |life, plugin| {
        plugin.tool(tool("start", &life, start))?;
        plugin.tool(tool("delegate", &life, delegate))?;
        plugin.tool(tool("steer", &life, steer))?;
        plugin.tool(tool("wait", &life, wait))?;
        plugin.tool(tool("stop", &life, stop))?;
        plugin.tool(tool("risky", &life, risky))?;
        Ok(())
    })
}

fn tool<F, Fut>(name: &str, life: &Life, handler: F) -> Tool
where
    F: FnOnce(Life, ToolCall) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = anyhow::Result<Reply>> + Send + 'static,
{
    let life = life.clone();
    Tool::new(name, "", move |call, _: NoArguments| handler(life, call))
}

/// Reports the job when it has ended, or after `patience`.
fn report_within(call: ToolCall, job: Job, patience: Duration) -> Reply {
    Reply::later(async move {
        let _ = tokio::time::timeout(patience, job.ended()).await;
        Reply::json(&call.report(&job))
    })
}

async fn start(life: Life, call: ToolCall) -> anyhow::Result<Reply> {
    let (spec, launch) = work::plan(&life);
    let patience = life.pick_time(&[0, 0, 1000, 30_000]);
    let spec = if patience.is_zero() { spec } else { spec.foreground() };
    let job = call.start_work(spec, launch).await?;
    Ok(report_within(call, job, patience))
}

async fn delegate(life: Life, call: ToolCall) -> anyhow::Result<Reply> {
    let spec = match life.below(6) {
        0 => SubagentSpec::new("look").agent(team::SCOUT),
        1 => SubagentSpec::new("go on").resume(any_job(&life, &call).await?.id().as_str()),
        _ => SubagentSpec::new("help"),
    };
    if life.one_in(2) {
        let job = call.start_subagent(spec.foreground()).await?;
        return Ok(report_within(call, job, Duration::MAX));
    }
    let spec = if life.one_in(4) { spec.timeout(life.pick_time(&[1000, 5000])) } else { spec };
    Ok(call.start_subagent(spec).await?.id().to_string().into())
}

async fn any_job(life: &Life, call: &ToolCall) -> anyhow::Result<Job> {
    let listed = life.pick(&call.session().jobs().await?);
    Ok(call.job(&listed.ok_or_else(|| Error::invalid("there is no job"))?.job).await?)
}

async fn steer(life: Life, call: ToolCall) -> anyhow::Result<Reply> {
    Ok(any_job(&life, &call).await?.write("the other way", false).await?.into())
}

async fn wait(life: Life, call: ToolCall) -> anyhow::Result<Reply> {
    let job = any_job(&life, &call).await?;
    Ok(report_within(call, job, life.pick_time(&[0, 1000, 30_000])))
}

async fn stop(life: Life, call: ToolCall) -> anyhow::Result<Reply> {
    let job = any_job(&life, &call).await?;
    job.stop(life.pick_time(&[0, 1000])).await;
    Reply::json(&call.report(&job))
}

async fn risky(life: Life, call: ToolCall) -> anyhow::Result<Reply> {
    if !life.has_crashed() {
        team::check_call_runs_once(&life, call.id());
    }
    let cleanup = life.clone();
    call.scope().defer(async move |_| cleanup.misbehave_for_a_while("a call's cleanup").await)?;
    life.misbehave_for_a_while("a tool").await?;
    Ok(().into())
}
