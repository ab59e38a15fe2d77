//! An MCP session with a server: its start, and the requests that the plugin makes.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::Context;
use rmcp::{
    Peer, RoleClient,
    model::{
        CallToolRequest, CallToolRequestParams, CallToolResult, CancelledNotificationParam,
        ClientRequest, CustomRequest, RequestId, ServerPeerInfo, ServerResult, SubscriptionFilter,
        Tool,
    },
    service::{ClientCacheConfig, PeerRequestOptions},
};
use scopetree::Scope;
use scopetree_host::Error;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::{
    inbound::OnNotify,
    server::{Address, Failure, Handshake, PATIENCE, Server},
    settings::Settings,
};

const MAX_PAGES: usize = 64;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct Connection {
    pub(super) server: Server,
    pub(super) info: Arc<ServerPeerInfo>,
    peer: Peer<RoleClient>,
    call_timeout: Duration,
}

impl Connection {
    /// Starts the server in `scope`, and lists its tools.
    pub(super) async fn start(
        scope: &Scope,
        settings: &Settings,
        address: &Address,
        on_notify: Option<OnNotify>,
    ) -> anyhow::Result<(Self, Vec<Tool>)> {
        let (name, limit) = (&settings.name, settings.start_timeout());
        let began = Instant::now();
        let (mut handshake, mut first_problem) = (first_handshake(settings), None);
        loop {
            // A server may keep to the protocol of the first message that it got.
            let server = Server::start(scope.child("server"), name, address, on_notify.clone());
            let server = server.await.with_context(|| format!("the MCP server {name:?}"))?;
            let opening = open(&server, handshake, settings.call_timeout());
            let opened = timeout(limit.saturating_sub(began.elapsed()), opening).await;
            let opened = opened.unwrap_or_else(|_| {
                let problem = format!("did not list its tools within {limit:?}");
                Err(Failure::Fatal(server.error(&problem)))
            });
            let error = match (opened, first_problem) {
                (Ok((peer, info, tools)), _) => {
                    let call_timeout = settings.call_timeout();
                    return Ok((Self { server, info, peer, call_timeout }, tools));
                }
                (Err(Failure::Refused(problem)), None) => {
                    (handshake, first_problem) = (handshake.other(), Some(problem));
                    server.scope.close().await?;
                    continue;
                }
                (Err(Failure::Refused(problem)), Some(first)) if problem == first => {
                    server.error(&problem)
                }
                (Err(Failure::Refused(problem)), Some(first)) => {
                    server.error(&format!("{first}; with the other handshake it {problem}"))
                }
                (Err(Failure::Fatal(error)), Some(first)) => {
                    anyhow::bail!("{error} (with the other handshake it {first})")
                }
                (Err(Failure::Fatal(error)), None) => error,
            };
            return Err(error.into());
        }
    }

    pub(super) async fn tools(&self) -> Result<Vec<Tool>, Error> {
        let listed = list_tools(&self.server, &self.peer, &self.info);
        let late = |_| self.server.error("did not list its tools in time");
        timeout(self.call_timeout, listed).await.map_err(late)?
    }

    /// From protocol 2026-07-28, a server tells of new tools only while it is asked to.
    pub(super) async fn subscribe(&self) -> Infallible {
        let changes = self.info.capabilities.tools.as_ref().and_then(|tools| tools.list_changed);
        if self.info.protocol_version.has_initialize() || changes != Some(true) {
            return std::future::pending().await;
        }
        let mut pause = FIRST_PAUSE;
        loop {
            let filter = SubscriptionFilter::builder().tools_list_changed().build();
            if let Ok(mut subscription) = self.peer.listen(filter).await {
                // They may have changed while nobody listened.
                self.server.news.tools_changed();
                while let Ok(Some(_)) = subscription.next().await {}
                pause = FIRST_PAUSE;
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Calls a tool. If this is dropped before the answer has come, the server is told.
    pub(super) async fn call(&self, tool: &str, input: Value) -> Result<CallToolResult, Error> {
        let mut params = CallToolRequestParams::new(tool.to_owned());
        params.arguments = serde_json::from_value::<Option<_>>(input)
            .map_err(|_| Error::invalid("the arguments must be a JSON object"))?
            .or_else(|| Some(Default::default()));
        let request = ClientRequest::CallToolRequest(CallToolRequest::new(params));
        let options =
            PeerRequestOptions::with_timeout(self.call_timeout).reset_timeout_on_progress();
        match self.ask(request, options).await? {
            ServerResult::CallToolResult(result) => Ok(result),
            _ => Err(self.server.error("answered with something other than a tool's result")),
        }
    }

    /// A request outside the protocol. Its time limit is the caller's.
    pub(super) async fn request(&self, method: String, params: Value) -> Result<Value, Error> {
        let request = ClientRequest::CustomRequest(CustomRequest::new(method, Some(params)));
        Ok(json!(self.ask(request, PeerRequestOptions::no_options()).await?))
    }

    async fn ask(
        &self,
        request: ClientRequest,
        options: PeerRequestOptions,
    ) -> Result<ServerResult, Error> {
        let answer = async {
            let sent = self.peer.send_cancellable_request(request, options).await?;
            let mut unanswered = Unanswered(self, Some(sent.id.clone()));
            let answer = sent.await_response().await;
            unanswered.1 = None;
            answer
        };
        match answer.await {
            Ok(result) => Ok(result),
            Err(error) => Err(self.server.explain(error).await),
        }
    }
}

/// Cancels a request when it is dropped.
struct Unanswered<'a>(&'a Connection, Option<RequestId>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        let (scope, peer) = (&self.0.server.scope, self.0.peer.clone());
        let Some(id) = self.1.take().filter(|_| !scope.is_closing()) else { return };
        scope.fork("cancel", async move |_| {
            let cancel = CancelledNotificationParam::new(Some(id), None);
            let _ = timeout(PATIENCE, peer.notify_cancelled(cancel)).await;
            Ok(())
        });
    }
}

/// An older program may ignore or die of a request that it does not know, and SDKs list hooks only
/// for `initialize`. Over HTTP, a server that has both tells of new tools only in the newer one.
fn first_handshake(settings: &Settings) -> Handshake {
    match settings.url.is_some() && !settings.hooks {
        true => Handshake::Discover,
        false => Handshake::Initialize,
    }
}

async fn open(
    server: &Server,
    handshake: Handshake,
    write_limit: Duration,
) -> Result<(Peer<RoleClient>, Arc<ServerPeerInfo>, Vec<Tool>), Failure> {
    let peer = server.greet(handshake, write_limit).await?;
    peer.set_response_cache_config(ClientCacheConfig::disabled()).await;
    let info = peer.peer_info().ok_or_else(|| Failure::Refused("gave no capabilities".into()))?;
    let tools = list_tools(server, &peer, &info).await.map_err(Failure::Fatal)?;
    Ok((peer, info, tools))
}

async fn list_tools(
    server: &Server,
    peer: &Peer<RoleClient>,
    info: &ServerPeerInfo,
) -> Result<Vec<Tool>, Error> {
    if info.capabilities.tools.is_none() {
        return Ok(Vec::new());
    }
    match peer.list_all_tools_with_max_pages(MAX_PAGES).await {
        Ok(list) => Ok(list.items),
        Err(error) => Err(server.explain(error).await),
    }
}
