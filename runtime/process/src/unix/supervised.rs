//! The host's side of a supervisor.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rustix::{
    net::{SendFlags, send},
    process::{Signal as OsSignal, kill_process},
};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Interest},
    net::UnixStream,
};

use super::{child::Child, image};
use crate::{
    process::Link,
    shared::{
        launch::{NULL, Stream},
        layout::{CONTROL, LOG},
        procfs::{self, Entry},
        record::Record,
        report::Report,
        spec::{Ends, Spec},
        stopping::{KILL_PATIENCE, Signal},
    },
};

pub(crate) struct Connection {
    /// `None` if the supervisor had gone before we attached.
    socket: Option<UnixStream>,
    /// The encoded [`Spec`], until it is sent.
    spec: Vec<u8>,
    child: Option<Child>,
    detached: bool,
    dir: PathBuf,
}

impl Connection {
    /// `None` if this system cannot run the supervisor. The job starts once `run` is polled.
    pub(super) fn start(spec: &Spec, ends: &Ends) -> io::Result<Option<Self>> {
        fn stream(end: &Option<OwnedFd>) -> Stream<'_> {
            end.as_ref().map_or(NULL, |fd| Stream::Fd(fd.as_fd()))
        }
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let socket = Some(UnixStream::from_std(ours)?);
        let streams = [Stream::Fd(theirs.as_fd()), stream(&ends.output), stream(&ends.input)];
        Ok(image::launch(streams)?.map(|pid| Self {
            socket,
            spec: spec.encode(),
            child: Some(Child::new(pid)),
            detached: spec.detached,
            dir: spec.dir.clone(),
        }))
    }

    pub(super) async fn attach(dir: &Path) -> io::Result<Self> {
        use io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound};
        fs::metadata(dir.join(LOG))?;
        let opened = File::open(dir)?;
        let path = format!("/proc/self/fd/{}/{CONTROL}", opened.as_raw_fd());
        let socket = match UnixStream::connect(path).await {
            Ok(socket) => Some(socket),
            Err(e) if matches!(e.kind(), NotFound | ConnectionRefused | ConnectionReset) => None,
            Err(error) => return Err(error),
        };
        Ok(Self { socket, spec: Vec::new(), child: None, detached: true, dir: dir.to_owned() })
    }

    pub(super) async fn run(mut self, mut link: Link) {
        let mut peer: Option<Option<i32>> = None;
        if let Some(socket) = self.socket.take() {
            // Our own child shares our PID namespace. One that we attached to may not.
            if self.child.is_none() {
                peer = Some(socket.peer_cred().ok().and_then(|peer| peer.pid()));
            }
            self.follow(socket, &mut link).await;
        }
        if let Some(child) = &mut self.child {
            child.reap().await;
        }
        let heard = link.reports.borrow().clone();
        if heard.tree_empty || heard.log_error.or(heard.launch_error).is_some() {
            return;
        }
        let saved = Record::read(&self.dir).filter(|saved| heard.leader == 0 || saved.finished());
        let mut last = saved.unwrap_or(heard.clone());
        if !last.tree_empty {
            tracing::warn!(pid = last.leader, "a process has lost its supervisor");
            // Numbers from a file may be from before a reboot, so only what we heard is acted on.
            // Numbers from another PID namespace name strangers here.
            let same_numbers = peer.is_none_or(|pid| pid == Some(heard.supervisor));
            let remains = if same_numbers { kill_remains(&heard).await } else { Vec::new() };
            last.left = remains.into_iter().map(|entry| entry.id).collect();
            (last.lost, last.output_ended) = (true, true);
        }
        link.reports.send_replace(last);
    }

    /// Passes on reports and stop requests until the supervisor has gone.
    async fn follow(&mut self, socket: UnixStream, link: &mut Link) {
        // If this fails, the end of the socket says the rest.
        let _ = send_all(&socket, &std::mem::take(&mut self.spec)).await;
        let mut lines = BufReader::with_capacity(256, socket).lines();
        loop {
            tokio::select! {
                line = lines.next_line() => {
                    let Ok(Some(line)) = line else { return };
                    // The child only forked the real supervisor, and has exited.
                    if self.detached && let Some(mut child) = self.child.take() {
                        child.reap().await;
                    }
                    if let Some(report) = Report::decode(&line) {
                        link.reports.send_replace(report);
                    }
                }
                Ok(()) = link.stops.changed() => {
                    let request = format!("stop {}\n", link.stops.borrow_and_update().as_millis());
                    let _ = send_all(lines.get_ref().get_ref(), request.as_bytes()).await;
                    // The job may have suspended its parent.
                    if let Some(pid) = self.child.as_ref().and_then(Child::pid) {
                        let _ = kill_process(pid, OsSignal::CONT);
                    }
                }
            }
        }
    }
}

/// Never raises SIGPIPE, which a host that is not a Rust program may not ignore.
async fn send_all(socket: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let attempt = || Ok(send(socket, bytes, SendFlags::NOSIGNAL)?);
        let sent = match attempt() {
            Ok(sent) => sent,
            Err(_) => socket.async_io(Interest::WRITABLE, attempt).await?,
        };
        bytes = &bytes[sent..];
    }
    Ok(())
}

/// Kills what can still be traced to a tree whose supervisor has just died, and returns who is
/// left. That is every session that a known member is in, and all below those.
async fn kill_remains(report: &Report) -> Vec<Entry> {
    let known = super::still_alive(&report.left);
    let mut sessions: HashSet<_> =
        known.iter().filter_map(|id| Some(Entry::read(id.pid)?.session)).collect();
    // The supervisor kept this number from reuse until a moment ago, and any member still does.
    sessions.extend((report.leader != 0 && report.exit.is_none()).then_some(report.leader));
    let give_up_at = Instant::now() + KILL_PATIENCE;
    while !sessions.is_empty() {
        let mut remains = procfs::all().unwrap_or_default();
        remains.retain(|entry| entry.alive && sessions.contains(&entry.session));
        let roots: Vec<_> = remains.iter().map(|entry| entry.id.pid).collect();
        remains.extend(procfs::descendants(&roots));
        // Zero stands for a session outside this PID namespace.
        sessions = remains.iter().map(|entry| entry.session).filter(|id| *id != 0).collect();
        let refused = |error: io::Error| error.kind() == io::ErrorKind::PermissionDenied;
        let refusals = remains.iter().filter(|e| e.signal(Signal::Kill).is_err_and(refused));
        if refusals.count() == remains.len() || Instant::now() >= give_up_at {
            return remains;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Vec::new()
}
