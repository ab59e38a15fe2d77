//! The `cd` and `export` that last for a session.
//!
//! Each call has a shell of its own. A foreground one writes its directory and its exports to a file
//! as it exits, and what differs from its start is applied to the session's later calls.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::{Mutex, MutexGuard};
use scopetree_process::Command;

use super::exports;

pub(super) type Environment = BTreeMap<OsString, OsString>;

/// Runs `$2` unchanged and saves to `$1`: after the script, or from a trap if that exits. Either
/// alone would miss a script that calls `exit`, or one that sets its own trap. It is one line, so
/// that errors give the script's own line numbers.
const WRAPPER: &str = "__scopetree_file=$1 __scopetree_script=$2; shift 2; \
    __scopetree_save() { set +x; trap - ERR || :; [ -s \"$__scopetree_file\" ] || \
    { command pwd; command printf '\\0'; export -p; command printf '\\0'; } \
    >|\"$__scopetree_file\" || :; return \"$1\"; }; \
    trap '{ __scopetree_save 0; } 2>/dev/null' EXIT; \
    eval \"$__scopetree_script\"; { __scopetree_save $?; } 2>/dev/null";
/// Commands that can change the shell that runs them.
const BUILTINS: &str = ". builtin cd command declare eval export getopts let mapfile popd printf \
    pushd read readarray readonly source time trap typeset unset";
/// Variables that a shell changes by itself.
const VOLATILE: &[&str] = &["_", "BASHOPTS", "PS1", "PS2", "PWD", "SHELLOPTS", "SHLVL"];
/// The OS refuses a longer argument or variable than about twice this.
const LONGEST_STRING: usize = 64 << 10;
/// Past this, exports are not kept: too large an environment would fail every later call.
const MAX_EXPORTED: usize = 256 << 10;
const MAX_FILE: u64 = 16 << 20;

/// What a session's calls have changed.
#[derive(Debug, Default)]
pub(super) struct Memory(Mutex<Changes>);

#[derive(Debug, Default)]
pub(super) struct Changes {
    pub(super) cwd: Option<PathBuf>,
    /// `None` for a variable that was unset.
    env: BTreeMap<OsString, Option<OsString>>,
}

impl Memory {
    pub(super) fn lock(&self) -> MutexGuard<'_, Changes> {
        self.0.lock()
    }
}

impl Changes {
    pub(super) fn apply_to(&self, environment: &mut Environment) {
        for (name, value) in &self.env {
            match value {
                Some(value) => environment.insert(name.clone(), value.clone()),
                None => environment.remove(name),
            };
        }
    }

    fn set(&mut self, name: &OsString, value: Option<&OsString>) {
        let size =
            |name: &OsString, value: Option<&OsString>| name.len() + value.map_or(0, |v| v.len());
        let others = self.env.iter().filter(|(other, _)| *other != name);
        let used: usize = others.map(|(name, value)| size(name, value.as_ref())).sum();
        let needed = size(name, value);
        if value.is_none() || (needed <= LONGEST_STRING && used + needed <= MAX_EXPORTED) {
            self.env.insert(name.clone(), value.cloned());
        }
    }
}

/// Whether a script is more than one plain command. One that is not runs without the wrapper, so
/// the shell can hand its process over, and a signal that ends the command shows as a signal.
pub(super) fn may_change_the_shell(script: &str) -> bool {
    let command = script.split_whitespace().next().unwrap_or_default();
    script.trim_end().contains([';', '&', '|', '\n', '$'])
        || !command.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c))
        || BUILTINS.split(' ').any(|builtin| builtin == command)
}

/// One call's part in the session's memory.
#[derive(Debug)]
pub(super) struct Recording {
    file: PathBuf,
    /// `None` once the call is over.
    start: Mutex<Option<Start>>,
}

#[derive(Debug)]
pub(super) struct Start {
    pub(super) memory: Arc<Memory>,
    pub(super) cwd: PathBuf,
    pub(super) environment: Environment,
}

impl Recording {
    pub(super) fn new(job_dir: &Path, start: Start) -> Self {
        Self { file: job_dir.join("shell-state"), start: Mutex::new(Some(start)) }
    }

    pub(super) fn command(&self, script: &str) -> Command {
        if script.len() <= LONGEST_STRING {
            return Command::shell(WRAPPER).arg(&self.file).arg(script);
        }
        let quoted = script.replace('\'', r"'\''");
        Command::shell(format!("set -- \"$1\" '{quoted}'; {WRAPPER}")).arg(&self.file)
    }

    /// Applies what the shell has saved, if this is the first call, and deletes the file.
    pub(super) fn collect(&self) {
        // Held throughout, so that whoever comes second finds the changes applied.
        let mut start = self.start.lock();
        let mut saved = Vec::new();
        let _ = File::open(&self.file).and_then(|file| file.take(MAX_FILE).read_to_end(&mut saved));
        let _ = fs::remove_file(&self.file);
        let parts: Vec<_> = saved.split(|byte| *byte == 0).collect();
        if let (Some(start), [[cwd @ .., b'\n'], listing, []]) = (start.take(), &parts[..]) {
            start.remember(os_string(cwd).into(), listing);
        }
    }
}

impl Start {
    fn remember(self, cwd: PathBuf, listing: &[u8]) {
        let listed = exports::parse(listing);
        let end: Environment = listed.iter().map(|(k, v)| (os_string(k), os_string(v))).collect();
        let moved = cwd.canonicalize().is_ok_and(|cwd| self.cwd.canonicalize().ok() != Some(cwd));
        let mut changes = self.memory.lock();
        if moved {
            changes.cwd = Some(cwd);
        }
        for name in end.keys().chain(self.environment.keys()).filter(|name| is_lasting(name)) {
            if end.get(name) != self.environment.get(name) {
                changes.set(name, end.get(name));
            }
        }
    }
}

/// A shell passes on a variable whose name it cannot spell, but does not list it.
fn is_lasting(name: &OsString) -> bool {
    name.to_str().is_some_and(|name| {
        name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && name.starts_with(|c: char| !c.is_ascii_digit())
            && !name.starts_with("__scopetree")
            && !VOLATILE.contains(&name)
    })
}

fn os_string(bytes: &[u8]) -> OsString {
    #[cfg(unix)]
    return std::os::unix::ffi::OsStringExt::from_vec(bytes.to_vec());
    #[cfg(not(unix))]
    return String::from_utf8_lossy(bytes).into_owned().into();
}
