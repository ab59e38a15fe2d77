//! A plugin that owns a resource: a notes file, open for as long as the plugin is active.

use std::path::PathBuf;

use schemars::JsonSchema;
use scopetree_host::{Activation, Host, Plugin, PluginEntry, SessionOptions, Tool, async_trait};
use serde::Deserialize;
use serde_json::json;
use tokio::fs::File;
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::sync::Mutex;

/// The plugin's fields are its config.
#[derive(Deserialize)]
struct Notes {
    path: PathBuf,
}

#[derive(Deserialize, JsonSchema)]
struct Note {
    /// What to remember.
    text: String,
}

#[async_trait]
impl Plugin for Notes {
    fn id(&self) -> &str {
        "notes"
    }

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        let path = self.path.clone();
        let open = async move { Ok(Mutex::new(BufWriter::new(File::create(path).await?))) };
        // The release runs however the activation ends, after the calls in flight.
        let file = plugin
            .scope()
            .acquire(open, async |file, _exit| Ok(file.lock().await.flush().await?))
            .await?;
        plugin.tool(Tool::new("note", "Writes a note down.", async move |_call, note: Note| {
            file.lock().await.write_all(format!("{}\n", note.text).as_bytes()).await?;
            Ok("noted")
        }))?;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let dir = tempfile::tempdir()?;
    let notes_in =
        |name| PluginEntry::from_config::<Notes>(json!({ "path": dir.path().join(name) }));

    let host = Host::builder().build().await?;
    let location = host.location(dir.path())?;
    location.activate([notes_in("monday.txt")?]).await?;
    let session = location.open(SessionOptions::new()).await?;
    let (result, receipt) = session.call_tool("note", json!({ "text": "buy milk" })).await;
    receipt.acknowledge().await?;
    println!("note: {}", result.output);

    // A changed config is a new revision: the old file is flushed before the new one opens.
    let rebuild = location.activate([notes_in("tuesday.txt")?]).await?;
    println!("closed {:?}, started {:?}", rebuild.closed, rebuild.started);
    assert_eq!(std::fs::read_to_string(dir.path().join("monday.txt"))?, "buy milk\n");

    Ok(host.close().await?)
}
