//! Systems without Unix sockets have no control socket: the directory cannot be opened.

use std::io;
use std::path::Path;

use scopetree_host::HostId;

pub(super) type Stream = tokio::io::DuplexStream;

pub(super) enum Directory {}

pub(super) enum Listener {}

impl Directory {
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        Self::open(path)
    }

    pub(super) fn open(_: &Path) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn hosts(&self) -> io::Result<Vec<HostId>> {
        match *self {}
    }

    pub(super) fn listen(&self, _: &HostId) -> io::Result<Listener> {
        match *self {}
    }

    pub(super) async fn connect(&self, _: &HostId) -> io::Result<Option<(Stream, Option<i32>)>> {
        match *self {}
    }
}

impl Listener {
    pub(super) async fn accept(&self) -> io::Result<Stream> {
        match *self {}
    }
}
