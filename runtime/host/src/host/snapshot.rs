//! What a host is doing, as data that can be sent to another process.

use std::collections::BTreeMap;
use std::path::PathBuf;

use scopetree::{NodeKind, NodeState, Snapshot};
use serde::{Deserialize, Serialize};

use super::Host;
use crate::base::{HostId, JobId, SessionId};
use crate::data::{HoldInfo, JobStatus, PluginInfo};
use crate::job::{Job, ProcessInfo};
use crate::location::Location;
use crate::session::Session;

const PROCESSES_OF_A_JOB: usize = 64;

/// A copy of a host's live state, from [`Host::snapshot`].
///
/// In its serialised form, fields are only ever added.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HostSnapshot {
    /// The host.
    pub host: HostId,
    /// Its open locations, by path.
    pub locations: Vec<LocationSnapshot>,
    /// Every scope and fiber under it, with ages. Those of processes are among them.
    pub tree: Snapshot,
}

/// One location in a [`HostSnapshot`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LocationSnapshot {
    /// Its working directory.
    pub cwd: PathBuf,
    /// Its listed plugins, in order.
    pub plugins: Vec<PluginInfo>,
    /// Its open sessions, by id, with the subagents last.
    pub sessions: Vec<SessionSnapshot>,
}

/// One session in a [`HostSnapshot`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SessionSnapshot {
    /// The session.
    pub session: SessionId,
    /// The session whose subagent this is.
    pub parent: Option<SessionId>,
    /// The name of its agent.
    #[serde(default)]
    pub agent: Option<String>,
    /// How many of its own calls wait for approval.
    #[serde(default)]
    pub pending_approvals: usize,
    /// Whether a turn is running.
    pub in_turn: bool,
    /// Whether it is closing, which waits for its running jobs.
    pub closing: bool,
    /// How many notices have not been delivered to its agent.
    pub unread_notices: usize,
    /// What holds its query's answer, if one is held.
    pub hold: Option<HoldInfo>,
    /// Its jobs that run, or have left something behind.
    pub jobs: Vec<JobStatus>,
    /// The first 64 live processes of each of those jobs that has any.
    #[serde(default)]
    pub processes: BTreeMap<JobId, Vec<ProcessInfo>>,
}

/// What a close is waiting for, from [`HostSnapshot::blockers`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Blocker {
    /// The names from the host's scope down to the node's own.
    pub path: Vec<String>,
    /// The node.
    pub node: Snapshot,
}

impl Host {
    /// Copies what the host is doing. It never waits, so it also works during a close that hangs.
    ///
    /// The parts are read one after another while the host runs on.
    pub fn snapshot(&self) -> HostSnapshot {
        let mut locations: Vec<_> = self.locations().iter().map(location).collect();
        locations.sort_by(|a, b| a.cwd.cmp(&b.cwd));
        HostSnapshot { host: self.id().clone(), locations, tree: self.scope().snapshot() }
    }
}

impl HostSnapshot {
    /// The sessions of all its locations.
    pub fn sessions(&self) -> impl Iterator<Item = &SessionSnapshot> {
        self.locations.iter().flat_map(|location| &location.sessions)
    }

    /// The live jobs of all its sessions.
    pub fn jobs(&self) -> impl Iterator<Item = &JobStatus> {
        self.sessions().flat_map(|session| &session.jobs)
    }

    /// What closes are waiting for: the innermost nodes that are closing.
    pub fn blockers(&self) -> Vec<Blocker> {
        let is_closing = |node: &Snapshot| {
            node.state() == NodeState::Closing || node.kind() == NodeKind::Finalizer
        };
        let (mut path, mut blockers) = (Vec::new(), Vec::new());
        for node in self.tree.iter() {
            path.truncate(node.depth());
            path.push(node.name().to_owned());
            if is_closing(&node) && !node.iter().skip(1).any(|inner| is_closing(&inner)) {
                blockers.push(Blocker { path: path.clone(), node });
            }
        }
        blockers
    }
}

fn location(location: &Location) -> LocationSnapshot {
    let mut sessions = location.sessions();
    sessions.sort_by(|a, b| (a.parent(), a.id()).cmp(&(b.parent(), b.id())));
    LocationSnapshot {
        cwd: location.cwd().to_owned(),
        plugins: location.plugins(),
        sessions: sessions.iter().map(session).collect(),
    }
}

fn session(session: &Session) -> SessionSnapshot {
    let jobs = session.live_jobs();
    SessionSnapshot {
        session: session.id().clone(),
        parent: session.parent().cloned(),
        agent: session.agent().map(str::to_owned),
        pending_approvals: session.state().read(|state| state.pending_approvals().len()),
        in_turn: session.is_in_turn(),
        closing: session.is_closing(),
        unread_notices: session.state().read(|state| state.unread_notices()),
        hold: session.hold(),
        jobs: jobs.iter().map(Job::status).collect(),
        processes: jobs.iter().filter_map(processes).collect(),
    }
}

fn processes(job: &Job) -> Option<(JobId, Vec<ProcessInfo>)> {
    let mut processes = job.processes();
    processes.truncate(PROCESSES_OF_A_JOB);
    (!processes.is_empty()).then(|| (job.id().clone(), processes))
}
