//! Asking the client's user about a tool call.

use std::sync::Arc;
use std::time::Duration;

use agent_client_protocol::v1::schema::{
    PermissionOption, PermissionOptionKind, RequestPermissionOutcome, RequestPermissionRequest,
};
use scopetree_host::{Approval, ApprovalRequest};
use scopetree_tools::{Permissions, StandingApprovals};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::Instant;

use crate::client::Connection;
use crate::updates::Updates;

const ALLOW: &str = "allow";
const ALWAYS: &str = "always";
const REJECT: &str = "reject";

/// Asks a session's conversation to describe a call, once it has shown the client that call.
pub(crate) type Question = (ApprovalRequest, oneshot::Sender<RequestPermissionRequest>);

/// A session's questions, each held back until its call has been shown.
pub(crate) struct Questions {
    asked: mpsc::Receiver<Question>,
    held: Option<(Question, Instant)>,
}

impl Questions {
    pub(crate) fn new(asked: mpsc::Receiver<Question>) -> Self {
        Self { asked, held: None }
    }

    /// Cancel safe. Call it afresh after each event, which may have shown the call.
    pub(crate) async fn next(&mut self, updates: &Updates) -> Option<Question> {
        // A call that a tool makes has no event, and so is never shown.
        const PATIENCE: Duration = Duration::from_millis(500);
        if self.held.is_none() {
            self.held = Some((self.asked.recv().await?, Instant::now() + PATIENCE));
        }
        let ((request, _), deadline) = self.held.as_ref()?;
        if updates.may_yet_show(request) {
            tokio::time::sleep_until(*deadline).await;
        }
        self.held.take().map(|(question, _)| question)
    }
}

/// Sends a session's approvals to the client as permission requests, one at a time.
///
/// "Always" lasts until the session closes. For a shell it covers only the commands of that call.
#[derive(Debug, Clone)]
pub struct Approver {
    connection: Connection,
    questions: mpsc::Sender<Question>,
    standing: Arc<Mutex<StandingApprovals>>,
}

impl Approver {
    pub(crate) fn new(connection: Connection, questions: mpsc::Sender<Question>) -> Self {
        Self { connection, questions, standing: Arc::default() }
    }

    /// Asks, unless `rules` or an earlier "always" allow the call.
    ///
    /// A backend asks about its own tools whatever the `permissions` plugin has said, so pass that
    /// plugin's rules. Dropping the future withdraws the request.
    pub async fn decide(
        &self,
        request: ApprovalRequest,
        rules: &Permissions,
    ) -> anyhow::Result<Approval> {
        let (call, needs_person) = (request.call.clone(), request.needs_person);
        if !needs_person && rules.allows_call(&call) {
            return Ok(Approval::Allow);
        }
        let mut standing = self.standing.lock().await;
        if !needs_person && standing.covers(&call, rules) {
            return Ok(Approval::Allow);
        }
        let (reply, described) = oneshot::channel();
        self.questions.send((request, reply)).await?;
        let mut question = described.await?;
        let always = format!("Always allow {}", StandingApprovals::describe(&call));
        let always = PermissionOption::new(ALWAYS, always, PermissionOptionKind::AllowAlways);
        let options = [
            Some(PermissionOption::new(ALLOW, "Allow", PermissionOptionKind::AllowOnce)),
            (!needs_person).then_some(always),
            Some(PermissionOption::new(REJECT, "Reject", PermissionOptionKind::RejectOnce)),
        ];
        question.options = options.into_iter().flatten().collect();
        match self.connection.send_request(question).block_task().await?.outcome {
            RequestPermissionOutcome::Selected(chosen) if &*chosen.option_id.0 == ALLOW => {}
            RequestPermissionOutcome::Selected(chosen) if &*chosen.option_id.0 == ALWAYS => {
                standing.add(call);
            }
            _ => {
                return Ok(Approval::Deny(format!(
                    "the user refused this call of `{}`",
                    call.tool
                )));
            }
        }
        Ok(Approval::Allow)
    }
}
