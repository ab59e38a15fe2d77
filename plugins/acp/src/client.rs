//! The other end of the connection.

use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::{SessionId, SessionNotification, SessionUpdate};
use agent_client_protocol::{Error, ErrorCode as RpcCode};
use scopetree_host::ErrorCode;
use serde_json::json;

use crate::wire::Outbox;

pub(crate) type Connection = ConnectionTo<agent_client_protocol::Client>;

#[derive(Debug, Clone)]
pub(crate) struct Client {
    pub(crate) connection: Connection,
    pub(crate) outbox: Outbox,
}

impl Client {
    /// It fails only if the connection has ended, which closes the session anyway.
    pub(crate) fn send(&self, session: &SessionId, update: SessionUpdate) {
        let _ =
            self.connection.send_notification(SessionNotification::new(session.clone(), update));
    }

    /// Runs `next` once the client has caught up. Cancel safe if `next` is.
    pub(crate) async fn when_ready<T>(&self, next: impl Future<Output = T>) -> T {
        self.outbox.wait_for_capacity().await;
        next.await
    }
}

pub(crate) fn refusal(error: scopetree_host::Error) -> Error {
    let code = match error.code() {
        ErrorCode::CwdNotFound | ErrorCode::InvalidArgument => RpcCode::INVALID_PARAMS,
        ErrorCode::UnknownSession => RpcCode::RESOURCE_NOT_FOUND,
        _ => RpcCode::INTERNAL_ERROR,
    };
    Error::new(code, error.to_string()).data(json!({ "code": error.code() }))
}
