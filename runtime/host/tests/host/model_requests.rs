//! Requests that outside code builds or changes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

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

#[tokio::test(start_paused = true)]
async fn a_shared_offer_is_not_copied_and_follows_each_change() {
    let (plugin, activation) = handing_out("changing");
    let is_denied = Arc::new(AtomicBool::new(false));
    let denies = is_denied.clone();
    let censor = PluginEntry::from_fn("censor", async move |plugin: Activation| {
        Ok(plugin.deny_tools(move |name| name == "b" && denies.load(Ordering::Relaxed))?)
    });
    let test = TestHost::start([plugin, censor]).await;
    let offer = async || test.session().shared_offer().await;
    let names = |offer: &Offer| offer.tools.iter().map(|it| it.name.clone()).collect::<Vec<_>>();
    let tool = |name| Tool::new(name, "", async |_, _: NoArguments| Ok(()));

    let first = offer().await;
    activation().set_tools([tool("a"), tool("b")]).unwrap();
    assert!(Arc::ptr_eq(&offer().await, &offer().await));
    assert_eq!(names(&*offer().await), ["a", "b"]);
    is_denied.store(true, Ordering::Relaxed);
    assert_eq!(names(&*offer().await), ["a"]);
    is_denied.store(false, Ordering::Relaxed);
    assert_eq!(names(&test.session().offer().await), ["a", "b"]);
    assert_eq!(first.tools, []);
    test.close().await;
}
