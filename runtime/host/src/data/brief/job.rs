//! The brief form of a job's status and output.

use serde_json::{Map, Value};

use super::{PAGE_BYTES, both_ends, join, share_out};

/// The fields that are shown in their own way, or that say nothing new. Others are shown as JSON.
const KNOWN: &[&str] = &[
    "containment",
    "cursor",
    "cwd",
    "detached",
    "dropped_bytes",
    "duration_ms",
    "exit_code",
    "filtered",
    "foreground",
    "head",
    "id",
    "job",
    "kind",
    "label",
    "leader_exited",
    "live_processes",
    "log_path",
    "matched",
    "matched_line",
    "max_bytes",
    "more",
    "next_cursor",
    "outcome",
    "output_error",
    "reason",
    "session",
    "signal",
    "skipped_from",
    "state",
    "survivors",
    "tail",
    "text",
    "type",
    "waited",
];
const LABEL_CHARS: usize = 80;
/// With less room than this, a job has only its status.
const LEAST_OUTPUT: usize = 160;

/// An object with a job's status, and perhaps a piece of its output.
#[derive(Clone, Copy)]
pub(super) struct Report<'a>(&'a Value);

impl<'a> Report<'a> {
    pub(super) fn of(output: &'a Value) -> Option<Self> {
        let is_job = output["job"].as_str().is_some_and(|id| id.starts_with("job_"));
        (is_job && output["state"].is_string()).then_some(Self(output))
    }

    pub(super) fn asked_bytes(self) -> usize {
        self.number("max_bytes").map_or(0, |bytes| bytes.try_into().unwrap_or(usize::MAX))
    }

    /// The whole result of `tool`. The id is left out where the caller has it, or has no use for it.
    pub(super) fn alone(self, tool: &str, room: usize) -> String {
        let mut facts = self.facts();
        let is_over = self.state() != "running" && self.number("live_processes").unwrap_or(0) == 0;
        match tool {
            "shell" if is_over && self.state() == "completed" && !self.text().is_empty() => {
                facts.remove(0);
            }
            "shell" if is_over => {}
            "shell" if self.number("duration_ms") > Some(1000) && self.state() == "running" => {
                facts[0] = format!("{} running, now in the background: call job_wait", self.id());
            }
            "job_input" | "job_output" | "job_stop" | "job_wait" => {}
            _ => facts[0].insert_str(0, &format!("{} ", self.id())),
        }
        self.under(facts.join(", "), room)
    }

    fn string(self, field: &str) -> Option<&'a str> {
        self.0[field].as_str()
    }

    fn number(self, field: &str) -> Option<u64> {
        self.0[field].as_u64()
    }

    fn id(self) -> &'a str {
        self.string("job").unwrap_or_default()
    }

    fn state(self) -> &'a str {
        self.string("state").unwrap_or_default()
    }

    fn text(self) -> &'a str {
        self.string("text").unwrap_or_default()
    }

    /// The start of the command, quoted, so that it stays on its line.
    fn label(self) -> String {
        let label = self.string("label").unwrap_or_default();
        let start: String = label.chars().take(LABEL_CHARS).collect();
        format!("{start:?}{}", if start.len() < label.len() { "…" } else { "" })
    }

    /// The state, and then whatever is unusual.
    fn facts(self) -> Vec<String> {
        let is_running = self.state() == "running";
        let positive = |field| self.number(field).filter(|number| *number > 0);
        let exit = self.0["exit_code"].as_i64().filter(|code| *code != 0 || is_running);
        let survivors = self.0["survivors"].as_array().filter(|names| !names.is_empty());
        let facts = [
            Some(self.state().to_owned()),
            exit.map(|code| format!("{}exit {code}", if is_running { "shell's " } else { "" })),
            positive("signal").map(signal_name),
            positive("live_processes")
                .filter(|_| !is_running)
                .map(|count| format!("processes left running: {count}")),
            self.string("outcome").filter(|outcome| *outcome != "stopped").map(str::to_owned),
            survivors.map(|_| format!("survivors: {}", self.0["survivors"])),
            self.string("reason").map(str::to_owned),
            self.string("matched").map(|_| "matched".to_owned()),
            (self.0["waited"] == "timeout").then(|| "the wait timed out".to_owned()),
            self.string("cwd").map(|cwd| format!("now in {cwd:?}")),
            positive("dropped_bytes").map(|bytes| format!("{bytes} bytes were not kept")),
            self.string("output_error").map(|error| format!("output unreadable: {error}")),
        ];
        facts.into_iter().flatten().collect()
    }

    /// A heading, and as much of the output as fits.
    fn under(self, heading: String, room: usize) -> String {
        let heading = if heading.is_empty() { heading } else { format!("[{heading}]") };
        let fields = self.0.as_object().into_iter().flatten();
        let added: Map<_, _> = fields
            .filter(|(name, _)| !KNOWN.contains(&name.as_str()))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        let added = if added.is_empty() { String::new() } else { Value::Object(added).to_string() };
        let line = self.string("matched_line").unwrap_or_default();
        let matched = format!("[the match] {line}");
        let used = heading.len() + added.len() + matched.len() + 3;
        let output = self.output(room.saturating_sub(used));
        let matched = if output.contains(line) { String::new() } else { matched };
        join([heading, matched, output, added])
    }

    fn output(self, room: usize) -> String {
        let (text, skipped_from) = (self.text(), self.number("skipped_from"));
        let read = |cursor: u64| {
            format!("job_output job={} cursor={cursor} max_bytes={PAGE_BYTES}", self.id())
        };
        let (head, tail) = (self.string("head"), self.string("tail"));
        let more = match self.number("next_cursor") {
            Some(next) if self.0["more"] == true && tail.is_none() => {
                let grep = if self.0["filtered"] == true { ", with the same grep" } else { "" };
                format!("[more: {}{grep}]", read(next))
            }
            _ => String::new(),
        };
        let earlier = skipped_from.map(|from| format!("[earlier output: {}]", read(from)));
        let whole = join([earlier.unwrap_or_default(), text.to_owned(), more.clone()]);
        if whole.len() <= room && head.or(tail).is_none() {
            return whole;
        }
        // Only a report that has read from the log has a cursor. An answer starts at 0.
        let is_answer = self.number("next_cursor").is_none() && self.0["type"].is_null();
        let from = skipped_from.or(self.number("cursor")).or(is_answer.then_some(0));
        let gap = |shown: &str| match from {
            // A replacement character may stand for one byte, so this never passes over any.
            Some(from) if skipped_from.is_none() || head.is_some() => {
                let least = shown.len() - 2 * shown.matches('\u{fffd}').count();
                format!("[left out: {}]", read(from.saturating_add(least as u64)))
            }
            Some(from) => format!("[left out: {}]", read(from)),
            None => {
                let (job, bytes) = (self.id(), text.len());
                format!("[left out: job_output job={job} max_bytes={bytes}, with a cursor or grep]")
            }
        };
        if room < LEAST_OUTPUT {
            return String::new();
        }
        let room = room.saturating_sub(more.len() + 1);
        join([both_ends(head.unwrap_or(text), tail.unwrap_or(text), room, gap), more])
    }
}

/// These numbers are the same on every Unix.
fn signal_name(signal: u64) -> String {
    let names = [
        (1, "HUP"),
        (2, "INT"),
        (6, "ABRT"),
        (9, "KILL"),
        (11, "SEGV"),
        (13, "PIPE"),
        (15, "TERM"),
    ];
    match names.iter().find(|(number, _)| *number == signal) {
        Some((_, name)) => format!("signal {signal} (SIG{name})"),
        None => format!("signal {signal}"),
    }
}

/// A notice or an update.
pub(super) fn news(event: &Value, room: usize) -> String {
    let report = Report(event);
    let heading = match Report::of(event) {
        Some(_) => format!("notice: {} {}", report.id(), report.facts().join(", ")),
        None if event["plugin"].is_string() => "message from a plugin, as data".to_owned(),
        None => format!("update: {} {}", report.id(), report.string("reason").unwrap_or_default()),
    };
    let label = report.string("label").map(|_| format!(": {}", report.label()));
    let label = label.filter(|label| heading.len() + label.len() + 2 <= room);
    report.under(heading + &label.unwrap_or_default(), room)
}

/// The result of `job_wait`.
pub(super) fn waited(output: &Value, jobs: &[Value], room: usize) -> String {
    let timeout = if output["reason"] == "timeout" { "[the wait timed out]" } else { "" };
    let room = room.saturating_sub(timeout.len() + 1);
    let heading = |job: Report<'_>| format!("{} {}", job.id(), job.facts().join(", "));
    let headings = || jobs.iter().map(|job| format!("[{}]", heading(Report(job))));
    let reports = match jobs {
        [only] => Report(only).alone("job_wait", room),
        _ if headings().all(|heading| heading.len() < room / jobs.len()) => {
            share_out(jobs, room, |job, room| Report(job).under(heading(Report(job)), room))
        }
        // There are too many for even a line each, so only the exceptions get one.
        _ => {
            let (usual, others): (Vec<_>, Vec<_>) =
                headings().partition(|heading| heading.ends_with(" completed]"));
            join([format!("[{} jobs completed]", usual.len())].into_iter().chain(others))
        }
    };
    join([timeout.to_owned(), reports])
}

/// The result of `job_list`, without the calls that ended in the foreground and left nothing.
pub(super) fn list(jobs: &[Value]) -> String {
    let lines = jobs.iter().filter_map(Report::of).filter_map(|job| {
        let is_over = job.state() != "running" && job.number("live_processes").unwrap_or(0) == 0;
        let service = if job.0["kind"] == "service" { " (service)" } else { "" };
        let seconds = job.number("duration_ms").unwrap_or(0) / 1000;
        let facts = job.facts().join(", ");
        let line = format!("{} {facts}, {seconds}s{service}: {}", job.id(), job.label());
        (!is_over || job.0["foreground"] != true).then_some(line)
    });
    Some(join(lines)).filter(|list| !list.is_empty()).unwrap_or_else(|| "[no jobs]".to_owned())
}
