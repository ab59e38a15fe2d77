//! The shell that runs scripts: Git's bash, else PowerShell, else `cmd`.
//!
//! A script always goes through a file, since each of them reads a command line in its own way.

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    os::windows::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use super::plan::find;
use crate::shared::files::create_private;

enum Interpreter {
    Bash(PathBuf),
    PowerShell(PathBuf),
    Cmd,
}

static SHELL: LazyLock<Interpreter> = LazyLock::new(|| {
    let path = env::var_os("PATH").unwrap_or_default();
    // A relative entry would let the working directory choose the shell.
    let in_path =
        |name: &str| find(name.as_ref(), env::split_paths(&path).filter(|d| d.is_absolute()));
    // Found through Git, since a `bash` in `PATH` is usually the one that starts WSL.
    let git = in_path("git.exe").unwrap_or_default();
    let installed = [("ProgramFiles", "Git"), ("LOCALAPPDATA", r"Programs\Git")]
        .into_iter()
        .filter_map(|(variable, dir)| Some(PathBuf::from(env::var_os(variable)?).join(dir)));
    let roots = git.ancestors().skip(2).take(2).map(Path::to_owned).chain(installed);
    let bash = find(r"bin\bash.exe".as_ref(), roots.filter(|root| root.is_absolute()));
    let power_shell = || in_path("pwsh.exe").or_else(|| in_path("powershell.exe"));
    bash.map(Interpreter::Bash)
        .or_else(|| power_shell().map(Interpreter::PowerShell))
        .unwrap_or(Interpreter::Cmd)
});

pub(crate) fn name() -> &'static str {
    match *SHELL {
        Interpreter::Bash(_) => "bash",
        Interpreter::PowerShell(_) => "powershell",
        Interpreter::Cmd => "cmd",
    }
}

/// Writes the script to `dir`, and returns what runs it.
pub(super) fn command(script: &str, args: &[OsString], dir: &Path) -> io::Result<Command> {
    let save = |name, text: String| {
        let path = dir.join(name);
        create_private(&path)?.write_all(text.as_bytes()).map(|()| path)
    };
    let mut command;
    match &*SHELL {
        Interpreter::Bash(bash) => {
            // On a command line, it would expand `*` in the arguments.
            let quote =
                |arg: &OsString| format!(" '{}'", arg.to_string_lossy().replace('\'', r"'\''"));
            let args: String = args.iter().map(quote).collect();
            let path = save("script", format!("set --{args}; {script}"))?;
            command = Command::new(bash);
            command.raw_arg(format!("\"{}\"", path.display().to_string().replace('\\', "/")));
        }
        Interpreter::PowerShell(power_shell) => {
            // Without the mark it reads the file in a legacy code page. Without the last line,
            // a script whose last command failed exits with 0.
            let text = format!(
                "\u{feff}[Console]::OutputEncoding = [Text.UTF8Encoding]::new(); {script}\n\
                 if (-not $?) {{ if ($LASTEXITCODE) {{ exit $LASTEXITCODE }}; exit 1 }}\n"
            );
            command = Command::new(power_shell);
            command.args(["-NoProfile", "-NonInteractive", "-ExecutionPolicy", "Bypass", "-File"]);
            command.arg(save("script.ps1", text)?).args(args);
        }
        Interpreter::Cmd => {
            let lines = ["@echo off", "chcp 65001 >nul"].into_iter().chain(script.lines());
            command = Command::new(save("script.cmd", lines.flat_map(|l| [l, "\r\n"]).collect())?);
            command.args(args);
        }
    }
    Ok(command)
}
