//! Which runtime runs a node's tasks (rule 7).
//!
//! A scope without a body, and any root, has a home: the runtime in which it was made, or else the
//! one in which its tree was first used. A body is at home wherever it is polled.

use super::rt::{JoinHandle, Runtime};
use super::state::State;
use super::{Node, flag};

impl State {
    /// Gives a new node its home. Returns the flag that says that there is none yet.
    pub(super) fn make_home(&mut self, parent: Option<&Node>) -> u32 {
        let home = Runtime::current().or_else(|| parent?.nearest_home());
        let flags = if home.is_none() { flag::HOMELESS } else { 0 };
        self.owned_mut().home = home;
        flags
    }
}

impl Node {
    pub(super) fn home(&self) -> Option<Runtime> {
        self.lock().owned()?.home.clone()
    }

    fn nearest_home(&self) -> Option<Runtime> {
        self.lineage().take_while(|node| !node.has(flag::HOMELESS)).find_map(Self::home)
    }

    #[cold]
    pub(super) fn find_home(&self) {
        let Some(runtime) = Runtime::current() else { return };
        for node in self.lineage().take_while(|node| node.has(flag::HOMELESS)) {
            let mut state = node.lock();
            state.owned_mut().home.get_or_insert_with(|| runtime.clone());
            node.set(&mut state, 0, flag::HOMELESS);
        }
    }

    /// Whether the caller is outside the runtime on which this node's cleanup belongs.
    pub(crate) fn is_away_from_home(&self) -> bool {
        let is_current = |home: &Runtime| Runtime::current().is_some_and(|here| here.is_same(home));
        self.lock().owned().and_then(|owned| owned.home.as_ref()).is_some_and(|h| !is_current(h))
    }

    /// The runtimes that may run this node's cleanup, best first. Any of them may have shut down.
    pub(super) fn runtimes(&self) -> impl Iterator<Item = Runtime> {
        let choices: [fn(&Self) -> Option<Runtime>; 3] = [
            |node| node.home().or_else(Runtime::current).or_else(|| node.nearest_home()),
            |node| node.lineage().last()?.home(),
            |_| Runtime::current(),
        ];
        choices.into_iter().filter_map(move |choose| choose(self))
    }

    /// Starts a child's task on the current runtime, or else on this node's.
    ///
    /// With neither, the future is dropped, just as by a runtime that has shut down.
    #[inline]
    pub(crate) fn spawn<F>(&self, future: F) -> Option<JoinHandle<F::Output>>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        Some(Runtime::current().or_else(|| self.runtimes().next())?.spawn(future))
    }
}
