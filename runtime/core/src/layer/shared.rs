use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};

use super::{Layer, build};
use crate::tree::{Finalizer, Kind, Origin};
use crate::{Cause, Scope, Services};

/// A layer that is built when it is first leased and released when its last lease ends, from
/// [`Layer::share`]. Clones share the leases; dropping one does nothing.
#[derive(Clone)]
pub struct SharedLayer(Arc<Pool>);

struct Pool {
    layer: Layer,
    base: Services,
    scope: Scope,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    leases: usize,
    latest: Option<Build>,
}

#[derive(Clone)]
struct Build {
    scope: Scope,
    result: Shared<BoxFuture<'static, Result<Services, Cause>>>,
}

impl Layer {
    /// Lets scopes with unrelated lifetimes use one build of this layer on `base`.
    ///
    /// The services live under `owner`, in the place of a child opened now. Scopes that lease them
    /// should therefore be newer than this call, or under another root, so that they close first.
    #[track_caller]
    pub fn share(&self, owner: &Scope, base: &Services) -> SharedLayer {
        let (layer, base, scope) = (self.clone(), base.clone(), owner.child("shared layer"));
        SharedLayer(Arc::new(Pool { layer, base, scope, state: Mutex::default() }))
    }
}

impl SharedLayer {
    /// Gives the services, building them if need be, and keeps them until `scope` closes.
    ///
    /// Callers that overlap share one build, and its failure if it fails. A new build starts only
    /// after the last one has been released.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the lease lasts until `scope` closes, and the build goes on while any lease does.
    #[track_caller]
    pub fn lease(
        &self,
        scope: &Scope,
    ) -> impl Future<Output = Result<Services, Cause>> + Send + use<> {
        let (pool, scope, location) = (self.0.clone(), scope.clone(), Location::caller());
        async move {
            let lease = scope.child_from(Origin::at("lease", Kind::Plain, location));
            if lease.is_closing() {
                return Err(scope.node.refusal(location));
            }
            let result = pool.begin_lease();
            lease.node.defer(Finalizer::new(location, async move |_| pool.end_lease().await))?;
            match result.await {
                Ok(_) if lease.is_closing() => Err(scope.node.refusal(location)),
                Ok(services) => Ok(services),
                Err(cause) => {
                    Err(lease.close().await.map_or_else(|e| cause.and(&e), |()| cause.clone()))
                }
            }
        }
    }
}

impl Pool {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn begin_lease(&self) -> Shared<BoxFuture<'static, Result<Services, Cause>>> {
        let mut state = self.lock();
        state.leases += 1;
        if let Some(build) = state.latest.as_ref().filter(|build| !build.scope.is_closing()) {
            return build.result.clone();
        }
        let location = self.scope.node.location;
        let scope = self.scope.child_from(Origin::at("build", Kind::Plain, location));
        let previous = state.latest.take().map(|build| build.scope);
        // Uninterruptible, so that this build cannot count as released before the previous one is.
        let turn = scope.fork_from(Origin::at("turn", Kind::Region, location), async |_| {
            if let Some(previous) = previous {
                previous.closed().await;
            }
            Ok(())
        });
        let building = build::run(self.layer.clone(), scope.clone(), self.base.clone(), location);
        let fiber = scope.fork_from(Origin::at("builder", Kind::Fiber, location), async |_| {
            turn.join().await?;
            Ok(building.await?)
        });
        let result = fiber.join().boxed().shared();
        state.latest = Some(Build { scope, result: result.clone() });
        result
    }

    async fn end_lease(&self) -> anyhow::Result<()> {
        let unused = {
            let mut state = self.lock();
            state.leases -= 1;
            let is_last = state.leases == 0;
            state.latest.as_mut().filter(|_| is_last).map(|build| {
                build.scope.request_close();
                // Lets go of the services, which the result would otherwise keep in memory.
                let refusal = Err(build.scope.node.refusal(build.scope.node.location));
                let spent = std::future::ready(refusal).boxed().shared();
                (build.scope.close(), std::mem::replace(&mut build.result, spent))
            })
        };
        if let Some((close, _services)) = unused {
            close.await?;
        }
        Ok(())
    }
}

impl fmt::Debug for SharedLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedLayer").field(&self.0.layer).finish()
    }
}
