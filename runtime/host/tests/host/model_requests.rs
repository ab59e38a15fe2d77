//! Requests that outside code builds or changes.

use scopetree_host::testing::TestHost;
use scopetree_host::*;

use crate::support::*;

/// Streams its system prompt, and answers with it and the number of tools.
struct Mirror;

#[async_trait]
impl Model for Mirror {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        request.stream_text(request.system()).await;
        Ok(ModelReply::text(format!("{} with {} tools", request.system(), request.tools().len())))
    }
}

struct Rewriter;

#[async_trait]
impl Model for Rewriter {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        let aside = ModelRequest::new(request.session(), request.scope()).with_system("aside");
        assert_eq!(Mirror.respond(&aside).await?.text, "aside with 0 tools");
        assert!(!request.has_streamed());
        let changed = request.clone().with_system("changed").with_tools(&request.tools()[..1]);
        Mirror.respond(&changed).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_changed_request_is_shown_once_and_a_new_one_not_at_all() {
    let test = TestHost::start([work()]).await;
    let (events, outcome) = ask(&test.agent(Rewriter).await).await;
    assert_eq!(texts(&events), ["changed"]);
    assert_eq!(outcome.text, "changed with 1 tools");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn anyone_can_read_the_plugins_instructions() {
    let polite = PluginEntry::from_fn("polite", async |plugin: Activation| {
        Ok(plugin.instructions("Say please.")?)
    });
    let test = TestHost::start([polite, work()]).await;
    let offer = test.location().offer().await;
    assert_eq!(offer.instructions, ["Say please."]);
    assert_eq!(offer.tools, test.location().tools().await);
    test.close().await;
}
