use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use super::lock;
use crate::tree::rt::Mutex;
use crate::tree::{Admission, Kind, Node, Origin, flag};
use crate::{Fiber, Name, Scope};

/// Each key's fibers that have not ended, oldest first. All but the last have been told to stop.
type Members<K> = Mutex<HashMap<K, Vec<Scope>>>;

/// At most one running fiber for each key.
///
/// A fiber leaves the map when it ends. The members stop together when the map's
/// [scope](Self::scope) closes. Clones share the fibers; dropping one does nothing.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> anyhow::Result<()> {
/// let app = scopetree::Scope::root("app");
/// let searches = scopetree::FiberMap::new(&app, "searches");
/// let stale = searches.fork("alice", async |_scope| Ok("sco"));
/// let latest = searches.fork("alice", async |_scope| Ok("scopetree"));
/// assert!(stale.join().await.unwrap_err().is_interrupted());
/// assert_eq!(latest.join().await?, "scopetree");
/// # Ok(())
/// # }
/// ```
pub struct FiberMap<K> {
    scope: Scope,
    members: Arc<Members<K>>,
}

impl<K: Clone + Eq + Hash + Send + 'static> FiberMap<K> {
    /// An empty map, in a new child of `owner`.
    #[track_caller]
    pub fn new(owner: &Scope, name: impl Into<Name>) -> Self {
        Self { scope: owner.child(name), members: Arc::default() }
    }

    /// Forks `body` as [`Scope::fork`] does, and interrupts the fiber that had this key.
    ///
    /// The body starts only when that fiber and its cleanup have ended.
    #[track_caller]
    pub fn fork<F, Fut, T>(&self, key: K, body: F) -> Fiber<T>
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        let entry = self.enter(key, &mut lock(&self.members));
        self.start(entry, body)
    }

    /// Like [`fork`](Self::fork), but does nothing if the map [contains](Self::contains) the key.
    #[track_caller]
    pub fn fork_if_absent<F, Fut, T>(&self, key: K, body: F) -> Option<Fiber<T>>
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        let mut members = lock(&self.members);
        if members.get(&key).is_some_and(|fibers| is_running(fibers)) {
            return None;
        }
        let entry = self.enter(key, &mut members);
        drop(members);
        Some(self.start(entry, body))
    }

    /// Takes a place behind the key's other fibers. No body is run or dropped under the lock.
    #[track_caller]
    fn enter(&self, key: K, members: &mut HashMap<K, Vec<Scope>>) -> Entry<K> {
        let opened =
            self.scope.node.open(Origin::here("member", Kind::Fiber), Admission::WhileOpen);
        let mut earlier = Vec::new();
        if let Ok(node) = &opened {
            let fibers = members.entry(key.clone()).or_default();
            earlier.clone_from(fibers);
            fibers.push(Scope { node: node.clone() });
        }
        Entry { key, opened, earlier }
    }

    fn start<F, Fut, T>(&self, Entry { key, opened, earlier }: Entry<K>, body: F) -> Fiber<T>
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        earlier.last().into_iter().for_each(Scope::request_close);
        if let Ok(node) = &opened {
            let (scope, members) = (Scope { node: node.clone() }, self.members.clone());
            // The fiber's first finalizer, so its last. It runs also if the fiber is closing already.
            let leave = scope.clone().defer(async move |_| {
                let mut members = lock(&members);
                let Some(fibers) = members.get_mut(&key) else { return Ok(()) };
                fibers.retain(|fiber| !Arc::ptr_eq(&fiber.node, &scope.node));
                if fibers.is_empty() {
                    members.remove(&key);
                }
                Ok(())
            });
            leave.ok();
        }
        Fiber::start(opened, |scope| async move {
            for fiber in earlier {
                fiber.closed().await;
            }
            body(scope).await
        })
    }

    /// Interrupts the key's fiber at once, even if the returned future is dropped.
    ///
    /// Awaiting the future waits for the fiber's cleanup, unless the caller is inside that fiber.
    pub fn remove(&self, key: &K) -> impl Future<Output = ()> + Send + use<K> {
        let fibers = lock(&self.members).get(key).cloned().unwrap_or_default();
        fibers.last().into_iter().for_each(Scope::request_close);
        async move {
            for fiber in fibers.iter().take_while(|fiber| !fiber.is_inside()) {
                fiber.closed().await;
            }
        }
    }

    /// Whether the key has a fiber that has neither ended nor been interrupted.
    pub fn contains(&self, key: &K) -> bool {
        lock(&self.members).get(key).is_some_and(|fibers| is_running(fibers))
    }

    /// The keys that the map [contains](Self::contains), in no particular order.
    pub fn keys(&self) -> Vec<K> {
        let members = lock(&self.members);
        members
            .iter()
            .filter(|(_, fibers)| is_running(fibers))
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// The scope that owns the members. Close or drain it to stop them and wait.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }
}

/// A new fiber's place in the map.
struct Entry<K> {
    key: K,
    opened: Result<Arc<Node>, Arc<Node>>,
    earlier: Vec<Scope>,
}

fn is_running(fibers: &[Scope]) -> bool {
    fibers.last().is_some_and(|fiber| !fiber.node.has(flag::CLOSING))
}

impl<K> Clone for FiberMap<K> {
    fn clone(&self) -> Self {
        Self { scope: self.scope.clone(), members: self.members.clone() }
    }
}

impl<K> fmt::Debug for FiberMap<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FiberMap").field(&self.scope).finish()
    }
}
