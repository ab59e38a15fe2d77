//! The sessions that one client has open. Each is served by a fiber of its own.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use agent_client_protocol::v1::Responder;
use agent_client_protocol::v1::schema::{McpServer, PromptRequest, PromptResponse, SessionId};
use parking_lot::Mutex;
use scopetree::Scope;
use scopetree_host::{Error, ErrorCode, PluginEntry};
use tokio::sync::mpsc::{self, OwnedPermit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::client::{Client, Connection, refusal};
use crate::conversation::{Command, Conversation, Done};
use crate::request::as_plugins;
use crate::wire::Outbox;
use crate::{Approver, Server, SessionRequest};

const MAX_SESSIONS: usize = 256;
const QUEUED_COMMANDS: usize = 8;

/// The parameters that the requests for a session share.
pub(crate) struct Wanted {
    cwd: PathBuf,
    mcp_servers: Vec<McpServer>,
    stored: Option<SessionId>,
    is_replayed: bool,
}

impl Wanted {
    pub(crate) fn new(cwd: PathBuf, mcp_servers: Vec<McpServer>) -> Self {
        Self { cwd, mcp_servers, stored: None, is_replayed: false }
    }

    pub(crate) fn stored(self, id: SessionId) -> Self {
        Self { stored: Some(id), ..self }
    }

    pub(crate) fn replayed(self) -> Self {
        Self { is_replayed: true, ..self }
    }
}

#[derive(Clone)]
pub(crate) struct Sessions {
    server: Server,
    scope: Scope,
    outbox: Outbox,
    places: Arc<Semaphore>,
    open: Arc<Mutex<HashMap<SessionId, Handle>>>,
}

#[derive(Clone)]
struct Handle {
    commands: mpsc::Sender<Command>,
    /// That of the latest prompt, which also cancels it as it ends.
    prompt: Option<CancellationToken>,
}

impl Handle {
    fn is_prompting(&self) -> bool {
        self.prompt.as_ref().is_some_and(|prompt| !prompt.is_cancelled())
    }

    fn reserve(&self) -> Result<OwnedPermit<Command>, Error> {
        let busy = |_| Error::new(ErrorCode::Busy, "too many requests wait for this session");
        self.commands.clone().try_reserve_owned().map_err(busy)
    }

    fn reserve_if_idle(&self) -> Result<OwnedPermit<Command>, Error> {
        if self.is_prompting() {
            let message = "this session is answering a prompt; wait for it, or cancel it";
            return Err(Error::new(ErrorCode::Busy, message));
        }
        self.reserve()
    }
}

impl Sessions {
    pub(crate) fn new(server: Server, scope: Scope, outbox: Outbox) -> Self {
        let places = Arc::new(Semaphore::new(MAX_SESSIONS));
        Self { server, scope, outbox, places, open: Arc::default() }
    }

    pub(crate) fn open(&self, mut wanted: Wanted, connection: Connection, done: Done) {
        if let Some(handle) = wanted.stored.as_ref().and_then(|id| self.handle(id).ok()) {
            return match handle.reserve_if_idle() {
                Ok(permit) => _ = permit.send(Command::Greet { replay: wanted.is_replayed, done }),
                Err(error) => done(Err(error)),
            };
        }
        let (place, mcp_servers) = match self.admit(&mut wanted) {
            Ok(admitted) => admitted,
            Err(error) => return done(Err(error)),
        };
        let (commands, queued) = mpsc::channel(QUEUED_COMMANDS);
        let handle = Handle { commands, prompt: None };
        // At once, so that a second load finds it.
        if let Some(id) = &wanted.stored {
            self.insert(id.clone(), handle.clone());
        }
        let (sessions, client) = (self.clone(), Client { connection, outbox: self.outbox.clone() });
        self.scope.fork("session", async move |scope| {
            let (_place, resources) = (place, scope.child("resources"));
            let (asker, questions) = mpsc::channel(1);
            let request = SessionRequest {
                cwd: wanted.cwd,
                stored: wanted.stored.as_ref().map(|id| (*id.0).into()),
                mcp_servers,
                scope: resources.clone(),
                approver: Approver::new(client.connection.clone(), asker),
            };
            let session = match scope.scoped("open", |_| (sessions.server.open)(request)).await {
                Ok(session) => session,
                Err(cause) => {
                    drop(queued);
                    done(Err(cause.into()));
                    return Ok(());
                }
            };
            let id = SessionId::new(session.id().as_str());
            if wanted.stored.is_none() {
                sessions.insert(id.clone(), handle);
            }
            let options = sessions.server.query_options.clone();
            let conversation = Conversation::new(session, client, options, questions);
            let closer = conversation.run(wanted.is_replayed, done, queued).await;
            let closed = resources.close().await;
            match closer {
                Some(done) => done(closed.map(|()| id).map_err(Error::from)),
                None => closed?,
            }
            Ok(())
        });
    }

    pub(crate) fn prompt(&self, request: PromptRequest, responder: Responder<PromptResponse>) {
        let id = &request.session_id;
        let permit = match self.handle(id).and_then(|handle| handle.reserve_if_idle()) {
            Ok(permit) => permit,
            Err(error) => return drop(responder.respond_with_error(refusal(error))),
        };
        let cancel = CancellationToken::new();
        if let Some(handle) = self.open.lock().get_mut(id) {
            handle.prompt = Some(cancel.clone());
        }
        permit.send(Command::Prompt {
            content: request.prompt,
            cancel,
            responder: responder.into(),
        });
    }

    pub(crate) fn cancel(&self, id: &SessionId) {
        let Ok(handle) = self.handle(id) else { return };
        match &handle.prompt {
            Some(prompt) if handle.is_prompting() => prompt.cancel(),
            _ => _ = handle.commands.try_send(Command::Interrupt),
        }
    }

    pub(crate) fn close(&self, id: &SessionId, done: Done) {
        let reserved = self.handle(id).and_then(|handle| Ok((handle.reserve()?, handle.prompt)));
        match reserved {
            Ok((permit, prompt)) => {
                prompt.inspect(CancellationToken::cancel);
                permit.send(Command::Close(done));
            }
            Err(error) => done(Err(error)),
        }
    }

    fn admit(
        &self,
        wanted: &mut Wanted,
    ) -> Result<(OwnedSemaphorePermit, Vec<PluginEntry>), Error> {
        if !wanted.cwd.is_absolute() || !wanted.cwd.is_dir() {
            let message = format!("{:?} is not the absolute path of a directory", wanted.cwd);
            return Err(Error::new(ErrorCode::CwdNotFound, message));
        }
        let place = self.places.clone().try_acquire_owned().map_err(|_| {
            let message = format!("{MAX_SESSIONS} sessions are open; close one first");
            Error::new(ErrorCode::LimitReached, message)
        })?;
        Ok((place, as_plugins(std::mem::take(&mut wanted.mcp_servers))?))
    }

    fn insert(&self, id: SessionId, handle: Handle) {
        let mut open = self.open.lock();
        open.retain(|_, handle| !handle.commands.is_closed());
        open.insert(id, handle);
    }

    fn handle(&self, id: &SessionId) -> Result<Handle, Error> {
        let handle =
            self.open.lock().get(id).filter(|handle| !handle.commands.is_closed()).cloned();
        handle.ok_or_else(|| {
            let message = format!("session {:.64} is not open; create or load it first", &*id.0);
            Error::new(ErrorCode::UnknownSession, message)
        })
    }
}
