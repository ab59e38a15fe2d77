use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};

use super::lock;
use crate::tree::rt::Mutex;
use crate::tree::{Finalizer, Kind, Origin, flag, role};
use crate::{Cause, Name, Scope};

/// A resource for each key, acquired when it is first leased and released when its last lease ends.
///
/// The resources live in a child of the owner. Scopes that lease them should be newer than the map,
/// or under another root, so that they close first. Clones share the leases; dropping one does
/// nothing.
///
/// ```
/// use scopetree::{Scope, SharedMap};
/// use std::sync::Arc;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> anyhow::Result<()> {
/// let app = Scope::root("app");
/// let tenants = SharedMap::new(&app, "tenants", async |scope, id: u32| {
///     let connect = async move { Ok(format!("database {id}")) };
///     Ok(scope.acquire(connect, async |_database, _exit| Ok(())).await?)
/// });
/// let (first, second) = (app.child("request"), app.child("request"));
/// assert!(Arc::ptr_eq(&tenants.lease(&first, 7).await?, &tenants.lease(&second, 7).await?));
/// # Ok(())
/// # }
/// ```
pub struct SharedMap<K, V>(Arc<Inner<K, V>>);

/// The options of a [`SharedMap`]. By default it has no limit on keys, and releases a resource as
/// soon as its last lease ends.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct SharedMapOptions {
    idle_for: Duration,
    capacity: Option<usize>,
}

impl SharedMapOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps a resource for this long after its last lease, in case it is wanted again.
    pub fn idle_for(self, idle_for: Duration) -> Self {
        Self { idle_for, ..self }
    }

    /// Refuses a lease with [`AtCapacity`] if it needs a new key while this many are in use, idle or
    /// being released.
    pub fn capacity(self, keys: usize) -> Self {
        Self { capacity: Some(keys), ..self }
    }
}

/// A [`SharedMap`] has no room for another key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the map is full: its capacity is {capacity}")]
pub struct AtCapacity {
    capacity: usize,
}

type Acquire<K, V> = dyn Fn(Scope, K) -> BoxFuture<'static, anyhow::Result<V>> + Send + Sync;
type Acquired<V> = Shared<BoxFuture<'static, Result<V, Cause>>>;

struct Inner<K, V> {
    scope: Scope,
    options: SharedMapOptions,
    acquire: Box<Acquire<K, V>>,
    /// Each key's latest version, until it has been released. Locked before any `Usage`.
    latest: Mutex<HashMap<K, Arc<Version<V>>>>,
}

/// One acquisition of a key's resource.
struct Version<V> {
    scope: Scope,
    usage: Mutex<Usage<V>>,
}

struct Usage<V> {
    /// `None` once the version takes no new lease.
    value: Option<Acquired<V>>,
    leases: usize,
    /// The fiber that will release the version, while it has no lease.
    idle_timer: Option<Scope>,
}

impl<K, V> SharedMap<K, V>
where
    K: Clone + Eq + Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// An empty map. `acquire` is given the resource's own scope, for its finalizers and fibers.
    #[track_caller]
    pub fn new<F, Fut>(owner: &Scope, name: impl Into<Name>, acquire: F) -> Self
    where
        F: FnOnce(Scope, K) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<V>> + Send + 'static,
    {
        Self::with_options(owner, name, SharedMapOptions::new(), acquire)
    }

    /// [`new`](Self::new) with options.
    #[track_caller]
    pub fn with_options<F, Fut>(
        owner: &Scope,
        name: impl Into<Name>,
        options: SharedMapOptions,
        acquire: F,
    ) -> Self
    where
        F: FnOnce(Scope, K) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<V>> + Send + 'static,
    {
        let scope = owner.child_from(Origin::here(name, Kind::Plain).with_role(role::PARALLEL));
        let acquire = Box::new(move |scope, key| acquire.clone()(scope, key).boxed());
        Self(Arc::new(Inner { scope, options, acquire, latest: Mutex::default() }))
    }

    /// Gives the key's resource, acquiring it if need be, and keeps it until `scope` closes.
    ///
    /// Callers that overlap share one acquisition, and its failure if it fails. A new one starts only
    /// after the last has been released, unless that was [invalidated](Self::invalidate).
    ///
    /// # Cancel safety
    ///
    /// Once polled, the lease lasts until `scope` closes, and the acquisition goes on while any lease
    /// does.
    #[track_caller]
    pub fn lease(
        &self,
        scope: &Scope,
        key: K,
    ) -> impl Future<Output = Result<V, Cause>> + Send + use<K, V> {
        let (map, scope, location) = (self.0.clone(), scope.clone(), Location::caller());
        async move {
            let lease = scope.child_from(Origin::at("lease", Kind::Plain, location));
            if lease.is_closing() {
                return scope.refuse(location).await;
            }
            let result = match map.begin_lease(key) {
                Ok((version, value)) => {
                    let (idle_for, used) = (map.options.idle_for, version.clone());
                    lease
                        .node
                        .defer(Finalizer::new(location, move |_| used.end_lease(idle_for)))?;
                    let result = value.await;
                    result.and_then(|value| version.scope.unless_closing(location, value))
                }
                Err(full) => Err(map.scope.node.failure(full.into(), location)),
            };
            match result.and_then(|value| lease.unless_closing(location, value)) {
                Ok(value) => Ok(value),
                Err(cause) => {
                    Err(lease.close().await.map_or_else(|e| cause.and(&e), |()| cause.clone()))
                }
            }
        }
    }

    /// Makes the next lease of `key` acquire a new resource, at once. The old one is released when
    /// its last lease ends.
    pub fn invalidate(&self, key: &K) {
        let Some(version) = lock(&self.0.latest).remove(key) else { return };
        let mut usage = lock(&version.usage);
        let (_value, is_unused) = (usage.value.take(), usage.leases == 0);
        drop(usage);
        if is_unused {
            version.scope.request_close();
        }
    }
}

impl<K, V> Inner<K, V>
where
    K: Clone + Eq + Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    fn begin_lease(self: &Arc<Self>, key: K) -> Result<(Arc<Version<V>>, Acquired<V>), AtCapacity> {
        let mut latest = lock(&self.latest);
        let previous = latest.get(&key).cloned();
        if let Some(version) = &previous
            && let Some(value) = version.share()
        {
            return Ok((version.clone(), value));
        }
        let is_full = |capacity: &usize| previous.is_none() && latest.len() >= *capacity;
        if let Some(capacity) = self.options.capacity.filter(is_full) {
            return Err(AtCapacity { capacity });
        }
        let location = self.scope.node.location;
        let scope = self.scope.child_from(Origin::at("entry", Kind::Plain, location));
        let usage = Usage { value: None, leases: 1, idle_timer: None };
        let version = Arc::new(Version { scope, usage: Mutex::new(usage) });
        let value = self.start(&version, key.clone(), previous.map(|old| old.scope.clone()));
        lock(&version.usage).value = Some(value.clone());
        latest.insert(key, version.clone());
        Ok((version, value))
    }

    /// Runs no user code but the key's, so the map may be locked.
    fn start(
        self: &Arc<Self>,
        version: &Arc<Version<V>>,
        key: K,
        previous: Option<Scope>,
    ) -> Acquired<V> {
        let (scope, location) = (version.scope.clone(), self.scope.node.location);
        let (map, own, own_key, earlier) =
            (self.clone(), version.clone(), key.clone(), previous.clone());
        let forget = async move |_| {
            // So that a later version cannot overlap the one before this.
            if let Some(earlier) = earlier {
                earlier.closed().await;
            }
            let mut latest = lock(&map.latest);
            if latest.get(&own_key).is_some_and(|latest| Arc::ptr_eq(latest, &own)) {
                latest.remove(&own_key);
            }
            Ok(())
        };
        scope.node.defer(Finalizer::new(location, forget)).ok();

        let origin = Origin::at("acquire", Kind::Fiber, location).with_flags(flag::RETURNS);
        let home = scope.child_from(Origin::at("resource", Kind::Plain, location));
        let (map, own, half_made) = (self.clone(), version.clone(), home.clone());
        let fiber = scope.fork_from(origin, async move |acquiring| {
            // Unless the acquisition succeeds, later callers must try again.
            acquiring.defer(async move |exit| {
                if let Some(cause) = exit.cause() {
                    let _value = lock(&own.usage).value.take();
                    half_made.close_with(cause.clone()).await?;
                }
                Ok(())
            })?;
            if let Some(previous) = previous {
                previous.closed().await;
            }
            (map.acquire)(home, key).await
        });
        fiber.join().boxed().shared()
    }
}

impl<V: Clone + Send + Sync + 'static> Version<V> {
    /// Adds a lease, unless the version has failed or is being released.
    fn share(&self) -> Option<Acquired<V>> {
        let mut usage = lock(&self.usage);
        let value = usage.value.clone().filter(|_| !self.scope.is_closing())?;
        usage.leases += 1;
        usage.idle_timer.take().inspect(Scope::request_close);
        Some(value)
    }

    async fn end_lease(self: Arc<Self>, idle_for: Duration) -> anyhow::Result<()> {
        let value = {
            let mut usage = lock(&self.usage);
            usage.leases -= 1;
            if usage.leases > 0 {
                return Ok(());
            }
            if !idle_for.is_zero() && usage.value.is_some() && !self.scope.is_closing() {
                usage.idle_timer = Some(self.release_after(idle_for));
                return Ok(());
            }
            usage.value.take()
        };
        let closed = self.scope.close().await;
        drop(value);
        Ok(closed?)
    }

    fn release_after(self: &Arc<Self>, idle_for: Duration) -> Scope {
        let (version, origin) =
            (self.clone(), Origin::at("idle", Kind::Fiber, self.scope.node.location));
        let timer = self.scope.fork_from(origin, async move |timer| {
            tokio::time::sleep(idle_for).await;
            let mut usage = lock(&version.usage);
            // A new lease stops the timer under this lock.
            if !timer.is_closing() {
                let _value = usage.value.take();
                drop(usage);
                version.scope.request_close();
            }
            Ok(())
        });
        timer.into_scope()
    }
}

impl<K, V> Clone for SharedMap<K, V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K, V> fmt::Debug for SharedMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedMap").field(&self.0.scope).finish()
    }
}
