//! What to run and how: the first thing that a supervisor is sent.

use std::{
    ffi::{CString, OsStr},
    fs::File,
    io::{self, Read},
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::PathBuf,
};

use super::{
    launch::{NULL, Program, Stream},
    report::Mode,
};

/// Changes with the encoding, since a supervisor may be installed apart from its host.
const VERSION: &[u8] = b"1";
/// A supervisor that knows no modes must refuse one that it would ignore.
const VERSION_WITH_MODES: &[u8] = b"2";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Spec {
    pub(crate) program: Program,
    pub(crate) dir: PathBuf,
    pub(crate) limit: u64,
    /// `None` for the best that works.
    pub(crate) mode: Option<Mode>,
    /// The device of the pseudo-terminal to run on.
    pub(crate) terminal: Option<CString>,
    pub(crate) stdin_piped: bool,
    pub(crate) stdout_piped: bool,
    pub(crate) detached: bool,
    /// Nobody else knows the directory, so it goes when the host does.
    pub(crate) temporary: bool,
}

/// The descriptors that go with a [`Spec`].
#[derive(Debug, Default)]
pub(crate) struct Ends {
    /// The read end of a piped stdin.
    pub(crate) input: Option<OwnedFd>,
    /// The write end of a piped stdout, or a terminal's master side.
    pub(crate) output: Option<OwnedFd>,
}

/// The leader's side of its pipes, of which a terminal has none.
pub(crate) struct Streams {
    ends: Ends,
    captured: Option<OwnedFd>,
}

impl Spec {
    /// Returns what the leader gets, and the source of the output to capture.
    pub(crate) fn connect(&self, ends: Ends) -> io::Result<(Streams, File)> {
        if self.terminal.is_some() {
            let master = ends.output.ok_or(io::ErrorKind::InvalidInput)?;
            return Ok((Streams { ends: Ends::default(), captured: None }, master.into()));
        }
        let (reader, writer) = io::pipe()?;
        Ok((Streams { ends, captured: Some(writer.into()) }, OwnedFd::from(reader).into()))
    }

    /// Starts the leader, and returns its pid.
    pub(crate) fn launch(&self, Streams { ends, captured }: Streams) -> io::Result<i32> {
        if let Some(terminal) = &self.terminal {
            return self.program.launch([Stream::Open(terminal); 3]);
        }
        let streams =
            [ends.input.as_ref(), ends.output.as_ref().or(captured.as_ref()), captured.as_ref()];
        self.program.launch(streams.map(|end| end.map_or(NULL, |fd| Stream::Fd(fd.as_fd()))))
    }

    /// A length, then fields separated by NUL.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let Program { path, cwd, argv, env } = &self.program;
        let flags = [self.stdin_piped, self.stdout_piped, self.detached, self.temporary];
        let mut flags = flags.map(|flag| b'0' + u8::from(flag)).to_vec();
        flags.extend(self.mode.map_or("", Mode::name).bytes());
        let is_new = self.mode.is_some_and(|mode| mode != Mode::Supervisor);
        let version = if is_new { VERSION_WITH_MODES } else { VERSION };
        let (limit, argc) = (self.limit.to_string(), argv.len().to_string());
        let mut fields = vec![version, &flags, limit.as_bytes(), argc.as_bytes()];
        fields.push(self.dir.as_os_str().as_bytes());
        fields.push(self.terminal.as_deref().unwrap_or_default().to_bytes());
        fields.extend([path, cwd].into_iter().chain(argv).chain(env).map(CString::as_bytes));
        let body = fields.join(&0);
        [&(body.len() as u64).to_le_bytes()[..], &body].concat()
    }

    pub(crate) fn read(mut from: impl Read) -> Option<Self> {
        let (mut length, mut body) = ([0; 8], Vec::new());
        from.read_exact(&mut length).ok()?;
        body.resize(u64::from_le_bytes(length).try_into().ok()?, 0);
        from.read_exact(&mut body).ok()?;
        let fields: Vec<_> = body.split(|byte| *byte == 0).collect();
        let [
            VERSION | VERSION_WITH_MODES,
            flags,
            limit,
            argc,
            dir,
            terminal,
            path,
            cwd,
            ref rest @ ..,
        ] = fields[..]
        else {
            return None;
        };
        let number = |field| str::from_utf8(field).ok()?.parse::<u64>().ok();
        let string = |field: &[u8]| CString::new(field).unwrap_or_default();
        let strings = |fields: &[&[u8]]| fields.iter().map(|field| string(field)).collect();
        let flag = |index| flags.get(index) == Some(&b'1');
        let (argv, env) = rest.split_at_checked(number(argc)?.try_into().ok()?)?;
        let (path, cwd) = (string(path), string(cwd));
        Some(Self {
            program: Program { path, cwd, argv: strings(argv), env: strings(env) },
            dir: OsStr::from_bytes(dir).into(),
            limit: number(limit)?,
            mode: Mode::parse(str::from_utf8(flags.get(4..)?).ok()?),
            terminal: (!terminal.is_empty()).then(|| string(terminal)),
            stdin_piped: flag(0),
            stdout_piped: flag(1),
            detached: flag(2),
            temporary: flag(3),
        })
    }
}
