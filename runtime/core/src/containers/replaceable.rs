use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::lock;
use crate::tree::rt::Mutex;
use crate::tree::{Kind, Origin};
use crate::{Cause, Name, Scope};

/// A resource that can be swapped for a new one while it is in use, such as a client with fresh
/// credentials.
///
/// Each version has a scope of its own. Clones share the resource; dropping one does nothing.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> anyhow::Result<()> {
/// let app = scopetree::Scope::root("app");
/// let token = scopetree::Replaceable::new(&app, "token", async |_scope| Ok("old")).await?;
/// assert!(token.replace(async |_scope| anyhow::bail!("the issuer is down")).await.is_err());
/// assert_eq!(token.get()?, "old");
/// token.replace(async |_scope| Ok("new")).await?;
/// assert_eq!(token.get()?, "new");
/// # Ok(())
/// # }
/// ```
pub struct Replaceable<T> {
    scope: Scope,
    current: Arc<Mutex<(Scope, T)>>,
}

impl<T: Clone> Replaceable<T> {
    /// Acquires the first version, in a new child of `owner`.
    ///
    /// `acquire` is given that version's scope, for its finalizers and fibers. If it fails or is
    /// dropped, that scope is closed.
    #[track_caller]
    pub fn new<N, F, Fut>(
        owner: &Scope,
        name: N,
        acquire: F,
    ) -> impl Future<Output = Result<Self, Cause>> + use<T, N, F, Fut>
    where
        N: Into<Name>,
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        let (owner, origin) = (owner.clone(), Origin::here(name, Kind::Plain));
        let location = origin.location;
        async move {
            let first = |scope, _| async move { Ok(version(scope, location, acquire).await?) };
            let (scope, first) = owner.build_child(origin, first).await?;
            Ok(Self { scope, current: Arc::new(Mutex::new(first)) })
        }
    }

    /// A clone of the current version. It fails as [closed](Cause::is_closed) once its owner has begun
    /// to release it.
    #[track_caller]
    pub fn get(&self) -> Result<T, Cause> {
        let value = lock(&self.current).1.clone();
        self.scope.unless_closing(Location::caller(), value)
    }

    /// Acquires a new version, makes it the current one, and then releases the old.
    ///
    /// If the acquisition fails or is dropped, the old version stays. If the release fails, that is
    /// the error, and the new version stays. Of calls that overlap, the last to acquire wins.
    #[track_caller]
    pub fn replace<F, Fut>(
        &self,
        acquire: F,
    ) -> impl Future<Output = Result<(), Cause>> + use<T, F, Fut>
    where
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        let (Self { scope, current }, location) = (self.clone(), Location::caller());
        async move {
            let new = version(scope, location, acquire).await?;
            let (old, _) = std::mem::replace(&mut *lock(&current), new);
            old.close().await
        }
    }
}

async fn version<F, Fut, T>(
    scope: Scope,
    location: &'static Location<'static>,
    acquire: F,
) -> Result<(Scope, T), Cause>
where
    F: FnOnce(Scope) -> Fut,
    Fut: Future<Output = anyhow::Result<T>>,
{
    scope.build_child(Origin::at("version", Kind::Plain, location), |own, _| acquire(own)).await
}

impl<T> Clone for Replaceable<T> {
    fn clone(&self) -> Self {
        Self { scope: self.scope.clone(), current: self.current.clone() }
    }
}

impl<T> fmt::Debug for Replaceable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replaceable").field(&self.scope).finish()
    }
}
