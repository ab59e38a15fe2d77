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

impl Identity {
    /// The start time of a process that the system does not let us read about.
    pub(crate) const HIDDEN: u64 = 0;

    pub(crate) fn new(pid: i32, started: u64, name: &str) -> Self {
        Self { pid, started, name: name.replace(char::is_control, "?") }
    }

    /// Whether both are certain to be the same process. Its name may have changed.
    pub(crate) fn is(&self, other: &Self) -> bool {
        (self.pid, self.started) == (other.pid, other.started) && self.started != Self::HIDDEN
    }

    fn decode(word: &str) -> Option<Self> {
        let mut parts = word.splitn(3, ':');
        let pid = parts.next()?.parse().ok().filter(|pid| *pid > 0)?;
        Some(Self::new(pid, parts.next()?.parse().ok()?, parts.next()?))
    }
}

/// A [`Containment`](crate::Containment), as the supervisor knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Mode {
    #[default]
    Supervisor,
    Namespace,
    Watchdog,
    ProcessGroup,
    JobObject,
}

impl Mode {
    pub(crate) const ALL: [Self; 5] =
        [Self::Supervisor, Self::Namespace, Self::Watchdog, Self::ProcessGroup, Self::JobObject];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Supervisor => "supervisor",
            Self::Namespace => "namespace",
            Self::Watchdog => "watchdog",
            Self::ProcessGroup => "process_group",
            Self::JobObject => "job_object",
        }
    }

    pub(crate) fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mode| mode.name() == name)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Report {
    pub(crate) mode: Mode,
    /// Zero if there is none.
    pub(crate) supervisor: i32,
    /// Who follows the tree: the supervisor, or else the host.
    pub(crate) keeper: Option<Identity>,
    /// The first process of the tree's PID namespace.
    pub(crate) init: Option<Identity>,
    /// Where the pids and start times hold: the boot, a slash, and the PID namespace.
    pub(crate) pid_space: Option<String>,
    /// Zero until the leader has started.
    pub(crate) leader: i32,
    /// The OS's code for why the log could not be created.
    pub(crate) log_error: Option<i32>,
    /// The OS's code for why it refused the mode.
    pub(crate) refusal: Option<i32>,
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
    /// Who was alive at the last census. One is taken at the exit, and when a stop gives up.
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
        let fields: [(&str, Option<i64>); 13] = [
            ("supervisor", Some(self.supervisor.into())),
            ("leader", Some(self.leader.into())),
            ("log_error", self.log_error.map(i64::from)),
            ("refusal", self.refusal.map(i64::from)),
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
        let mut line = format!("v1 mode={}", self.mode.name());
        for (key, value) in fields {
            if let Some(value) = value {
                let _ = write!(line, " {key}={value}");
            }
        }
        if let Some(pid_space) = &self.pid_space {
            let _ = write!(line, " pid_space={pid_space}");
        }
        let left = self.left.iter().take(MAX_NAMED).map(|id| ("left", Some(id)));
        let named = [("keeper", self.keeper.as_ref()), ("init", self.init.as_ref())];
        for (key, id) in named.into_iter().chain(left) {
            if let Some(Identity { pid, started, name }) = id {
                let name = name.replace(char::is_whitespace, "_");
                let _ = write!(line, " {key}={pid}:{started}:{name}");
            }
        }
        line + "\n"
    }

    pub(crate) fn decode(line: &str) -> Option<Self> {
        let mut report = Self::default();
        for word in line.strip_prefix("v1 ")?.split_ascii_whitespace() {
            let (key, value) = word.split_once('=')?;
            match key {
                "supervisor" => report.supervisor = value.parse().ok()?,
                "mode" => report.mode = Mode::parse(value).unwrap_or_default(),
                "pid_space" => report.pid_space = Some(value.to_owned()),
                "keeper" => report.keeper = Identity::decode(value),
                "init" => report.init = Identity::decode(value),
                "refusal" => report.refusal = value.parse().ok(),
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
                "left" => report.left.push(Identity::decode(value)?),
                _ => {}
            }
        }
        Some(report)
    }
}
