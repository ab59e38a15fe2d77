//! The host's side of a supervisor.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::{
    net::{SendFlags, send},
    process::{Signal as OsSignal, kill_process},
};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Interest},
    net::UnixStream,
};

use super::{child::Child, image, remains};
use crate::{
    process::Link,
    shared::{
        launch::{NULL, Stream},
        layout::CONTROL,
        record::expect_a_process,
        report::Report,
        spec::{Ends, Spec},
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
        expect_a_process(dir)?;
        let socket = match connect(dir).await {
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
        if heard.tree_empty || heard.log_error.or(heard.refusal).or(heard.launch_error).is_some() {
            return;
        }
        // Numbers from another PID namespace name strangers here.
        let same_numbers = peer.is_none_or(|pid| pid == Some(heard.supervisor));
        let last = if heard.leader != 0 && same_numbers {
            remains::of_witnessed(heard, &self.dir).await
        } else {
            remains::of_recorded(heard, &self.dir).await
        };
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

/// A socket's path holds about 100 bytes, so this goes through the directory's descriptor.
#[cfg(target_os = "linux")]
async fn connect(dir: &Path) -> io::Result<UnixStream> {
    let opened = std::fs::File::open(dir)?;
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(&opened);
    UnixStream::connect(format!("/proc/self/fd/{descriptor}/{CONTROL}")).await
}

/// A socket's path holds about 100 bytes, so a longer one goes through a link.
#[cfg(not(target_os = "linux"))]
async fn connect(dir: &Path) -> io::Result<UnixStream> {
    let path = std::path::absolute(dir)?.join(CONTROL);
    if path.as_os_str().len() < 100 {
        return UnixStream::connect(path).await;
    }
    let link = tempfile::Builder::new().make(|link| std::os::unix::fs::symlink(&path, link))?;
    UnixStream::connect(link.path()).await
}

/// Never raises SIGPIPE, which a host that is not a Rust program may not ignore.
async fn send_all(socket: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    #[cfg(not(target_vendor = "apple"))]
    let flags = SendFlags::NOSIGNAL;
    #[cfg(target_vendor = "apple")]
    let flags =
        rustix::net::sockopt::set_socket_nosigpipe(socket, true).map(|()| SendFlags::empty())?;
    while !bytes.is_empty() {
        let attempt = || Ok(send(socket, bytes, flags)?);
        let sent = match attempt() {
            Ok(sent) => sent,
            Err(_) => socket.async_io(Interest::WRITABLE, attempt).await?,
        };
        bytes = &bytes[sent..];
    }
    Ok(())
}
