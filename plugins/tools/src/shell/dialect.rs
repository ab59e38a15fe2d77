//! What the system's shell can do, and how the model is told.

use scopetree_process::Command;

/// Whether scripts run in the wrapper that saves `cd` and `export`. Git's bash on Windows would
/// save them with paths that only it understands.
pub(super) const HAS_WRAPPER: bool = cfg!(unix);

/// Whether scripts mean what they would in bash, which is how permission rules read them.
pub(crate) fn is_like_bash() -> bool {
    matches!(Command::shell_name(), "bash" | "sh")
}

/// The start of the tool's description.
pub(super) fn introduction() -> String {
    let script = match Command::shell_name() {
        "powershell" => "a PowerShell script",
        "cmd" => "a cmd batch file",
        "sh" => "a POSIX sh script",
        _ if cfg!(windows) => "a script in Git's bash",
        _ => "a bash script",
    };
    let state = if HAS_WRAPPER {
        "`cd` and `export` in a foreground call hold for later calls."
    } else {
        "This is Windows: there is no pty, and `cd` and variables last for one call."
    };
    format!(
        "Runs {script} as a job, and returns its output (stdout and stderr merged) and how it \
         ended. {state}"
    )
}
