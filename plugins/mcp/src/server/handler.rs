//! Answers MCP requests from a session.

use std::{convert::Infallible, sync::Arc, time::Duration};

use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, CustomRequest, CustomResult,
        ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities,
        ServerConfig, SubscriptionFilter, Tool, ToolAnnotations,
    },
    service::{NotificationContext, RequestContext, SubscriptionContext},
};
use scopetree::Scope;
use scopetree_host::{Error, ErrorCode, Event, Image, Receipt, ToolResult, ToolSpec};
use serde_json::{Map, Value};
use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use super::{
    Server, reply, schema,
    wire::{Attached, Connection, Handling},
};
use crate::{clip, lines::UNREADABLE};

const MAX_CALLS: usize = 1024;
/// What the large requests in flight and the large replies that wait to be written may add up to.
const MAX_BYTES: usize = 64 << 20;
/// A message up to this size is bounded by the limits on numbers alone.
const SMALL_MESSAGE: usize = 64 << 10;
/// Some providers refuse a request that has a longer one.
const MAX_DESCRIPTION_CHARS: usize = 1024;
const WIND_UP: Duration = Duration::from_secs(1);
const PROGRESS_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Handler {
    server: Server,
    /// Owns all that rmcp's tasks wait for.
    requests: Scope,
    connection: Arc<Connection>,
    calls: Semaphore,
    bytes: Arc<Semaphore>,
    /// Held by whoever tells a client of the older protocol about new tools.
    announcer: Mutex<()>,
}

impl Handler {
    pub(super) fn new(server: Server, requests: Scope, connection: Arc<Connection>) -> Self {
        let (calls, announcer) = (Semaphore::new(MAX_CALLS), Mutex::new(()));
        Self {
            server,
            requests,
            connection,
            calls,
            bytes: Semaphore::new(MAX_BYTES).into(),
            announcer,
        }
    }

    /// Counts a request or a result against the memory limit, until the permit is dropped.
    fn reserve(&self, bytes: usize, consequence: &str) -> Result<OwnedSemaphorePermit, Error> {
        let bytes = bytes.saturating_sub(SMALL_MESSAGE).min(MAX_BYTES) as u32;
        self.bytes.clone().try_acquire_many_owned(bytes).map_err(|_| {
            let message = format!("{MAX_BYTES} bytes of requests and unread replies are waiting");
            Error::new(ErrorCode::LimitReached, format!("{message}, so {consequence}"))
        })
    }

    fn reply(&self, tool: &str, result: ToolResult, news: Vec<Event>) -> CallToolResult {
        match self.server.is_brief {
            true => reply::brief(tool, &result, &news),
            false => reply::full(result, news),
        }
    }

    async fn tools(&self) -> Vec<Tool> {
        let specs = self.server.sessions.main.offer().await.tools;
        let offered = specs.into_iter().filter(|spec| !self.server.hidden.contains(&spec.name));
        offered.map(listed).collect()
    }

    async fn call(
        &self,
        request: CallToolRequestParams,
        context: &RequestContext<RoleServer>,
    ) -> Result<(ToolResult, Receipt), Error> {
        let (tool, input) = (&*request.name, request.arguments.unwrap_or_default().into());
        if self.server.hidden.iter().any(|hidden| hidden == tool) {
            let message = format!("the tool {tool:?} is not served over MCP");
            return Err(Error::new(ErrorCode::UnknownTool, message));
        }
        let _place = self.calls.try_acquire().map_err(|_| {
            let message = format!("the limit of {MAX_CALLS} calls at once was reached");
            Error::new(ErrorCode::LimitReached, message)
        })?;
        let _memory = self.reserve(weight(&input), "the call was not made")?;
        let Handling { timed_out, .. } = &self.connection.handle(&context.id);
        let cancelled = async {
            context.ct.cancelled().await;
            if timed_out.is_cancelled() {
                std::future::pending().await
            }
        };
        let answer = self.requests.scoped("request", async |_| {
            tokio::select! {
                biased;
                () = cancelled => Ok(None),
                answer = self.server.sessions.call(tool, input, timed_out.cancelled()) => Ok(Some(answer)),
                never = report_progress(context) => match never {},
            }
        });
        match answer.await {
            Ok(Some(answer)) => Ok(answer),
            Ok(None) => Err(Error::new(ErrorCode::Cancelled, "the call was cancelled")),
            Err(_) if self.requests.is_closing() => {
                Err(Error::new(ErrorCode::Closed, "the server is closing, and cancelled the call"))
            }
            Err(cause) => Err(cause.into()),
        }
    }

    /// Runs `announce` after each rebuild that changed the tools, until it fails or `until` comes.
    async fn on_new_tools<Fut: Future<Output = bool>>(
        &self,
        until: impl Future<Output = ()>,
        announce: impl Fn() -> Fut,
    ) {
        let session = &self.server.sessions.main;
        let follow = async {
            let mut events = session.events(session.cursor());
            let mut known = self.tools().await;
            while let Some((_, event)) = events.next().await {
                if matches!(event, Event::Plugins(_) | Event::Gap { .. }) {
                    let before = std::mem::replace(&mut known, self.tools().await);
                    if before != known && !announce().await {
                        return;
                    }
                }
            }
        };
        let followed = self.requests.scoped("tool changes", async |_| {
            tokio::select! {
                () = follow => Ok(()),
                () = until => Ok(()),
            }
        });
        let _ = followed.await;
    }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        let tools = ServerCapabilities::builder().enable_tools().enable_tool_list_changed();
        let mut config = ServerConfig::new(tools.build()).with_server_info(crate::implementation());
        config.instructions = self.server.instructions.clone();
        config
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        match self.requests.scoped("list", async |_| Ok(self.tools().await)).await {
            Ok(tools) => Ok(ListToolsResult::with_all_items(tools)),
            Err(cause) => Err(ErrorData::internal_error(cause.summary(), None)),
        }
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let tool = request.name.clone();
        let answer = self.call(request, &context).await.and_then(|(result, receipt)| {
            let images = reply::images_of(&result)
                .iter()
                .map(Image::byte_len)
                .fold(0, usize::saturating_add);
            let bytes = weight(&result.output).saturating_add(images);
            let memory = self.reserve(bytes, "the call was made but its result was dropped")?;
            Ok((result, Some(receipt), Some(memory)))
        });
        let (result, of_result, memory) = answer.unwrap_or_else(|error| (error.into(), None, None));
        let images = reply::images(&self.server.sessions.main, &result).await;
        let _ = tokio::time::timeout(WIND_UP, self.connection.timeouts_handled()).await;
        // After a cancellation the id may already be another call's, and a client that is leaving
        // will pass nothing on.
        if context.ct.is_cancelled() || self.requests.is_closing() {
            return Ok(self.reply(&tool, result, Vec::new()).into());
        }
        let (news, mut receipts) = self.server.sessions.take_news();
        receipts.extend(of_result);
        self.connection.attach(&context.id, Attached { receipts, memory });
        let mut reply = self.reply(&tool, result, news);
        reply.content.extend(images);
        Ok(reply.into())
    }

    async fn on_custom_request(
        &self,
        request: CustomRequest,
        _: RequestContext<RoleServer>,
    ) -> Result<CustomResult, ErrorData> {
        let why = request.params.as_ref().and_then(|params| params["message"].as_str());
        Err(match why.filter(|_| request.method == UNREADABLE) {
            Some(why) => ErrorData::invalid_request(why.to_owned(), None),
            None => ErrorData::new(rmcp::model::ErrorCode::METHOD_NOT_FOUND, request.method, None),
        })
    }

    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let Ok(_only_one) = self.announcer.try_lock() else { return };
        let announce = || async { context.peer.notify_tool_list_changed().await.is_ok() };
        self.on_new_tools(std::future::pending(), announce).await;
    }

    fn accepted_subscription_filter(
        &self,
        asked: &SubscriptionFilter,
    ) -> Option<SubscriptionFilter> {
        // rmcp narrows it to the capabilities.
        Some(asked.clone())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let wanted = context.accepted().tools_list_changed == Some(true);
        let announce =
            || async { !wanted || context.sink().notify_tool_list_changed().await.is_ok() };
        self.on_new_tools(context.cancelled(), announce).await;
        Ok(())
    }
}

/// Keeps the client from timing the call out, if it asked for that.
async fn report_progress(context: &RequestContext<RoleServer>) -> Infallible {
    let Some(token) = context.meta.get_progress_token() else {
        return std::future::pending().await;
    };
    let started = Instant::now();
    loop {
        tokio::time::sleep(PROGRESS_EVERY).await;
        let seconds = started.elapsed().as_secs();
        let progress = ProgressNotificationParam::new(token.clone(), seconds as f64);
        let progress = progress.with_message(format!("running for {seconds}s"));
        let _ = context.peer.notify_progress(progress).await;
    }
}

/// Roughly the memory that a value takes.
fn weight(value: &Value) -> usize {
    128 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(weight).sum(),
        Value::Object(fields) => fields.iter().map(|(key, value)| key.len() + weight(value)).sum(),
        _ => 0,
    }
}

fn listed(spec: ToolSpec) -> Tool {
    let description = clip(&spec.description, MAX_DESCRIPTION_CHARS);
    // Claude Code hides a tool until it is searched for. That suits other servers' many tools.
    let is_own = !spec.name.contains("__");
    let mut tool = Tool::new(spec.name, description, schema::portable(spec.input_schema));
    tool.annotations = spec.read_only.then(|| ToolAnnotations::new().read_only(true));
    let always_load = Map::from_iter([("anthropic/alwaysLoad".to_owned(), true.into())]);
    tool.meta = is_own.then(|| always_load.into());
    tool
}
