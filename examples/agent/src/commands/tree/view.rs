//! Hosts as people read them: first what holds a query or blocks a close, then the tree.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use scopetree::{NodeKind, NodeState, Snapshot};
use scopetree_control::RunningHost;
use scopetree_host::{Blocker, HoldInfo, HostSnapshot, JobKind, JobStatus, LocationSnapshot};
use scopetree_host::{SessionId, SessionSnapshot};
use unicode_width::UnicodeWidthStr;

use crate::console;
use crate::listing::state_of;
use crate::text::{brief, clip, one_line};

const PLAIN: Style = Style::new();
const QUIET: Style = Style::new().dimmed();
const TITLE: Style = Style::new().bold();
const JOB: Style = AnsiColor::Cyan.on_default();
const WAITING: Style = AnsiColor::Yellow.on_default();
const BAD: Style = AnsiColor::Red.on_default();

/// For a file or a pipe.
const DEFAULT_COLUMNS: usize = 240;
/// Below this, a level of the tree is indented by two columns and not three.
const ROOMY: usize = 80;

/// Nodes that only group others or do the host's own chores. Their children take their place.
const PLUMBING: &[&str] = &[
    "locations",
    "sessions",
    "jobs",
    "work",
    "attached",
    "rebuilds",
    "rebuild",
    "retention",
    "driver",
    "backend",
    "wakes",
    "query",
    "wait",
    "leftovers",
    "run",
    "handler",
];

/// How much of a host is shown.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extent {
    /// Its sessions and their jobs.
    Work,
    Tree,
    /// Also its own fibers.
    All,
}

pub(super) struct View {
    columns: usize,
    extent: Extent,
    colour: bool,
    lines: Vec<String>,
}

/// What is known of the nodes that stand for sessions and jobs, by their names.
type Details = HashMap<String, Detail>;

struct Detail {
    style: Style,
    note: String,
    /// For the node of a job's process tree.
    processes: String,
}

impl View {
    pub(super) fn new(columns: Option<usize>, extent: Extent) -> Self {
        let colour = console::style_for(&std::io::stdout(), TITLE) == TITLE;
        // The last column stays free: some terminals wrap as soon as it is written.
        let columns = columns.map_or(DEFAULT_COLUMNS, |columns| columns.saturating_sub(1));
        Self { columns, extent, colour, lines: Vec::new() }
    }

    pub(super) fn render(mut self, hosts: &[RunningHost], state: &Path) -> Vec<String> {
        if hosts.is_empty() {
            self.line("", QUIET, &format!("no host is running in {}", state.display()), None, "");
        }
        for RunningHost { host, pid, snapshot, .. } in hosts {
            if !self.lines.is_empty() {
                self.lines.push(String::new());
            }
            let title = pid.map_or_else(|| host.to_string(), |pid| format!("{host} pid {pid}"));
            match snapshot {
                Ok(snapshot) => self.host(&title, snapshot),
                Err(error) => {
                    self.line("", TITLE, &title, None, "");
                    self.line("  ", BAD, &format!("{error:#}"), None, "");
                }
            }
        }
        self.lines
    }

    fn host(&mut self, title: &str, host: &HostSnapshot) {
        self.line("", TITLE, title, Some(host.tree.age()), "");
        if self.extent == Extent::Work {
            for location in &host.locations {
                self.work(location, None, "");
            }
        }
        for plugin in host.locations.iter().flat_map(|location| &location.plugins) {
            if let Some(error) = &plugin.error {
                self.line("│ ", BAD, &format!("plugin {} failed:", plugin.id), None, error);
            }
        }
        if self.extent != Extent::Work {
            host.sessions().for_each(|session| self.waits(session));
        }
        for Blocker { path, node, .. } in host.blockers() {
            // The end of a path says the most, so it is read from the inside out.
            let names = path.iter().skip(1).rev().filter(|name| !PLUMBING.contains(&name.as_str()));
            let names = names.map(String::as_str).collect::<Vec<_>>().join(" in ");
            self.line("│ ", BAD, "a close waits for", None, "");
            self.line("│   ", PLAIN, &names, None, "");
            self.line("│   ", QUIET, &format!("from {}", node.location()), None, "");
        }
        if self.extent != Extent::Work {
            self.tree(&host.tree, &details(host));
        }
    }

    /// The sessions under `parent`, each followed by its jobs and its subagents.
    fn work(&mut self, location: &LocationSnapshot, parent: Option<&SessionId>, indent: &str) {
        let is_open = |id: &&SessionId| location.sessions.iter().any(|open| open.session == **id);
        for session in &location.sessions {
            if session.parent.as_ref().filter(is_open) != parent {
                continue;
            }
            let (style, mut note) = match &session.hold {
                _ if session.closing => (BAD, "stopping".to_owned()),
                Some(hold) => (WAITING, format!("is held, {}", time_left(hold))),
                None => (TITLE, describe_session(session)),
            };
            if parent.is_none() {
                note += &format!("  {}", location.cwd.display());
            }
            self.line(indent, style, session.session.as_str(), None, &note);
            let indent = format!("{indent}  ");
            for job in &session.jobs {
                let age = Some(Duration::from_millis(job.duration_ms));
                let note = match job.kind {
                    _ if job.state.has_ended() => describe_job(job),
                    JobKind::Service => format!("[service] {}", job.label),
                    _ => job.label.clone(),
                };
                self.line(&indent, JOB, job.job.as_str(), age, &note);
            }
            self.work(location, Some(&session.session), &indent);
        }
    }

    fn waits(&mut self, session: &SessionSnapshot) {
        let id = &session.session;
        if session.closing {
            let jobs: Vec<_> = session.jobs.iter().filter(|job| !job.state.has_ended()).collect();
            if !jobs.is_empty() {
                self.line("│ ", BAD, &format!("{id} is stopping"), None, "");
            }
            for job in jobs {
                self.line("│   ", JOB, job.job.as_str(), None, &job.label);
            }
        } else if let Some(hold) = &session.hold {
            self.line("│ ", WAITING, &format!("{id} is held"), None, &time_left(hold));
            for task in &hold.tasks {
                self.line("│   ", JOB, task.id.as_str(), None, &task.label);
            }
            if hold.tasks.is_empty() {
                self.line("│   ", PLAIN, "until a turn gives a fresh answer", None, "");
            }
        }
    }

    fn tree(&mut self, top: &Snapshot, details: &Details) {
        let [branch, last, through, blank] = match self.columns < ROOMY {
            true => ["├ ", "└ ", "│ ", "  "],
            false => ["├─ ", "└─ ", "│  ", "   "],
        };
        // For each level, the siblings still to come, in reverse.
        let mut levels = vec![self.children(top)];
        let mut parents = vec![None];
        while let Some(siblings) = levels.last_mut() {
            let Some(node) = siblings.pop() else {
                levels.pop();
                parents.pop();
                continue;
            };
            let own = if siblings.is_empty() { last } else { branch };
            // A deep tree gives up its outer guides, so that names keep most of the line.
            let above = &levels[..levels.len() - 1];
            let room = self.columns / 3 / branch.width();
            let mut guides: String = (above[above.len().saturating_sub(room)..].iter())
                .map(|rest| if rest.is_empty() { blank } else { through })
                .collect();
            if above.len() > room {
                guides =
                    guides.chars().enumerate().map(|(n, c)| if n == 0 { '…' } else { c }).collect();
            }
            let known = details.get(node.name());
            self.node(&(guides + own), &node, known, parents.last().copied().flatten());
            parents.push(known);
            levels.push(self.children(&node));
        }
    }

    /// The nodes to show under `parent`, the youngest first.
    fn children(&self, parent: &Snapshot) -> Vec<Snapshot> {
        let mut pending: Vec<_> = parent.children().collect();
        let mut shown = Vec::new();
        while let Some(node) = pending.pop() {
            let is_chore = PLUMBING.contains(&node.name()) || node.name().starts_with("observer ");
            let is_idle = node.state() == NodeState::Open || node.children().next().is_some();
            if self.extent != Extent::All && is_chore && is_idle {
                pending.extend(node.children());
            } else {
                shown.push(node);
            }
        }
        shown
    }

    fn node(
        &mut self,
        guides: &str,
        node: &Snapshot,
        known: Option<&Detail>,
        parent: Option<&Detail>,
    ) {
        let (mut style, mut notes) = (known.map_or(PLAIN, |known| known.style), Vec::new());
        if node.state() != NodeState::Open || node.kind() == NodeKind::Finalizer {
            style = BAD;
            notes.extend((node.kind() != NodeKind::Finalizer).then(|| node.state().to_string()));
        }
        notes.extend(known.map(|known| known.note.clone()));
        let job = parent.filter(|_| node.name().starts_with("process "));
        notes.extend(job.map(|job| job.processes.clone()));
        notes.retain(|note| !note.is_empty());
        if self.extent == Extent::All {
            notes.push(format!("{} at {}", node.kind(), node.location()));
        }
        // The ids of sessions and jobs say what they are.
        let id = node.name().split_once(' ').filter(|_| known.is_some()).map(|(_, id)| id);
        self.line(guides, style, id.unwrap_or(node.name()), Some(node.age()), &notes.join(", "));
    }

    /// When room is short the note goes first, then the end of the name, and the age last.
    fn line(&mut self, guides: &str, style: Style, name: &str, age: Option<Duration>, note: &str) {
        let guides = clip(guides, self.columns);
        let room = self.columns - guides.width();
        let age = age.map(|age| format!(" {}", brief(age))).filter(|age| age.len() < room);
        let age = age.unwrap_or_default();
        let name = one_line(name, room - age.len());
        let note = match (room - age.len()).saturating_sub(name.width() + 2) {
            room @ 4.. if !note.is_empty() => format!("  {}", one_line(note, room)),
            _ => String::new(),
        };
        let (quiet, style) = if self.colour { (QUIET, style) } else { (PLAIN, PLAIN) };
        self.lines.push(format!(
            "{quiet}{guides}{quiet:#}{style}{name}{style:#}{quiet}{age}{quiet:#}{note}"
        ));
    }
}

fn time_left(hold: &HoldInfo) -> String {
    let left = hold.ceiling_left_ms.map(|left| brief(Duration::from_millis(left)));
    left.map_or("no ceiling".to_owned(), |left| format!("{left} left"))
}

fn details(host: &HostSnapshot) -> Details {
    let mut details = Details::new();
    for session in host.sessions() {
        let detail =
            Detail { style: TITLE, note: describe_session(session), processes: String::new() };
        details.insert(format!("session {}", session.session), detail);
        for job in &session.jobs {
            let processes = session.processes.get(&job.job).into_iter().flatten();
            let processes: Vec<_> =
                processes.map(|one| format!("{} {}", one.pid, one.name)).collect();
            let detail =
                Detail { style: JOB, note: describe_job(job), processes: processes.join(", ") };
            details.insert(format!("job {}", job.job), detail);
        }
    }
    details
}

fn describe_session(session: &SessionSnapshot) -> String {
    let doing = match session {
        SessionSnapshot { closing: true, .. } => None,
        SessionSnapshot { pending_approvals: 1.., .. } => Some("in a turn, waits for approval"),
        SessionSnapshot { in_turn: true, .. } => Some("in a turn"),
        SessionSnapshot { hold: Some(_), .. } => Some("held"),
        _ => Some("idle"),
    };
    let unread = (session.unread_notices > 0).then(|| format!("{} unread", session.unread_notices));
    let subagent = session.parent.as_ref().map(|_| "subagent");
    let notes = [session.agent.as_deref(), subagent, doing, unread.as_deref()];
    notes.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn describe_job(job: &JobStatus) -> String {
    let processes = match job.live_processes {
        0 => None,
        1 => Some("1 process".to_owned()),
        count => Some(format!("{count} processes")),
    };
    let notes = [
        job.state.has_ended().then(|| state_of(job)),
        (job.kind == JobKind::Service).then(|| "service".to_owned()),
        job.detached.then(|| "detached".to_owned()),
        processes,
    ];
    match notes.into_iter().flatten().collect::<Vec<_>>().join(", ") {
        notes if notes.is_empty() => job.label.clone(),
        notes => format!("[{notes}] {}", job.label),
    }
}
