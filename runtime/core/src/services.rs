use std::any::{Any, TypeId, type_name};
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

/// A map from types to shared values, which [`Layer`](crate::Layer)s build and read.
///
/// It is immutable and cheap to clone. A key can be a trait object.
///
/// ```
/// use std::{fmt::Display, sync::Arc};
///
/// let services = scopetree::Services::new().with::<dyn Display + Send + Sync>(Arc::new(7));
/// assert_eq!(services.get::<dyn Display + Send + Sync>().unwrap().to_string(), "7");
/// assert_eq!(services.require::<u8>().unwrap_err().to_string(), "no service of type `u8`");
/// ```
#[derive(Clone, Default)]
pub struct Services(Arc<HashMap<TypeId, Service>>);

/// The type under which a service is kept.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub(crate) id: TypeId,
    pub(crate) name: &'static str,
}

impl Key {
    pub(crate) fn of<T: ?Sized + 'static>() -> Self {
        Self { id: TypeId::of::<T>(), name: type_name::<T>() }
    }
}

#[derive(Clone)]
pub(crate) struct Service {
    key: Key,
    /// An `Arc<T>`, wrapped again because `T` may be unsized.
    value: Arc<dyn Any + Send + Sync>,
    /// The id of the layer that built it, if one did.
    pub(crate) built_by: Option<u64>,
}

impl Service {
    pub(crate) fn new<T: ?Sized + Send + Sync + 'static>(value: Arc<T>) -> Self {
        Self { key: Key::of::<T>(), value: Arc::new(value), built_by: None }
    }
}

impl Services {
    /// An empty map.
    pub fn new() -> Self {
        Self::default()
    }

    /// The service of type `T`, if there is one.
    pub fn get<T: ?Sized + Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        self.0.get(&TypeId::of::<T>())?.value.downcast_ref().cloned()
    }

    /// The service of type `T`, or an error that names the type.
    pub fn require<T: ?Sized + Send + Sync + 'static>(&self) -> Result<Arc<T>, MissingService> {
        self.get().ok_or(MissingService { service: type_name::<T>(), needed_by: None })
    }

    /// A copy of this map with `service` added, in place of any other of its type.
    #[must_use]
    pub fn with<T: ?Sized + Send + Sync + 'static>(&self, service: Arc<T>) -> Self {
        self.extended([Service::new(service)])
    }

    /// A copy of this map with everything in `other` added. Where both have a type, `other` wins.
    #[must_use]
    pub fn merge(&self, other: &Services) -> Self {
        self.extended(other.0.values().cloned())
    }

    /// The services of this map that are not in `base`, or are a different instance there.
    #[must_use]
    pub fn difference(&self, base: &Services) -> Self {
        let is_new = |service: &&Service| {
            base.lookup(service.key).is_none_or(|old| !Arc::ptr_eq(&old.value, &service.value))
        };
        Self::new().extended(self.0.values().filter(is_new).cloned())
    }

    /// Whether the map has no service.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn extended(&self, services: impl IntoIterator<Item = Service>) -> Self {
        let mut map = HashMap::clone(&self.0);
        map.extend(services.into_iter().map(|service| (service.key.id, service)));
        Self(Arc::new(map))
    }

    pub(crate) fn lookup(&self, key: Key) -> Option<&Service> {
        self.0.get(&key.id)
    }
}

impl fmt::Debug for Services {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names: Vec<_> = self.0.values().map(|service| service.key.name).collect();
        names.sort_unstable();
        f.debug_tuple("Services").field(&names).finish()
    }
}

/// A service was asked for, and nothing provides it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MissingService {
    pub(crate) service: &'static str,
    pub(crate) needed_by: Option<&'static str>,
}

impl MissingService {
    /// The name of the type that is missing.
    pub fn type_name(&self) -> &'static str {
        self.service
    }
}

impl fmt::Display for MissingService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "no service of type `{}`", self.service)?;
        self.needed_by.map_or(Ok(()), |user| write!(f, ", which `{user}` needs"))
    }
}

impl std::error::Error for MissingService {}
