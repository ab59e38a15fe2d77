//! Wakes the agent when a file changes. Each watcher ends with its session or with the plugin.

use std::time::Duration;

use scopetree::Scope;
use scopetree_host::testing::{ScriptedModel, TestHost, last_user_text};
use scopetree_host::{Activation, Cursor, Event, ModelReply, PluginEntry, Session};

async fn watcher(plugin: Activation) -> anyhow::Result<()> {
    let sender = plugin.clone();
    Ok(plugin.on_session(async move |session: Session, scope: Scope| {
        let path = session.cwd().join("TODO.md");
        let mut known = tokio::fs::read_to_string(&path).await.unwrap_or_default();
        scope.fork("watcher", async move |_| -> anyhow::Result<()> {
            loop {
                tokio::time::sleep(Duration::from_millis(100)).await;
                let now = tokio::fs::read_to_string(&path).await.unwrap_or_default();
                if now != known {
                    // `notify` would wait for the next turn, and start none.
                    sender.wake(&session, &format!("TODO.md now says: {now}"))?;
                    known = now;
                }
            }
        });
        Ok(())
    })?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let test = TestHost::start([PluginEntry::from_fn("watcher", watcher)]).await;
    let parrot = ScriptedModel::new().otherwise(|seen| ModelReply::text(last_user_text(seen)));
    let mut events = test.agent(parrot).await.events(Cursor::START);
    std::fs::write(test.location().cwd().join("TODO.md"), "buy milk")?;
    while let Some((_, event)) = events.next().await {
        if let Event::TurnEnded { text, .. } = event {
            assert!(text.contains("buy milk"), "{text}");
            break;
        }
    }
    test.close().await;
    Ok(())
}
