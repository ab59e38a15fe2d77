//! An Agent SDK `query()` loop, with one result: the one that comes after the background work.
//!
//!     cargo run --example claude_query -- "Review each crate in a subagent." [PATH_TO_CLAUDE]

use std::time::Duration;

use anyhow::{Context, ensure};
use scopetree_claude::ClaudeCode;
use scopetree_host::{Event, Host, QueryOptions, SessionOptions};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let prompt = args.next().context("usage: claude_query PROMPT [PATH_TO_CLAUDE]")?;
    let program = args.next().unwrap_or("claude".into());
    let claude = ClaudeCode::new(program).allowed_tools(["Agent", "Read"]).max_turns(50);

    let host = Host::builder().build().await?;
    let session = host.location(".")?.open(SessionOptions::new().backend(claude)).await?;
    let hold = QueryOptions::new().ceiling(Duration::from_secs(30 * 60));
    let mut query = session.query_with(prompt, hold).await?;
    while let Some(event) = query.next().await {
        match event {
            Event::ToolCall { tool, .. } => eprintln!("calling {tool}"),
            Event::Held { jobs, .. } => eprintln!("holding the answer for {} task(s)", jobs.len()),
            _ => {}
        }
    }
    let outcome = query.outcome().await;
    host.close().await?; // The CLI and all that it started are gone by here.

    println!("{}", outcome.text);
    ensure!(outcome.is_success(), "not a finished answer: {:?}", outcome.released);
    Ok(())
}
