//! Checks a command, and makes the files and descriptors that it needs.

use std::{
    env,
    ffi::{CString, OsStr},
    fs,
    io::{self, Write},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use rustix::{
    fs::{Access, access},
    pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt},
    termios::{Winsize, tcsetwinsize},
};

use super::{Reader, Writer};
use crate::{
    Command, Containment, InputPipe, OutputPipe, SpawnError, Stdin,
    command::Target,
    output::Dir,
    pipes::Pipes,
    shared::{
        files::create_private,
        launch::Program,
        spec::{Ends, Spec},
    },
};

/// A longer script goes through a file, since the OS limits the size of an argument.
const LONGEST_INLINE_SCRIPT: usize = 64 * 1024;
const USUAL_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

static SHELL: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = env::var_os("PATH").unwrap_or_default();
    // A relative entry would let the working directory choose the shell.
    let dirs = env::split_paths(&path).chain(env::split_paths(USUAL_PATH));
    find("bash".as_ref(), dirs.filter(|dir| dir.is_absolute())).unwrap_or_else(|| "/bin/sh".into())
});

pub(crate) fn shell_name() -> &'static str {
    if SHELL.ends_with("bash") { "bash" } else { "sh" }
}

fn find(name: &OsStr, dirs: impl Iterator<Item = PathBuf>) -> Option<PathBuf> {
    dirs.map(|dir| dir.join(name))
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}

fn c_string(text: impl AsRef<OsStr>, what: impl FnOnce() -> String) -> Result<CString, SpawnError> {
    CString::new(text.as_ref().as_bytes()).map_err(|error| {
        SpawnError::Invalid(format!("{} has a NUL byte at offset {}", what(), error.nul_position()))
    })
}

pub(super) struct Plan {
    pub(super) spec: Spec,
    pub(super) ends: Ends,
    pub(super) dir: Dir,
    pub(super) pipes: Pipes,
}

impl Plan {
    pub(super) fn new(command: &Command) -> Result<Self, SpawnError> {
        if command.stdout_piped && (command.detached || command.stdin == Stdin::Pty) {
            let message = "stdout cannot be piped from a detached process or a terminal";
            return Err(SpawnError::Invalid(message.to_owned()));
        }
        let mut program = program(command)?;
        let (ends, pipes, terminal) = connect(command).map_err(|e| command.launch_error(e))?;
        let dir = command.create_log_dir()?;
        if let Target::Script(script) = &command.target
            && script.len() > LONGEST_INLINE_SCRIPT
        {
            let path = dir.path().join("script");
            let written = create_private(&path).and_then(|mut f| f.write_all(script.as_bytes()));
            written.map_err(|error| SpawnError::Log { path: dir.path().to_owned(), error })?;
            // In place of `-c`, `--`, the script and `$0`.
            program.argv.splice(1..5, [c_string(path, || "the log directory".to_owned())?]);
        }
        let spec = Spec {
            program,
            dir: dir.path().to_owned(),
            limit: command.output_limit,
            mode: command.containment.map(Containment::mode),
            terminal,
            stdin_piped: ends.input.is_some(),
            stdout_piped: command.stdout_piped,
            detached: command.detached,
            temporary: matches!(dir, Dir::Temporary(_)),
        };
        Ok(Self { spec, ends, dir, pipes })
    }
}

fn program(command: &Command) -> Result<Program, SpawnError> {
    c_string(&command.cwd, || "the working directory".to_owned())?;
    let cwd = enterable(&command.cwd)
        .map_err(|error| SpawnError::Directory { path: command.cwd.clone(), error })?;
    let vars = command.environment()?;
    let the_program = || "the program's name".to_owned();
    let (path, mut argv) = match &command.target {
        Target::Program(name) => {
            let argv = vec![c_string(name, the_program)?];
            if name.as_bytes().contains(&b'/') {
                (PathBuf::from(name), argv)
            } else {
                let path = vars.get(OsStr::new("PATH")).filter(|path| !path.is_empty());
                let dirs =
                    env::split_paths(path.map_or(USUAL_PATH.as_ref(), AsRef::<OsStr>::as_ref));
                let missing = io::Error::new(io::ErrorKind::NotFound, "not found in PATH");
                let found = find(name, dirs.map(|dir| cwd.join(dir)));
                (found.ok_or_else(|| command.launch_error(missing))?, argv)
            }
        }
        Target::Script(script) => {
            let name = c_string(SHELL.file_name().unwrap_or_default(), the_program)?;
            let script = c_string(script, || "the script".to_owned())?;
            (SHELL.clone(), vec![name.clone(), c"-c".into(), c"--".into(), script, name])
        }
    };
    for (index, arg) in command.args.iter().enumerate() {
        argv.push(c_string(arg, || format!("argument {}", index + 1))?);
    }
    let env = vars.iter().map(|(name, value)| {
        let entry = [name.as_os_str(), value].join(OsStr::new("="));
        c_string(entry, || format!("the environment variable {name:?}"))
    });
    let env = env.collect::<Result<_, _>>()?;
    Ok(Program { path: c_string(path, the_program)?, cwd: c_string(cwd, String::new)?, argv, env })
}

fn enterable(dir: &Path) -> io::Result<PathBuf> {
    if !fs::metadata(dir)?.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    access(dir, Access::EXEC_OK)?;
    std::path::absolute(dir)
}

fn connect(command: &Command) -> io::Result<(Ends, Pipes, Option<CString>)> {
    let (mut ends, mut pipes, mut terminal) = (Ends::default(), Pipes::default(), None);
    match command.stdin {
        Stdin::Null => {}
        Stdin::Pipe => {
            let (reader, writer) = io::pipe()?;
            ends.input = Some(reader.into());
            pipes.stdin = Some(InputPipe::new(Writer::from_owned_fd(writer.into())?, false));
        }
        Stdin::Pty => {
            let master = open_terminal()?;
            terminal = Some(ptsname(&master, Vec::new())?);
            let writer = Writer::from_owned_fd_unchecked(master.try_clone()?)?;
            pipes.stdin = Some(InputPipe::new(writer, true));
            ends.output = Some(master);
        }
    }
    if command.stdout_piped {
        let (reader, writer) = io::pipe()?;
        ends.output = Some(writer.into());
        pipes.stdout = Some(OutputPipe(Reader::from_owned_fd(reader.into())?));
    }
    Ok((ends, pipes, terminal))
}

/// Returns the master side.
fn open_terminal() -> io::Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY;
    #[cfg(target_os = "linux")]
    let master = openpt(flags | OpenptFlags::CLOEXEC)?;
    #[cfg(not(target_os = "linux"))]
    let master = openpt(flags)?.try_clone()?;
    grantpt(&master)?;
    unlockpt(&master)?;
    rustix::io::ioctl_fionbio(&master, true)?;
    // Some systems refuse a size until the other side is open.
    let _ = tcsetwinsize(&master, Winsize { ws_row: 40, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 });
    Ok(master)
}
