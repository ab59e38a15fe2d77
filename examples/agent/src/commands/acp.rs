//! `scopetree acp`.

use std::sync::Arc;

use clap::Args;
use scopetree_acp::{Server, SessionRequest};
use scopetree_host::Session;

use super::limits::LimitArgs;
use crate::app::{App, Loaded, Setup};
use crate::backend::{BackendArgs, Choice};
use crate::context::Context;
use crate::exit::{Exit, Failure};

#[derive(Debug, Args)]
pub(crate) struct AcpArgs {
    #[command(flatten)]
    limits: LimitArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

/// What the sessions have in common.
struct Shared {
    context: Context,
    loaded: Loaded,
    choice: Choice,
    limits: LimitArgs,
    agent: Option<String>,
}

pub(crate) async fn run(args: AcpArgs, context: &Context) -> Result<Exit, Failure> {
    // After a signal, the sessions close with the command's scope.
    context.signals.or_stop(serve(args, context)).await.unwrap_or(Ok(Exit::Success))
}

async fn serve(AcpArgs { limits, backend }: AcpArgs, context: &Context) -> Result<Exit, Failure> {
    if backend.prompt(None)?.is_some() {
        return Err(Failure::usage("`acp` takes no prompt: its client sends them"));
    }
    let mut loaded =
        Setup { allow: limits.allow(&backend), ..Setup::default() }.load(context).await?;
    let choice = backend.choose(&loaded.config).await?;
    loaded.agents = backend.agents(&loaded.config.settings)?;
    let query_options = limits.for_query(&loaded.config.settings)?;
    let history = context.open_host(&loaded.config.settings.store, Vec::new()).await?;
    let shared =
        Arc::new(Shared { context: context.clone(), loaded, choice, limits, agent: backend.agent });
    let server = Server::new(async move |request| shared.open(request).await);
    server.query_options(query_options).history(history).serve_stdio(&context.scope).await?;
    Ok(Exit::Success)
}

impl Shared {
    /// Each session has a host of its own, so that no other gets its MCP servers.
    async fn open(&self, request: SessionRequest) -> anyhow::Result<Session> {
        let mut context = Context { scope: request.scope().clone(), ..self.context.clone() };
        context.common.cwd = Some(request.cwd().to_owned());
        let app = App::start(&context, self.loaded.again(request.mcp_servers()).await?).await?;
        let (approver, plugins) = (request.approver(), app.plugins.clone());
        let options = (request.options().backend(self.choice.clone().into_backend(&app)))
            .approver(async move |call| approver.decide(call, &plugins.permissions().await).await);
        let options = self.limits.for_session(options, self.agent.as_deref(), &app.settings);
        Ok(request.open(&app.host, options).await?)
    }
}
