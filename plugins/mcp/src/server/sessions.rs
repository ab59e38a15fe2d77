//! A server's own session, and those that it has taken over from earlier servers.

use scopetree_host::{Event, Receipt, Session, ToolResult};
use serde_json::{Value, json};

const MOST_NEWS: usize = 128;

#[derive(Debug, Clone)]
pub(super) struct Sessions {
    pub(super) main: Session,
    pub(super) inherited: Vec<Session>,
}

impl Sessions {
    pub(super) fn all(&self) -> impl Iterator<Item = &Session> {
        std::iter::once(&self.main).chain(&self.inherited)
    }

    pub(super) async fn call(
        &self,
        tool: &str,
        input: Value,
        give_up: impl Future<Output = ()> + Send,
    ) -> (ToolResult, Receipt) {
        let session = self.session_for(&input).await;
        let (mut result, receipt) = session.call_tool_until(tool, input, give_up).await;
        if tool == "job_list"
            && let Some(Value::Array(jobs)) = result.output.get_mut("jobs")
        {
            let running: Vec<_> = self.inherited.iter().flat_map(Session::live_jobs).collect();
            let running =
                futures::future::join_all(running.iter().map(|job| job.status_async())).await;
            jobs.splice(..0, running.into_iter().map(|status| json!(status)));
        }
        (result, receipt)
    }

    /// The session that has the first job that `input` names.
    async fn session_for(&self, input: &Value) -> &Session {
        if let Some(job) = input["job"].as_str().or(input["jobs"][0].as_str()) {
            for session in &self.inherited {
                if session.job(job).await.is_ok() {
                    return session;
                }
            }
        }
        &self.main
    }

    /// The next updates and notices: those of as many sessions as fit in one reply.
    pub(super) fn take_news(&self) -> (Vec<Event>, Vec<Receipt>) {
        let (mut news, mut receipts) = (Vec::new(), Vec::new());
        for session in self.all() {
            let (notices, of_notices) = session.take_notices();
            let (updates, of_updates) = session.take_updates();
            if !news.is_empty() && news.len() + updates.len() + notices.len() > MOST_NEWS {
                break;
            }
            news.extend(updates.into_iter().map(|update| Event::JobUpdate(update.into())));
            news.extend(notices.into_iter().map(|notice| Event::Notice(notice.into())));
            receipts.extend([of_updates, of_notices]);
        }
        let messages = self.main.take_plugin_messages().into_iter();
        news.extend(messages.map(|message| Event::PluginMessage(message.into())));
        (news, receipts)
    }
}
