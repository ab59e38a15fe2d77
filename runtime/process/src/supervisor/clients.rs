//! The host that started the supervisor, and whoever attached later.

use std::{
    env, fs,
    io::{self, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    time::Duration,
};

use super::sys::{Watch, has_hung_up};
use crate::shared::layout::CONTROL;

const MAX_CLIENTS: usize = 64;
const MAX_REQUEST: usize = 256;

struct Client {
    socket: UnixStream,
    is_host: bool,
    received: Vec<u8>,
    /// The last report queued. A slow client skips to the newest, so nothing piles up.
    latest: String,
    sent: usize,
}

impl Client {
    /// Collects the grace period of each stop request. Returns whether the client is still there.
    fn receive(&mut self, stops: &mut Vec<Duration>) -> bool {
        let mut buffer = [0; MAX_REQUEST];
        match self.socket.read(&mut buffer) {
            Ok(0) => return false,
            Ok(count) => self.received.extend(&buffer[..count]),
            Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
        }
        while let Some(end) = self.received.iter().position(|byte| *byte == b'\n') {
            let line: Vec<_> = self.received.drain(..=end).collect();
            let millis = str::from_utf8(&line[..end]).ok().and_then(|l| l.strip_prefix("stop "));
            stops.extend(millis.and_then(|millis| millis.parse().ok()).map(Duration::from_millis));
        }
        self.received.len() < MAX_REQUEST
    }

    fn send(&mut self, report: &str) {
        loop {
            if !self.is_behind() {
                if self.latest == report {
                    return;
                }
                (self.latest, self.sent) = (report.to_owned(), 0);
            }
            // A client that has gone is noticed by the next read.
            let Ok(count) = self.socket.write(&self.latest.as_bytes()[self.sent..]) else { return };
            self.sent += count;
        }
    }

    fn is_behind(&self) -> bool {
        self.sent < self.latest.len()
    }
}

pub(super) struct Clients {
    clients: Vec<Client>,
    listener: Option<(UnixListener, PathBuf)>,
}

impl Clients {
    pub(super) fn new(host: UnixStream) -> Self {
        let mut clients = Self { clients: Vec::new(), listener: None };
        clients.add(host, true);
        clients
    }

    pub(super) fn listen(&mut self, dir: &Path) -> io::Result<()> {
        // A socket's path holds about 100 bytes, so it is bound from within the directory.
        env::set_current_dir(dir)?;
        let listener = UnixListener::bind(CONTROL);
        env::set_current_dir("/")?;
        let listener = listener?;
        listener.set_nonblocking(true)?;
        self.listener = Some((listener, dir.join(CONTROL)));
        Ok(())
    }

    pub(super) fn stop_listening(&mut self) {
        if let Some((_, path)) = self.listener.take() {
            let _ = fs::remove_file(path);
        }
    }

    fn add(&mut self, socket: UnixStream, is_host: bool) {
        if socket.set_nonblocking(true).is_ok() {
            let (received, latest) = (Vec::new(), String::new());
            self.clients.push(Client { socket, is_host, received, latest, sent: 0 });
        }
    }

    /// While there is room. Until then, newcomers wait in the kernel's queue.
    fn open_listener(&self) -> Option<&UnixListener> {
        let (listener, _) = self.listener.as_ref()?;
        (self.clients.len() < MAX_CLIENTS).then_some(listener)
    }

    /// Admits newcomers, forgets those who left, and returns the stops that were asked for.
    pub(super) fn receive(&mut self) -> Vec<Duration> {
        while let Some(Ok((socket, _))) = self.open_listener().map(UnixListener::accept) {
            self.add(socket, false);
        }
        let mut stops = Vec::new();
        self.clients.retain_mut(|client| client.receive(&mut stops));
        stops
    }

    pub(super) fn send(&mut self, report: &str) {
        self.clients.iter_mut().for_each(|client| client.send(report));
    }

    pub(super) fn has_host(&self) -> bool {
        self.clients.iter().any(|client| client.is_host)
    }

    /// Asks the system now, and consumes no request.
    pub(super) fn host_has_hung_up(&self) -> bool {
        self.clients.iter().any(|client| client.is_host && has_hung_up(&client.socket))
    }

    pub(super) fn any_behind(&self) -> bool {
        self.clients.iter().any(Client::is_behind)
    }

    pub(super) fn watches(&self) -> Vec<Watch> {
        let clients = self.clients.iter().map(|c| Watch::new(&c.socket, c.is_behind()));
        clients.chain(self.open_listener().map(|listener| Watch::new(listener, false))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hang_up_is_seen_behind_an_unread_request() -> io::Result<()> {
        let (mut host, ours) = UnixStream::pair()?;
        let mut clients = Clients::new(ours);
        host.write_all(b"stop 5\n")?;
        assert!(!clients.host_has_hung_up());
        host.shutdown(std::net::Shutdown::Both)?;
        assert!(clients.host_has_hung_up());
        assert_eq!(clients.receive(), [Duration::from_millis(5)]);
        Ok(())
    }
}
