//! Checks a command, and turns it into one of `std`, which knows how to quote for Windows.

use std::{
    env,
    ffi::OsStr,
    fs, io,
    path::{self, Component, Path, PathBuf, Prefix},
    process,
};

use super::shell;
use crate::{Command, SpawnError, command::Target, output::Dir};

/// What a name may leave out. Node's `npx`, for one, is a batch file.
const EXTENSIONS: [&str; 4] = [".exe", ".com", ".cmd", ".bat"];

pub(super) fn prepare(command: &Command) -> Result<(process::Command, Dir), SpawnError> {
    let cwd = enterable(&command.cwd)
        .map_err(|error| SpawnError::Directory { path: command.cwd.clone(), error })?;
    let vars = command.environment()?;
    for (index, arg) in command.args.iter().enumerate() {
        refuse_nul(arg, || format!("argument {}", index + 1))?;
    }
    for (name, value) in &vars {
        refuse_nul(value, || format!("the environment variable {name:?}"))?;
    }
    let (mut program, dir) = match &command.target {
        Target::Program(name) => {
            let path = vars.iter().find(|(name, _)| name.eq_ignore_ascii_case("PATH"));
            let path = path.map(|(_, path)| path.clone()).unwrap_or_default();
            let mut program = process::Command::new(resolve(name, &path, &cwd));
            program.args(&command.args);
            (program, command.create_log_dir()?)
        }
        Target::Script(script) => {
            refuse_nul(script.as_ref(), || "the script".to_owned())?;
            if shell::name() == "cmd" && is_on_a_share(&cwd) {
                // It would run the script in the system's directory instead.
                let error = io::Error::other("cmd cannot work on a network share");
                return Err(SpawnError::Directory { path: cwd, error });
            }
            let dir = command.create_log_dir()?;
            let program = shell::command(script, &command.args, dir.path())
                .map_err(|error| SpawnError::Log { path: dir.path().to_owned(), error })?;
            (program, dir)
        }
    };
    program.env_clear().envs(vars).current_dir(cwd);
    Ok((program, dir))
}

fn refuse_nul(text: &OsStr, what: impl FnOnce() -> String) -> Result<(), SpawnError> {
    match text.as_encoded_bytes().iter().position(|byte| *byte == 0) {
        Some(at) => Err(SpawnError::Invalid(format!("{} has a NUL byte at offset {at}", what()))),
        None => Ok(()),
    }
}

fn is_on_a_share(dir: &Path) -> bool {
    let Some(Component::Prefix(prefix)) = dir.components().next() else { return false };
    matches!(prefix.kind(), Prefix::UNC(..) | Prefix::VerbatimUNC(..))
}

fn enterable(dir: &Path) -> io::Result<PathBuf> {
    if !fs::metadata(dir)?.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    path::absolute(dir)
}

/// A bare name that is not in `path` is left for `std` to find in the system's directories.
fn resolve(name: &OsStr, path: &OsStr, cwd: &Path) -> PathBuf {
    if Path::new(name).file_name() != Some(name) {
        return find(name, [cwd.to_owned()]).unwrap_or_else(|| cwd.join(name));
    }
    // An empty entry would let the working directory choose the program.
    let dirs = env::split_paths(path).filter(|dir| dir != Path::new("")).map(|dir| cwd.join(dir));
    find(name, dirs).unwrap_or_else(|| name.into())
}

pub(super) fn find(name: &OsStr, dirs: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    let lowered = name.to_string_lossy().to_ascii_lowercase();
    let is_complete = EXTENSIONS.iter().any(|extension| lowered.ends_with(extension));
    let endings: &[&str] = if is_complete { &[""] } else { &EXTENSIONS };
    let names: Vec<_> =
        endings.iter().map(|end| [name, end.as_ref()].join(OsStr::new(""))).collect();
    dirs.into_iter().find_map(|dir| names.iter().map(|name| dir.join(name)).find(|p| p.is_file()))
}
