//! Hands a script to its shell.
//!
//! A script that the shell outlives travels in the environment. In the arguments, it would be
//! found by its own `pgrep -f` or `pkill -f`.

use std::path::Path;

use scopetree_process::Command;

/// The OS refuses a longer argument or variable than about twice this.
pub(super) const LONGEST_STRING: usize = 64 << 10;
/// Commands that can change the shell that runs them.
const BUILTINS: &str = ". builtin cd command declare eval export getopts let mapfile popd printf \
    pushd read readarray readonly source time trap typeset unset";

// Each of these is one line, so that errors give the script's own line numbers.
const RUN: &str = "eval \"$__st_0\"; eval \"$__st_1\"";
const UNEXPORT: &str = "__st_0=$__st_1; unset __st_1; __st_1=$__st_0; unset __st_0";
/// Saves after the script, or from a trap if that exits. Either alone would miss a script that
/// calls `exit`, or one that sets its own trap.
const PREPARE_TO_SAVE: &str = "__st_file=$__st_2; unset __st_2; \
    __st_3() { set +x; trap - ERR || :; [ -s \"$__st_file\" ] || \
    { command pwd; command printf '\\0'; export -p; command printf '\\0'; } \
    >|\"$__st_file\" || :; return \"$1\"; }; \
    trap '{ __st_3 0; } 2>/dev/null' EXIT";
const SAVE: &str = "{ __st_3 $?; } 2>/dev/null";

/// Whether a script is more than one plain command. One that is not runs without a wrapper, so
/// the shell can hand its process over, and a signal that ends the command shows as a signal.
pub(super) fn may_change_the_shell(script: &str) -> bool {
    let command = script.split_whitespace().next().unwrap_or_default();
    script.trim_end().contains([';', '&', '|', '\n', '$'])
        || !command.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c))
        || BUILTINS.split(' ').any(|builtin| builtin == command)
}

/// A command that runs `script` unchanged in a cleared environment. With `save_to`, the shell
/// writes its directory and its exports there as it exits.
pub(super) fn command(script: &str, save_to: Option<&Path>) -> Command {
    let shell_stays = may_change_the_shell(script) || script.contains(['<', '>', '`']);
    // The process crate passes a long script in a file.
    let is_long = script.len() > LONGEST_STRING;
    let (run, prelude) = match save_to {
        Some(_) => (format!("{RUN}; {SAVE}"), format!("{UNEXPORT}; {PREPARE_TO_SAVE}")),
        None if super::dialect::HAS_WRAPPER && shell_stays && !is_long => {
            (RUN.to_owned(), UNEXPORT.to_owned())
        }
        None => return Command::shell(script).env_clear(),
    };
    let command = if is_long {
        Command::shell(format!("__st_1='{}'; {run}", script.replace('\'', r"'\''"))).env_clear()
    } else {
        Command::shell(run).env_clear().env("__st_1", script)
    };
    command.env("__st_0", prelude).envs(save_to.map(|file| ("__st_2", file)))
}
