//! Allows each session two deploys, and remembers the count when the host restarts.

use scopetree_host::testing::TestHost;
use scopetree_host::{Activation, Host, NoArguments, PluginEntry, SessionOptions, Tool};
use scopetree_sqlite::SqliteStore;
use serde_json::json;

async fn deployer(plugin: Activation) -> anyhow::Result<()> {
    let handle = plugin.clone();
    Ok(plugin.tool(Tool::new("deploy", "Deploys.", async move |call, _: NoArguments| {
        let state = handle.session_state(call.session());
        let count = state.update("deploys", |count: &mut u32| *count += 1).await?;
        anyhow::ensure!(count <= 2, "this session has deployed twice already");
        Ok(format!("deploy number {count}"))
    }))?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let dir = tempfile::tempdir()?;
    let start = async || {
        let host = Host::builder().store(SqliteStore::open(dir.path().join("state")).await?);
        let plugins = [PluginEntry::from_fn("deployer", deployer)];
        anyhow::Ok(TestHost::start_in(dir.path(), host, plugins).await)
    };
    let first = start().await?;
    first.call("deploy", json!({})).await;
    let id = first.session().id().clone();
    first.close().await;

    let second = start().await?;
    let session = second.location().resume(&id, SessionOptions::new()).await?;
    assert_eq!(session.call_tool("deploy", json!({})).await.0.output["text"], "deploy number 2");
    assert!(session.call_tool("deploy", json!({})).await.0.is_error);
    second.close().await;
    Ok(())
}
