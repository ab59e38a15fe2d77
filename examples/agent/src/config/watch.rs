//! Following the config file.
//!
//! It is read by path a few times a second. Unlike change events, that also covers editors that
//! rename, retargeted links, network file systems, and a directory that does not exist yet.

use std::time::Duration;

use scopetree::Scope;
use scopetree_host::{Error, Location, Rebuild};
use tokio::time::{Instant, sleep};

use super::{ConfigFile, Plugins};

const POLL: Duration = Duration::from_millis(100);
/// An editor's save may pass through an empty or missing file, which must not lift a `deny`.
const SETTLE_IF_EMPTY: Duration = Duration::from_secs(2);

impl ConfigFile {
    /// Activates the file's plugins in `location`, and again after each edit until `scope` closes.
    ///
    /// A mistake in the file is an error now, and later a `tracing` warning that changes nothing.
    /// Keys that are not about plugins, such as `model`, are checked but not applied.
    ///
    /// ```
    /// use scopetree_agent::{Catalogue, ConfigFile};
    ///
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let dir = tempfile::tempdir()?;
    /// # let path = dir.path().join("config.toml");
    /// std::fs::write(&path, "[[plugin]]\nid = 'wake'")?;
    /// let host = scopetree_host::Host::builder().build().await?;
    /// let config = ConfigFile::new(path, Catalogue::new());
    /// let first = config.follow(host.scope(), &host.location(".")?).await?;
    /// assert_eq!(first.started, ["permissions", "wake"]);
    /// # Ok(host.close().await?) }
    /// ```
    pub async fn follow(&self, scope: &Scope, location: &Location) -> Result<Rebuild, Error> {
        let (text, config) = self.load().await.map_err(Error::invalid)?;
        let (file, plugins) = (self.clone(), Plugins::new(location.clone()));
        let first = plugins.apply(config.plugins).await?;
        scope.fork("config", async move |_| watch(file, text, plugins).await);
        Ok(first)
    }
}

/// Applies each new content once it has stopped changing. A broken one changes nothing.
pub(crate) async fn watch(file: ConfigFile, text: String, plugins: Plugins) -> anyhow::Result<()> {
    if !file.can_be_read_again() {
        return Ok(());
    }
    let mut handled = Ok(text);
    let (mut seen, mut since) = (handled.clone(), Instant::now());
    loop {
        sleep(POLL).await;
        let now = file.read().await.map_err(|error| error.to_string());
        if now != seen {
            (seen, since) = (now, Instant::now());
            continue;
        }
        let has_text = seen.as_ref().is_ok_and(|text| !text.trim().is_empty());
        if seen == handled || !has_text && since.elapsed() < SETTLE_IF_EMPTY {
            continue;
        }
        handled = now;
        let applied = async {
            let config = file.parse(&handled.clone()?).map_err(|error| error.to_string())?;
            plugins.apply(config.plugins).await.map_err(|error| error.to_string())
        };
        if let Err(error) = applied.await {
            tracing::warn!("{error} (the config in force is unchanged)");
        }
    }
}
