//! All that is known of a process tree, and its form on the control socket and on disk.

use std::fmt::Write;

/// A report names at most this many processes.
pub(crate) const MAX_NAMED: usize = 64;

/// A process. The start time tells it from a later one with the same pid.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Identity {
    pub(crate) pid: i32,
    pub(crate) started: u64,
    pub(crate) name: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Report {
    pub(crate) supervisor: i32,
    /// Zero until the leader has started.
    pub(crate) leader: i32,
    /// The OS's code for why the log could not be created.
    pub(crate) log_error: Option<i32>,
    /// The OS's code for why the leader could not be started.
    pub(crate) launch_error: Option<i32>,
    /// The OS's code for why output was dropped before the cap.
    pub(crate) capture_error: Option<i32>,
    pub(crate) written: u64,
    /// The leader's status, as `waitpid` encodes it.
    pub(crate) exit: Option<i32>,
    pub(crate) output_ended: bool,
    pub(crate) tree_empty: bool,
    /// How long it took until the leader had exited and the output had ended.
    pub(crate) ran_ms: Option<u64>,
    /// A stop began before then.
    pub(crate) stopped: bool,
    /// How many stops have given up.
    pub(crate) failed_stops: u64,
    /// Who was alive when the leader exited, or when a stop last gave up.
    pub(crate) left: Vec<Identity>,
    /// The supervisor ended without saying that the tree was empty. Never sent.
    pub(crate) lost: bool,
}

impl Report {
    pub(crate) fn finished(&self) -> bool {
        self.exit.is_some() && self.output_ended
    }

    /// One line: a version, then `key=value` words. Readers skip keys that they do not know.
    pub(crate) fn encode(&self) -> String {
        let flag = |set: bool| set.then_some(1);
        let fields: [(&str, Option<i64>); 12] = [
            ("supervisor", Some(self.supervisor.into())),
            ("leader", Some(self.leader.into())),
            ("log_error", self.log_error.map(i64::from)),
            ("launch_error", self.launch_error.map(i64::from)),
            ("capture_error", self.capture_error.map(i64::from)),
            ("written", Some(self.written.cast_signed())),
            ("exit", self.exit.map(i64::from)),
            ("output_ended", flag(self.output_ended)),
            ("tree_empty", flag(self.tree_empty)),
            ("ran_ms", self.ran_ms.map(u64::cast_signed)),
            ("stopped", flag(self.stopped)),
            ("failed_stops", Some(self.failed_stops.cast_signed())),
        ];
        let mut line = String::from("v1");
        for (key, value) in fields {
            if let Some(value) = value {
                let _ = write!(line, " {key}={value}");
            }
        }
        for Identity { pid, started, name } in self.left.iter().take(MAX_NAMED) {
            let _ =
                write!(line, " left={pid}:{started}:{}", name.replace(char::is_whitespace, "_"));
        }
        line + "\n"
    }

    pub(crate) fn decode(line: &str) -> Option<Self> {
        let mut report = Self::default();
        for word in line.strip_prefix("v1 ")?.split_ascii_whitespace() {
            let (key, value) = word.split_once('=')?;
            match key {
                "supervisor" => report.supervisor = value.parse().ok()?,
                "leader" => report.leader = value.parse().ok()?,
                "log_error" => report.log_error = value.parse().ok(),
                "launch_error" => report.launch_error = value.parse().ok(),
                "capture_error" => report.capture_error = value.parse().ok(),
                "written" => report.written = value.parse().ok()?,
                "exit" => report.exit = value.parse().ok(),
                "output_ended" => report.output_ended = true,
                "tree_empty" => report.tree_empty = true,
                "ran_ms" => report.ran_ms = value.parse().ok(),
                "stopped" => report.stopped = true,
                "failed_stops" => report.failed_stops = value.parse().ok()?,
                "left" => {
                    let mut parts = value.splitn(3, ':');
                    report.left.push(Identity {
                        pid: parts.next()?.parse().ok()?,
                        started: parts.next()?.parse().ok()?,
                        name: parts.next()?.to_owned(),
                    });
                }
                _ => {}
            }
        }
        Some(report)
    }
}
