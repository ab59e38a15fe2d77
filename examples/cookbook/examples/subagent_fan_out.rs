//! A tool that reviews many files with subagents, three at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use schemars::JsonSchema;
use scopetree_host::testing::{ScriptedModel, last_user_text};
use scopetree_host::{Activation, Agent, Event, Host, Message, ModelReply, PluginEntry, Reply};
use scopetree_host::{SessionOptions, SubagentSpec, Tool, ToolCall};
use serde::Deserialize;
use serde_json::{Value, json};

const AT_ONCE: usize = 3;

#[derive(Deserialize, JsonSchema)]
struct Review {
    /// The files to review, one subagent each.
    files: Vec<String>,
}

async fn review_all(call: ToolCall, files: Vec<String>) -> anyhow::Result<Value> {
    let review = async |_scope, file| {
        // `foreground` stops the subagents if this call is cancelled.
        let job =
            call.start_subagent(SubagentSpec::new(format!("Review {file}")).foreground()).await?;
        job.ended().await;
        // `report` says that this result carries the ending, so no notice repeats it.
        Ok(json!({ "state": call.report(&job).state, "review": job.text() }))
    };
    let reviews = call.scope().for_each(files, AT_ONCE, review).await?;
    Ok(json!({ "reviews": reviews }))
}

async fn reviewer(plugin: Activation) -> anyhow::Result<()> {
    // The host completes a `later` reply, so the long wait holds up no rebuild.
    plugin.tool(Tool::new(
        "review",
        "Reviews files in parallel.",
        async |call, review: Review| Ok(Reply::later(review_all(call, review.files))),
    ))?;
    Ok(())
}

/// Stands in for a real model, and counts how many subagents use it at once.
fn model(peak: Arc<AtomicUsize>) -> ScriptedModel {
    let files: Vec<_> = (1..=8).map(|number| format!("part{number}.rs")).collect();
    let lead = ScriptedModel::new().call("review", json!({ "files": files })).say("All reviewed.");
    let busy = Arc::new(AtomicUsize::new(0));
    ScriptedModel::new().on_prompt("Review the project", lead).then(
        async move |messages: Vec<Message>| {
            peak.fetch_max(busy.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
            tokio::time::sleep(Duration::from_millis(50)).await;
            busy.fetch_sub(1, Ordering::SeqCst);
            Ok(ModelReply::text(format!("{}: fine.", last_user_text(&messages))))
        },
    )
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let host = Host::builder().build().await?;
    let location = host.location(".")?;
    location.activate([PluginEntry::from_fn("reviewer", reviewer)]).await?;
    let peak = Arc::new(AtomicUsize::new(0));
    let session =
        location.open(SessionOptions::new().backend(Agent::new(model(peak.clone())))).await?;

    let mut query = session.query("Review the project").await?;
    while let Some(event) = query.next().await {
        if let Event::Text { session, text, .. } = event {
            println!("{session}: {text}");
        }
    }
    assert!(query.outcome().await.is_success());
    assert_eq!(session.jobs().await?.len(), 8);
    assert!(peak.load(Ordering::SeqCst) <= AT_ONCE);

    Ok(host.close().await?)
}
