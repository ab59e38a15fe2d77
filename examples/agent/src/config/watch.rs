//! Following the config file.
//!
//! It is read by path a few times a second. Unlike change events, that also covers editors that
//! rename, retargeted links, network file systems, and a directory that does not exist yet.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{ConfigFile, Plugins};

const POLL: Duration = Duration::from_millis(100);
/// An editor's save may pass through an empty or missing file, which must not lift a `deny`.
const SETTLE_IF_EMPTY: Duration = Duration::from_secs(2);

/// Applies each new content once it has stopped changing. A broken one changes nothing.
pub(crate) async fn watch(file: ConfigFile, text: String, plugins: Plugins) -> anyhow::Result<()> {
    // A pipe can be read only once.
    if file.path.as_ref().is_none_or(|path| path.exists() && !path.is_file()) {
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
