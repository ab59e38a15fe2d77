use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Handle;

use crate::agent::{Agent, Model};
use crate::base::ErrorCode;
use crate::data::{Notice, Rebuild, ToolResult};
use crate::host::{Host, HostBuilder};
use crate::location::Location;
use crate::plugin::PluginEntry;
use crate::session::{Session, SessionOptions};

/// An in-memory host in a scratch directory, with one session whose tools the test calls.
///
/// Its methods panic where a test would only unwrap.
#[derive(Debug)]
pub struct TestHost {
    host: Host,
    location: Location,
    session: Session,
    taken: Mutex<VecDeque<Notice>>,
    tasks_before: usize,
    _dir: Option<TempDir>,
}

impl TestHost {
    /// Starts a host with `plugins`, and panics if one of them fails.
    pub async fn start(plugins: impl IntoIterator<Item = PluginEntry>) -> Self {
        Self::start_with(super::host_builder(), plugins).await
    }

    /// Like [`start`](Self::start), with limits, deadlines or a store of your own.
    pub async fn start_with(
        builder: HostBuilder,
        plugins: impl IntoIterator<Item = PluginEntry>,
    ) -> Self {
        let dir = tempfile::tempdir().expect("a scratch directory");
        let test = Self::start_in(dir.path(), builder, plugins).await;
        Self { _dir: Some(dir), ..test }
    }

    /// Like [`start_with`](Self::start_with), in a directory that the test has prepared.
    pub async fn start_in(
        dir: impl AsRef<Path>,
        builder: HostBuilder,
        plugins: impl IntoIterator<Item = PluginEntry>,
    ) -> Self {
        let tasks_before = alive_tasks();
        let host = builder.build().await.expect("the host starts");
        let location = host.location(dir).expect("the location opens");
        let rebuild = location.activate(plugins).await.expect("the list is valid");
        assert!(rebuild.problems.is_empty(), "a plugin failed: {:?}", rebuild.problems);
        let session = location.open(SessionOptions::new()).await.expect("a session opens");
        Self { host, location, session, taken: Mutex::default(), tasks_before, _dir: None }
    }

    /// The host.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Its location.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// The session behind [`call`](Self::call). It has no backend and no approver.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Opens another session, in which `model` calls the tools.
    pub async fn agent(&self, model: impl Model) -> Session {
        self.open(SessionOptions::new().backend(Agent::new(model))).await
    }

    /// Opens another session, with a backend, an approver or limits of the test's own.
    pub async fn open(&self, options: SessionOptions) -> Session {
        self.location.open(options).await.expect("a session opens")
    }

    /// Calls a tool through the hooks, and acknowledges the endings that its result carries.
    pub async fn call(&self, tool: &str, input: Value) -> ToolResult {
        let (result, receipt) = self.session.call_tool(tool, input).await;
        receipt.acknowledge().await.expect("the store takes the acknowledgement");
        result
    }

    /// Takes the notices that have arrived.
    pub async fn notices(&self) -> Vec<Notice> {
        let mut all: Vec<_> = self.taken.lock().drain(..).collect();
        loop {
            let (notices, receipt) = self.session.take_notices();
            if notices.is_empty() {
                return all;
            }
            receipt.acknowledge().await.expect("the store takes the acknowledgement");
            all.extend(notices);
        }
    }

    /// Waits for the next notice.
    pub async fn next_notice(&self) -> Notice {
        loop {
            let mut notices = self.notices().await.into_iter();
            if let Some(first) = notices.next() {
                self.taken.lock().extend(notices);
                return first;
            }
            assert!(!self.session.is_closing(), "the session closed before a notice came");
            self.session.wait_for_notice().await;
        }
    }

    /// Rebuilds the plugins now.
    pub async fn rebuild(&self, list: impl IntoIterator<Item = PluginEntry>) -> Rebuild {
        self.location.activate(list).await.expect("the list is valid")
    }

    /// Rebuilds the plugins after `delay`, whatever is going on then.
    /// See also [`ScriptedModel::rebuild`](super::ScriptedModel::rebuild).
    pub fn rebuild_after(&self, delay: Duration, list: impl IntoIterator<Item = PluginEntry>) {
        let (location, list): (_, Vec<_>) = (self.location.clone(), list.into_iter().collect());
        self.host.scope().fork("planned rebuild", async move |_| {
            tokio::time::sleep(delay).await;
            match location.activate(list).await {
                // The test has ended first.
                Err(error) if error.code() == ErrorCode::Closed => Ok(()),
                rebuilt => Ok(rebuilt.map(drop)?),
            }
        });
    }

    /// Closes the host, and panics if anything was [left behind](Self::leftovers).
    pub async fn close(self) {
        let leftovers = self.leftovers().await;
        assert!(leftovers.is_empty(), "left behind: {}", leftovers.join("; "));
    }

    /// Closes the host, and lists what did not end with it: a teardown that failed or hung, a fiber
    /// that failed unnoticed, and tokio tasks that were spawned outside any scope.
    ///
    /// Every task that began on this runtime after the start counts, so first end those of the test
    /// itself and of other hosts.
    pub async fn leftovers(self) -> Vec<String> {
        const PATIENCE: usize = 2000;
        if let Err(error) = self.host.close().await {
            return vec![error.to_string()];
        }
        // A task that has finished is counted until its worker has let go of it.
        for _ in 0..PATIENCE {
            if alive_tasks() <= self.tasks_before {
                return Vec::new();
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let strays = alive_tasks().saturating_sub(self.tasks_before);
        vec![format!(
            "{strays} tokio task(s) that no scope owns; fork them into the plugin's scope"
        )]
    }
}

fn alive_tasks() -> usize {
    Handle::current().metrics().num_alive_tasks()
}
