//! A host's open locations.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use scopetree::Scope;

use super::Location;
use crate::base::Error;
use crate::env::Env;

#[derive(Debug)]
pub(crate) struct Locations {
    env: Arc<Env>,
    scope: Scope,
    open: Mutex<BTreeMap<PathBuf, Location>>,
}

impl Locations {
    pub(crate) fn new(env: Arc<Env>, scope: Scope) -> Arc<Self> {
        Arc::new(Self { env, scope, open: Mutex::default() })
    }

    pub(crate) fn scope(&self) -> &Scope {
        &self.scope
    }

    pub(crate) fn list(&self) -> Vec<Location> {
        self.open.lock().values().cloned().collect()
    }

    /// The location for `cwd`, or a new one if there is none or it is closing.
    pub(crate) fn open(self: &Arc<Self>, cwd: PathBuf) -> Result<Location, Error> {
        let mut open = self.open.lock();
        if let Some(location) = open.get(&cwd).filter(|location| !location.is_closing()) {
            return Ok(location.clone());
        }
        let limit = self.env.limits.locations;
        if open.len() >= limit && !open.contains_key(&cwd) {
            return Err(Error::limit("open locations", limit, "close one first"));
        }
        let location = Location::new(self.env.clone(), self.clone(), cwd.clone())?;
        open.insert(cwd, location.clone());
        Ok(location)
    }

    pub(super) fn forget(&self, cwd: &Path) {
        let mut open = self.open.lock();
        // Another may have been opened in its place.
        if open.get(cwd).is_some_and(Location::is_closing) {
            open.remove(cwd);
        }
    }
}
