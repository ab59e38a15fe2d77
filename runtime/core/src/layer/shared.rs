use std::fmt;
use std::panic::Location;

use super::{Layer, build};
use crate::{Cause, Scope, Services, SharedMap};

/// A layer that is built when it is first leased and released when its last lease ends, from
/// [`Layer::share`]. Clones share the leases; dropping one does nothing.
#[derive(Clone)]
pub struct SharedLayer {
    layer: Layer,
    build: SharedMap<(), Services>,
}

impl Layer {
    /// Lets scopes with unrelated lifetimes use one build of this layer on `base`.
    ///
    /// The services live under `owner`, in the place of a child opened now. Scopes that lease them
    /// should therefore be newer than this call, or under another root, so that they close first.
    #[track_caller]
    pub fn share(&self, owner: &Scope, base: &Services) -> SharedLayer {
        let (layer, base, location) = (self.clone(), base.clone(), Location::caller());
        let build = SharedMap::new(owner, "shared layer", async move |scope, ()| {
            Ok(build::run(layer, scope, base, location).await?)
        });
        SharedLayer { layer: self.clone(), build }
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
        self.build.lease(scope, ())
    }
}

impl fmt::Debug for SharedLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedLayer").field(&self.layer).finish()
    }
}
