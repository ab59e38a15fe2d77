//! A query as people read it.

use std::collections::HashMap;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use scopetree_host::{Event, HoldInfo, JobState, JobStatus, Notice, Outcome, Rebuild, Released};
use scopetree_host::{Session, SessionId};
use serde::Deserialize;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use super::activity::Activity;
use crate::console;
use crate::text::{brief, clip, one_line, printable};

const PLAIN: Style = Style::new();
const QUIET: Style = Style::new().dimmed();
const CALL: Style = AnsiColor::Cyan.on_default();
const GOOD: Style = AnsiColor::Green.on_default();
const BAD: Style = AnsiColor::Red.on_default();
const WAITING: Style = AnsiColor::Yellow.on_default();

/// For a file or a pipe.
const DEFAULT_COLUMNS: usize = 160;
const REMEMBERED_LABELS: usize = 4096;
/// The arguments that say the most about a call, ours and Claude Code's.
const TELLING: &[&str] = &["command", "prompt", "job", "jobs", "file_path", "pattern", "url"];

/// Turns events into text. A subagent's calls and notices are indented, and its words left out:
/// they come back as its answer.
pub(super) struct View {
    session: SessionId,
    out: String,
    mid_line: bool,
    /// Whether the answer that is now last has been streamed.
    answer_shown: bool,
    /// Of jobs that were seen running, for the result to say what was cut off.
    labels: HashMap<String, String>,
    /// A hold has begun that output without a live line has yet to mention.
    newly_held: bool,
    activity: Activity,
}

impl View {
    pub(super) fn new(session: SessionId) -> Self {
        Self {
            session,
            out: String::new(),
            labels: HashMap::new(),
            mid_line: false,
            answer_shown: false,
            newly_held: false,
            activity: Activity::new(),
        }
    }

    pub(super) fn render(&mut self, event: &Event) -> String {
        self.activity.observe(event);
        match event {
            Event::Started { session, .. } => {
                self.line(None, QUIET, "", &format!("session {session}"))
            }
            Event::Text { session, text, .. } if *session == self.session => self.stream(text),
            Event::ToolCall { session, tool, input, .. } => {
                self.line(Some(session), CALL, &format!("→ {}", one_line(tool, 64)), &gist(input));
            }
            Event::ToolResult { session, tool, output, is_error, .. } => {
                self.tool_result(session, tool, output, *is_error);
            }
            Event::Notice(notice) => self.notice(notice),
            Event::JobUpdate(update) => {
                self.line(
                    Some(&update.session),
                    WAITING,
                    &format!("● {}", update.job),
                    &update.text,
                );
            }
            Event::Woken { session, text, .. } => self.line(Some(session), WAITING, "● wake", text),
            Event::PluginMessage(told) => {
                self.answer_shown &= !told.rejects_answer || told.session != self.session;
                let head = format!("● {}", one_line(&told.plugin, 64));
                self.line(Some(&told.session), WAITING, &head, &told.text);
            }
            Event::Held { .. } => {
                self.end_line();
                self.newly_held = true;
            }
            // Such a message comes between whole replies, which would otherwise run together.
            Event::Backend { .. } => self.end_line(),
            Event::Retry { session, .. } if *session == self.session => {
                self.answer_shown = false;
                self.line(None, QUIET, "● retry", "");
            }
            Event::Compacted { session, tokens_before, tokens_after, .. } => {
                let sizes = format!("from about {tokens_before} tokens to {tokens_after}");
                self.line(Some(session), QUIET, "● compacted", &sizes);
            }
            Event::Plugins(rebuild) => self.plugins(rebuild),
            Event::Warning { message, .. } => tracing::warn!("{message}"),
            Event::Result(outcome) => self.result(outcome),
            _ => {}
        }
        std::mem::take(&mut self.out)
    }

    /// What the turn is busy with, or what holds the answer. Where a line cannot be redrawn, each
    /// hold is added to `text` once.
    pub(super) async fn live_line(
        &mut self,
        session: &Session,
        text: &mut String,
    ) -> Option<String> {
        let (hold, newly_held) = (session.hold(), std::mem::take(&mut self.newly_held));
        for task in hold.iter().flat_map(|hold| &hold.tasks) {
            self.remember(task.id.as_str(), &task.label);
        }
        // The last column would wrap on some terminals.
        let Some(columns) = console::columns().map(|columns| columns.saturating_sub(1)) else {
            if newly_held && !self.mid_line {
                *text += &(hold_line(&hold?, DEFAULT_COLUMNS) + "\n");
            }
            return None;
        };
        Some(match self.activity.describe(session).await {
            Some(activity) => paint(QUIET, &one_line(&activity, columns)),
            None => paint(WAITING, &hold_line(&hold?, columns)),
        })
    }

    fn remember(&mut self, job: &str, label: &str) {
        if self.labels.len() >= REMEMBERED_LABELS {
            self.labels.clear();
        }
        self.labels.entry(job.into()).or_insert_with(|| one_line(label, DEFAULT_COLUMNS));
    }

    fn stream(&mut self, text: &str) {
        let text = printable(text);
        if let Some(last) = text.chars().next_back() {
            (self.mid_line, self.answer_shown) = (last != '\n', true);
            self.out += &text;
        }
    }

    fn end_line(&mut self) {
        if std::mem::take(&mut self.mid_line) {
            self.out.push('\n');
        }
    }

    /// One line that fits: a `head` in `style`, and as much `detail` as there is room for.
    fn line(&mut self, session: Option<&SessionId>, style: Style, head: &str, detail: &str) {
        self.end_line();
        let columns = console::columns().unwrap_or(DEFAULT_COLUMNS);
        let indent = if session.is_some_and(|id| *id != self.session) { "  │ " } else { "" };
        let head = clip(&format!("{indent}{}", printable(head)), columns);
        let gap = if head.is_empty() { "" } else { " " };
        let detail = one_line(detail, columns.saturating_sub(head.width() + gap.len()));
        let gap = if detail.is_empty() { "" } else { gap };
        let detail = paint(if head.is_empty() || style == QUIET { QUIET } else { PLAIN }, &detail);
        self.out += &format!("{}{gap}{detail}\n", paint(style, &head));
    }

    fn tool_result(&mut self, session: &SessionId, tool: &str, output: &Value, is_error: bool) {
        self.answer_shown &= *session != self.session;
        let (head, text) = (format!("← {}", one_line(tool, 64)), output["text"].as_str());
        if is_error {
            let why = output["error"]["message"].as_str().or(text);
            let why = why.map_or_else(|| output.to_string(), str::to_owned);
            return self.line(Some(session), BAD, &format!("{head} failed:"), &why);
        }
        let detail = match (JobStatus::deserialize(output), text) {
            (Ok(status), text) if status.state.has_ended() => ending(&status, text.unwrap_or("")),
            (Ok(status), text) => {
                self.remember(status.job.as_str(), &status.label);
                format!("{} is running{}", status.job, last_words(text.unwrap_or("")))
            }
            (_, Some(text)) => text.to_owned(),
            _ => match output["jobs"].as_array() {
                Some(jobs) => {
                    let statuses = jobs.iter().filter_map(|job| JobStatus::deserialize(job).ok());
                    let states = statuses.map(|status| format!("{} {}", status.job, status.state));
                    states.collect::<Vec<_>>().join(", ")
                }
                None => gist(output),
            },
        };
        self.line(Some(session), QUIET, &head, &detail);
    }

    fn notice(&mut self, Notice { session, status, text, .. }: &Notice) {
        let (style, mark) = match status.state {
            JobState::Completed => (GOOD, "✓"),
            JobState::Stopped => (WAITING, "■"),
            _ => (BAD, "✗"),
        };
        let columns = console::columns().unwrap_or(DEFAULT_COLUMNS);
        let head = format!("{mark} {}", one_line(&status.label, columns / 3));
        self.line(Some(session), style, &head, &ending(status, text));
    }

    fn plugins(&mut self, rebuild: &Rebuild) {
        let Rebuild { kept, closed, started, failed, .. } = rebuild;
        let first = kept.is_empty() && closed.is_empty();
        if failed.is_empty() && (first || closed.is_empty() && started.is_empty()) {
            return;
        }
        let (restarted, started): (Vec<_>, Vec<_>) =
            started.iter().cloned().partition(|id| closed.contains(id));
        let closed = closed.iter().filter(|id| !restarted.contains(id)).cloned().collect();
        let groups = [
            ("failed", failed),
            ("restarted", &restarted),
            ("started", &started),
            ("closed", &closed),
            ("kept", kept),
        ];
        let groups = groups.iter().filter(|(_, ids)| !ids.is_empty());
        let groups: Vec<_> =
            groups.map(|(verb, ids)| format!("{verb} {}", ids.join(", "))).collect();
        let style = if failed.is_empty() { CALL } else { BAD };
        self.line(None, style, "↻ plugins", &groups.join("; "));
    }

    fn result(&mut self, outcome: &Outcome) {
        if !outcome.is_error && !self.answer_shown {
            self.end_line();
            self.stream(&outcome.text);
        }
        self.end_line();
        let why = caveat(outcome);
        // This must be read, so it may wrap.
        self.out.extend(why.map(|why| paint(WAITING, &format!("! {why}")) + "\n"));
        let lists = [
            ("without", &outcome.abandoned),
            ("stopped", &outcome.stopped),
            ("left running", &outcome.left_running),
        ];
        for (fate, jobs) in lists {
            for job in jobs {
                let label = self.labels.get(job.as_str()).cloned().unwrap_or_default();
                self.line(None, WAITING, &format!("  {fate} {}", one_line(job, 64)), &label);
            }
        }
        for call in &outcome.unapproved {
            let head = format!("  never approved: {}", one_line(&call.tool, 64));
            self.line(None, WAITING, &head, &gist(&call.input));
        }
        let usage = outcome.usage;
        if usage.input_tokens > 0 || usage.output_tokens > 0 {
            let cost = usage.cost_usd.map(|cost| format!(", ${cost:.4}")).unwrap_or_default();
            let cost =
                format!("{} tokens in, {} out{cost}", usage.input_tokens, usage.output_tokens);
            self.line(None, QUIET, "", &cost);
        }
    }
}

/// Why the answer is not final, if it is not.
pub(super) fn caveat(outcome: &Outcome) -> Option<&'static str> {
    match outcome.released {
        Released::Settled => None,
        Released::Ceiling => Some("the ceiling ran out, so this answer may be stale"),
        Released::DrainGrace => Some("no turn followed the tasks, so this answer may be stale"),
        Released::Interrupted => Some("interrupted"),
        _ if outcome.is_error => None,
        _ if outcome.code.is_some() => Some("this answer is not final"),
        _ => Some("the backend ended early, so this answer may be stale"),
    }
}

fn paint(style: Style, text: &str) -> String {
    let style = if text.is_empty() { PLAIN } else { console::style_for(&std::io::stdout(), style) };
    format!("{style}{text}{style:#}")
}

/// The time left is kept even when the labels do not fit.
fn hold_line(hold: &HoldInfo, columns: usize) -> String {
    let left = match hold.ceiling_left_ms.map(|ms| ms.div_ceil(1000)) {
        Some(seconds @ ..60) => format!(" ({seconds}s left)"),
        Some(seconds) => format!(" ({} left)", brief(Duration::from_secs(seconds))),
        None => " (no ceiling)".to_owned(),
    };
    let room = columns.saturating_sub(left.width());
    let awaited = match &hold.tasks[..] {
        [] => "the next turn".to_owned(),
        [task] => one_line(&task.label, room),
        tasks => {
            let share = (room.saturating_sub(22) / tasks.len()).saturating_sub(2).max(16);
            let labels: Vec<_> = tasks.iter().map(|task| one_line(&task.label, share)).collect();
            format!("{} jobs: {}", tasks.len(), labels.join("; "))
        }
    };
    clip(&(clip(&format!("⋯ waiting for {awaited}"), room) + &left), columns)
}

fn gist(input: &Value) -> String {
    match TELLING.iter().find_map(|key| input.get(key)).unwrap_or(input) {
        Value::String(text) => text.clone(),
        Value::Object(fields) if fields.is_empty() => String::new(),
        other => other.to_string(),
    }
}

fn ending(status: &JobStatus, text: &str) -> String {
    let how = match (status.exit_code, status.signal, &status.reason) {
        (Some(code @ 1..), ..) => format!(" with exit code {code}"),
        (_, Some(signal), _) => format!(" by signal {signal}"),
        (_, _, Some(reason)) => format!(" ({reason})"),
        _ => String::new(),
    };
    let took = brief(Duration::from_millis(status.duration_ms));
    format!("{}{how} after {took}{}", status.state, last_words(text))
}

fn last_words(text: &str) -> String {
    text.trim_end().lines().next_back().map(|line| format!(": {line}")).unwrap_or_default()
}
