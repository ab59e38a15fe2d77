//! The variables that a job gets in place of the host's.

use std::{collections::BTreeMap, ffi::OsString};

pub(super) type Environment = BTreeMap<OsString, OsString>;

/// Python would hold its output back, since that goes to a pipe.
const ALWAYS: &[(&str, &str)] = &[("PYTHONUNBUFFERED", "1")];
/// What the job's screen emulates, whichever terminal the host has. Python's newer REPL would
/// redraw its line at each key, and indent what is already indented.
const ON_A_TERMINAL: &[(&str, &str)] = &[("PYTHON_BASIC_REPL", "1"), ("TERM", "xterm-256color")];
/// Nobody can use an editor or a pager, or answer a password prompt.
const UNATTENDED: &[(&str, &str)] = &[
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("EDITOR", "true"),
    ("GIT_EDITOR", "true"),
    ("GIT_PAGER", "cat"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("PAGER", "cat"),
    ("VISUAL", "true"),
];
/// Each variable, and those that programs prefer to it. Their defaults must not hide a choice.
const OUTRANKED: &[(&str, &[&str])] = &[
    ("EDITOR", &["GIT_EDITOR", "VISUAL"]),
    ("VISUAL", &["GIT_EDITOR"]),
    ("PAGER", &["GIT_PAGER"]),
];

/// Puts the defaults over `inherited`, and over those what was `chosen`, where `None` unsets.
pub(super) fn layered(
    inherited: impl Iterator<Item = (OsString, OsString)>,
    has_terminal: bool,
    chosen: BTreeMap<OsString, Option<OsString>>,
) -> Environment {
    let mut environment: Environment = inherited.collect();
    let defaults = ALWAYS.iter().chain(if has_terminal { ON_A_TERMINAL } else { UNATTENDED });
    environment.extend(defaults.map(|(name, value)| (name.into(), value.into())));
    for (name, preferred) in OUTRANKED {
        if chosen.get(&OsString::from(name)).is_some_and(Option::is_some) {
            environment.retain(|name, _| preferred.iter().all(|preferred| name != preferred));
        }
    }
    for (name, value) in chosen {
        match value {
            Some(value) => environment.insert(name, value),
            None => environment.remove(&name),
        };
    }
    environment
}
