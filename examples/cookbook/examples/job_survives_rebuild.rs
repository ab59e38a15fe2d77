//! A plugin's background job outlives the plugin, and is still announced once.

use std::time::Duration;

use schemars::JsonSchema;
use scopetree_host::{Activation, DurationArg, Host, JobSpec, PluginEntry, SessionOptions, Tool};
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize, JsonSchema)]
struct Brew {
    /// How long to steep, such as "3m".
    time: DurationArg,
}

async fn kettle(plugin: Activation) -> anyhow::Result<()> {
    plugin.tool(Tool::new("brew", "Brews tea in the background.", async |call, brew: Brew| {
        // The job belongs to the session, and its observer to the host. Neither is the plugin's.
        let steep = async move |_scope| {
            tokio::time::sleep(Duration::from(brew.time)).await;
            Ok("the tea is ready".to_owned())
        };
        let job = call.start_job(JobSpec::new("brew"), steep).await?;
        Ok(json!({ "job": job.id() }))
    }))?;
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let host = Host::builder().build().await?;
    let location = host.location(".")?;
    let kettle = PluginEntry::from_fn("kettle", kettle);
    location.activate([kettle.clone().revision("1")]).await?;

    let session = location.open(SessionOptions::new()).await?;
    let (result, receipt) = session.call_tool("brew", json!({ "time": "200ms" })).await;
    receipt.acknowledge().await?;

    let rebuild = location.activate([kettle.revision("2")]).await?;
    println!(
        "closed {:?}, started {:?}\n{}",
        rebuild.closed,
        rebuild.started,
        host.scope().snapshot()
    );

    session.wait_for_notice().await;
    let (notices, receipt) = session.take_notices();
    receipt.acknowledge().await?;
    let [notice] = &notices[..] else { anyhow::bail!("expected one notice, got {notices:?}") };
    println!("{} {}: {}", notice.status.job, notice.status.state, notice.text);
    assert_eq!(result.output["job"], notice.status.job.as_str());

    Ok(host.close().await?)
}
