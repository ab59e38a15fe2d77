mod build;
mod plan;
mod shared;

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::FutureExt;
use futures::future::BoxFuture;

pub use plan::DependencyCycle;
pub use shared::SharedLayer;

use crate::services::{Key, Service};
use crate::{Cause, Scope, Services};

/// A recipe for one or more typed services, with what each needs and how it is released.
///
/// Building a layer starts each service as soon as those that it needs are up, and once however
/// often it is mentioned. Each gets a scope of its own, for finalizers and fibers. When the scope that
/// they were built into closes, each is released as soon as those that need it have been.
///
/// ```
/// use scopetree::{Layer, Scope};
/// use std::sync::Arc;
///
/// struct Url(&'static str);
/// struct Database(Arc<Url>);
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> anyhow::Result<()> {
/// let database = Layer::new(async |scope, services| {
///     let url = services.require::<Url>()?;
///     let close = async |_database, _exit| Ok(());
///     Ok(scope.acquire(async { Ok(Database(url)) }, close).await?)
/// });
/// let layers = database.needs::<Url>().merge(Layer::value(Arc::new(Url("db.test"))));
///
/// let app = Scope::root("app");
/// let services = layers.build(&app).await?;
/// assert_eq!(services.require::<Database>()?.0.0, "db.test");
/// app.close().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Default)]
#[must_use = "a layer does nothing until it is built"]
pub struct Layer {
    recipes: Vec<Recipe>,
}

type Constructor =
    dyn Fn(Scope, Services) -> BoxFuture<'static, anyhow::Result<Service>> + Send + Sync;

/// How one service is made.
#[derive(Clone)]
struct Recipe {
    /// Clones share it, and so are built once.
    id: u64,
    provides: Key,
    needs: Vec<Key>,
    /// Providers for this recipe alone.
    private: Layer,
    location: &'static Location<'static>,
    construct: Arc<Constructor>,
}

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Layer {
    /// A layer that provides a `T`.
    ///
    /// `construct` is given the service's own scope, and the services that the build started from
    /// together with those declared by [`needs`](Self::needs) and [`using`](Self::using).
    #[track_caller]
    pub fn new<T, F, Fut>(construct: F) -> Self
    where
        T: ?Sized + Send + Sync + 'static,
        F: FnOnce(Scope, Services) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<Arc<T>>> + Send + 'static,
    {
        let construct = move |scope, services| {
            construct.clone()(scope, services).map(|built| built.map(Service::new)).boxed()
        };
        let recipe = Recipe {
            id: next_id(),
            provides: Key::of::<T>(),
            needs: Vec::new(),
            private: Self::default(),
            location: Location::caller(),
            construct: Arc::new(construct),
        };
        Self { recipes: vec![recipe] }
    }

    /// A layer that provides a value which exists already.
    #[track_caller]
    pub fn value<T: ?Sized + Send + Sync + 'static>(service: Arc<T>) -> Self {
        Self::new(move |_, _| std::future::ready(Ok(service)))
    }

    /// Declares that this layer's services need a `T`: from a layer that it is merged with, or else
    /// from the services that it is built on.
    pub fn needs<T: ?Sized + Send + Sync + 'static>(self) -> Self {
        self.changed(|recipe| recipe.needs.push(Key::of::<T>()))
    }

    /// Gives this layer's services those of `provider`, without adding them to the result.
    pub fn using(self, provider: Layer) -> Self {
        self.changed(|recipe| recipe.private.recipes.extend(provider.recipes.iter().cloned()))
    }

    /// The services of both layers, which may need each other. Where both provide a type, `other`
    /// wins and the first is not built: this is how a test swaps in a fake.
    pub fn merge(mut self, other: Layer) -> Self {
        for recipe in other.recipes {
            self.recipes.retain(|kept| kept.provides.id != recipe.provides.id);
            self.recipes.push(recipe);
        }
        self
    }

    /// A copy whose services are built anew, and not shared with the original's.
    pub fn fresh(&self) -> Self {
        self.clone().changed(|_| {})
    }

    /// A recipe that is wired differently is a different recipe.
    fn changed(mut self, change: impl Fn(&mut Recipe)) -> Self {
        for recipe in &mut self.recipes {
            change(recipe);
            recipe.id = next_id();
        }
        self
    }

    /// [`build_on`](Self::build_on) no services.
    #[track_caller]
    pub fn build(
        &self,
        scope: &Scope,
    ) -> impl Future<Output = Result<Services, Cause>> + Send + use<> {
        self.build_on(scope, &Services::new())
    }

    /// Builds the services into `scope`, and gives `base` with them added.
    ///
    /// A [`MissingService`](crate::MissingService) or a [`DependencyCycle`] is reported before anything
    /// starts. If a service fails to start, those already started have been released on return, and
    /// `scope` stays open. A service that this same layer put into `base` is reused.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future rolls the build back in the background, and `scope` waits for that.
    #[track_caller]
    pub fn build_on(
        &self,
        scope: &Scope,
        base: &Services,
    ) -> impl Future<Output = Result<Services, Cause>> + Send + use<> {
        build::run(self.clone(), scope.clone(), base.clone(), Location::caller())
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.recipes.iter().map(|recipe| recipe.provides.name).collect();
        f.debug_tuple("Layer").field(&names).finish()
    }
}
