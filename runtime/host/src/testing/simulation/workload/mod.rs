//! One run: a series of hosts on one store, each put through random actions, and then a calm one.

mod actions;
mod orchestrator;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use scopetree::{RootScope, Scope};
use tokio::runtime::Handle;

use super::checks::{self, bounded};
use super::model::RandomModel;
use super::store::FaultyStore;
use super::world::{Life, STALL, World};
use super::{plugins, team};
use crate::agent::Agent;
use crate::base::{Blocking, Error, Limits, SessionId};
use crate::data::{Approval, Outcome, QueryOptions};
use crate::host::Host;
use crate::location::Location;
use crate::plugin::Reload;
use crate::session::{Session, SessionOptions};

/// No call of the host may take longer, whatever outside code does.
const PROMPTLY: Duration = Duration::from_secs(200);
/// For a query, whose model and tools may each take their time.
const EVENTUALLY: Duration = Duration::from_secs(3 * 3600);

/// One host, as the actions see it.
#[derive(Clone)]
struct Stage {
    life: Life,
    host: Host,
    location: Location,
    /// The scope that the host is a child of.
    parent: Scope,
    /// Holds the actions in flight.
    actors: Scope,
    max_turns: Option<u32>,
}

pub(super) async fn play(world: &Arc<World>, dir: &Path) {
    world.note(format_args!("{:?}", world.faults));
    let tasks_before = Handle::current().metrics().num_alive_tasks();
    let tree = Scope::root("simulation");
    if let Err(error) = play_hosts(world, &tree, dir).await {
        world.violate(format_args!("the run could not go on: {error:#}"));
    }
    // Failures were injected, so only what does not end is of interest.
    let closed = tree.close_within(2 * STALL).await;
    if let Some(error) = closed.err().filter(|error| !error.stragglers().is_empty()) {
        return world.violate(format_args!("invariant 1: {error}"));
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    if Handle::current().metrics().num_alive_tasks() > tasks_before {
        world.violate("invariant 1: a tokio task outlived its host");
    }
}

async fn play_hosts(world: &Arc<World>, tree: &RootScope, dir: &Path) -> anyhow::Result<()> {
    let mut roots = Vec::new();
    let mut last = None;
    for hosts_left in (0..=world.below(3)).rev() {
        let Some(stage) = Stage::start(world, tree, dir).await else { continue };
        stage.open_sessions(&mut roots).await;
        for _ in 0..4 + world.below(16) {
            stage.act(&roots).await;
            world.dawdle().await;
        }
        if hosts_left == 0 && world.one_in(2) {
            last = Some(stage);
        } else {
            stage.end().await?;
        }
    }
    world.calm_down();
    // Whatever has stalled comes to an end.
    tokio::time::sleep(2 * STALL).await;
    let stage = match last {
        Some(stage) => stage,
        None => Stage::start(world, tree, dir).await.ok_or(Error::invalid("no host starts"))?,
    };
    stage.finish(&roots).await
}

impl Stage {
    async fn start(world: &Arc<World>, tree: &Scope, dir: &Path) -> Option<Self> {
        let (life, parent) = (Life::new(world), tree.child("embedder"));
        let limits = Limits::new().recent_jobs(2).running_jobs(6).subagents(4).queued_prompts(4);
        let mut builder =
            Host::builder().limits(limits).parent(&parent).state_dir(dir).agent(team::scout());
        builder.clock = world.clock;
        builder.blocking = Blocking::Inline;
        let host = builder.store(FaultyStore::new(&life)).build();
        let host = bounded(&life, "Host::build", PROMPTLY, host).await?.ok()?;
        let max_turns = (!world.is_calm() && world.one_in(3)).then(|| 1 + world.below(8));
        world.note(format_args!("{} starts, with max_turns {max_turns:?}", host.id()));
        let location = host.location(dir).ok()?;
        location.set_reload(if world.one_in(2) { Reload::Affected } else { Reload::Suffix });
        let stage = Self { life, host, location, parent, actors: tree.child("actors"), max_turns };
        stage.rebuild().await;
        Some(stage)
    }

    async fn rebuild(&self) {
        let rebuild = self.location.activate(plugins::list(&self.life));
        if let Some(Ok(rebuild)) = bounded(&self.life, "a rebuild", EVENTUALLY, rebuild).await {
            self.life.note(format_args!("kept {:?}, started {:?}", rebuild.kept, rebuild.started));
        }
    }

    fn options(&self) -> SessionOptions {
        let life = self.life.clone();
        let mut options = SessionOptions::new().backend(Agent::new(RandomModel(life.clone())));
        if let Some(limit) = self.max_turns {
            options = options.max_turns(limit);
        }
        if !life.is_calm() && life.one_in(6) {
            options = options.idle_limit(life.pick_time(&[1000, 5000]));
        }
        if life.keeps_values && life.one_in(2) {
            options = options.approvals_by_id();
        }
        options.approver(async move |_| {
            if !life.is_calm() {
                tokio::time::sleep(life.pick_time(&[0, 100_000])).await;
            }
            life.misbehave_for_a_while("the approver").await?;
            Ok(Approval::Allow)
        })
    }

    async fn open_sessions(&self, roots: &mut Vec<SessionId>) {
        if self.life.one_in(4) {
            let settled = self.location.settle_abandoned_jobs();
            bounded(&self.life, "settle_abandoned_jobs", EVENTUALLY, settled).await;
        }
        if self.life.one_in(2) {
            self.take_over().await;
        }
        while roots.is_empty() || roots.len() < 2 && self.life.one_in(4) {
            let Some(session) = self.open_root().await else { return };
            roots.push(session.id().clone());
        }
    }

    async fn resume(&self, id: &SessionId) -> Option<Session> {
        let resumed = self.location.resume(id, self.options());
        let resumed = bounded(&self.life, "resume", 2 * STALL, resumed).await?;
        resumed.inspect_err(|error| self.life.note(format_args!("{id}: no resume: {error}"))).ok()
    }

    /// Ends the host in one of the ways in which a host can end.
    async fn end(self) -> anyhow::Result<()> {
        let life = &self.life;
        let faults = life.faults;
        let closed = match life.below(6) {
            2 | 3 => self.suspend().await,
            0 => {
                life.note("the host closes");
                let closed = bounded(life, "Host::close", PROMPTLY, self.host.close()).await;
                closed.map(|closed| closed.map_err(|error| error.to_string()))
            }
            1 => {
                life.note("the host's parent closes");
                // A parent waits for cleanup that stalls, but not for the store.
                let limit = if faults.hangs { EVENTUALLY } else { PROMPTLY };
                let closed = bounded(life, "the parent's close", limit, self.parent.close()).await;
                closed.map(|closed| closed.map_err(|cause| cause.to_string()))
            }
            _ => {
                life.note("the host crashes");
                None
            }
        };
        match closed {
            Some(Ok(())) => checks::closed(life, None),
            Some(Err(error))
                if !(faults.store || faults.errors || faults.hangs || faults.panics) =>
            {
                life.violate(format_args!("invariant 4: a clean close failed: {error}"));
            }
            _ => {}
        }
        // The process ends, and takes with it whatever is not detached.
        life.crash();
        self.actors.request_close();
        self.parent.request_close();
        life.ledger().processes.values_mut().for_each(|it| it.gone |= !it.detached);
        life.ledger().prompts.clear();
        life.store.leave(self.host.id()).await
    }

    /// Lets every session hear of all that it is owed, and checks that it has.
    async fn finish(self, roots: &[SessionId]) -> anyhow::Result<()> {
        let life = &self.life;
        self.rebuild().await;
        for plugin in self.location.plugins().into_iter().filter(|plugin| !plugin.active) {
            if life.guest_plugins.iter().any(|guest| guest.id() == plugin.id) {
                let why = plugin.error.unwrap_or_default();
                life.violate(format_args!("plugin {} does not start: {why}", plugin.id));
            }
        }
        for id in roots {
            let session = self.resume(id).await.ok_or(Error::invalid("no last resume"))?;
            self.come_to_rest(&session).await;
        }
        checks::prompts(life).await?;
        // A fresh start finds the jobs that a session could not follow.
        let stage = Self { max_turns: None, ..self.clone() };
        for id in roots {
            if let Some(session) = self.location.session(id) {
                let _ = session.close().await;
            }
            let session = stage.resume(id).await.ok_or(Error::invalid("no last resume"))?;
            self.lift_budget(&session).await?;
            self.come_to_rest(&session).await;
            let outcome = stage.query(&session, QueryOptions::new()).await;
            if !outcome.as_ref().is_some_and(Outcome::is_success) {
                life.violate(format_args!("rule 6: a calm query did not settle: {outcome:?}"));
            }
        }
        checks::results(life, roots).await?;
        team::check_promises(life, roots).await?;
        if let Some(Ok(())) = bounded(life, "Host::close", PROMPTLY, self.host.close()).await {
            checks::closed(life, None);
        }
        Ok(())
    }

    /// Stops the session's jobs, until it has none and no query is running.
    async fn come_to_rest(&self, session: &Session) {
        let rest = async {
            loop {
                let mut jobs = session.live_jobs();
                jobs.retain(|job| !job.state().has_ended());
                for job in &jobs {
                    job.stop(Duration::ZERO).await;
                }
                tokio::time::sleep(Duration::from_secs(30)).await;
                if jobs.is_empty() && !session.is_in_turn() && session.hold().is_none() {
                    return;
                }
            }
        };
        bounded(&self.life, "stopping everything", EVENTUALLY, rest).await;
    }
}
