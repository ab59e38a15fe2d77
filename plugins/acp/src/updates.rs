//! A session's events and stored messages, as the client's `session/update` notifications.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use agent_client_protocol::v1::schema::{
    self as acp, ContentBlock, ContentChunk, RequestPermissionRequest, SessionUpdate,
    ToolCallContent, ToolCallId, ToolCallStatus, ToolCallUpdate, ToolCallUpdateFields, ToolKind,
};
use scopetree_host::{
    ApprovalRequest, Error, Event, Job, JobId, JobState, JobStatus, Message, Outcome, Released,
    Session, SessionId, ToolUse, brief,
};
use serde_json::{Value, json};

use crate::approver::Question;
use crate::client::Client;
use crate::content::{code_block, image_block, title};

const TAIL_BYTES: usize = 4096;
/// A remote job's output may be slow to read, and other updates must go on.
const READ_PATIENCE: Duration = Duration::from_millis(100);
/// The arguments that say the most about a call, ours and Claude Code's.
const TELLING: &[&str] = &["command", "prompt", "job", "jobs", "file_path", "pattern", "url"];

pub(crate) struct Updates {
    session: Session,
    id: acp::SessionId,
    client: Client,
    /// The calls without a result, by their session and the model's id for them.
    calls: HashMap<(SessionId, String), OpenCall>,
    /// The tool call that stands for the hold.
    hold: Option<ToolCallId>,
    /// Whether the answer that is now last has been streamed.
    is_answer_shown: bool,
    /// The plugins whose failure the user has been told of.
    failed_plugins: HashSet<String>,
}

struct OpenCall {
    /// Our own, since some providers use the same id in every reply.
    id: ToolCallId,
    command: Option<String>,
    /// The end of the output that has been sent.
    cursor: u64,
}

impl Updates {
    pub(crate) fn new(session: Session, client: Client) -> Self {
        let id = acp::SessionId::new(session.id().as_str());
        let (calls, failed_plugins) = Default::default();
        Self { session, id, client, calls, hold: None, is_answer_shown: false, failed_plugins }
    }

    pub(crate) fn id(&self) -> &acp::SessionId {
        &self.id
    }

    pub(crate) async fn show(&mut self, event: &Event) {
        match event {
            Event::Started { .. } => {
                self.is_answer_shown = false;
                self.tell_of_failed_plugins();
            }
            Event::Plugins(_) => self.tell_of_failed_plugins(),
            Event::Text { session, text, .. } if session == self.session.id() => self.say(text),
            Event::ToolCall { session, call, tool, input, .. } => {
                self.begin_call(session, call, tool, input);
            }
            Event::ToolResult { session, call, tool, output, is_error, .. } => {
                self.end_call(session, call, tool, output, *is_error).await;
            }
            Event::Notice(notice) => self.job_ended(&notice.status, &notice.text),
            Event::JobUpdate(update) => {
                self.report(&format!("News of {}", update.job), &update.text, true);
            }
            Event::Woken { text, .. } => self.report("Woken", text, true),
            Event::Held { .. } => self.begin_hold(),
            Event::Retry { session, message, .. } if session == self.session.id() => {
                self.is_answer_shown = false;
                self.note(&format!("The reply starts again: {message}"));
            }
            Event::Compacted { session, .. } if session == self.session.id() => {
                self.note("The model now sees a summary of the older messages.");
            }
            Event::Warning { message, .. } => self.note(&format!("Warning: {message}")),
            Event::Gap { .. } => self.note("Some updates were not read in time, and are left out."),
            Event::Result(outcome) => self.finish(outcome),
            _ => {}
        }
    }

    /// Shows the stored conversation.
    pub(crate) async fn replay(&mut self) -> Result<(), Error> {
        let own = self.session.id().clone();
        for message in self.session.messages().await? {
            self.client.outbox.wait_for_capacity().await;
            match &message {
                Message::Assistant { text, calls, .. } => {
                    self.say(text);
                    for ToolUse { id, tool, input, .. } in calls {
                        self.begin_call(&own, id, tool, input);
                    }
                }
                Message::ToolResult { call, tool, output, is_error, .. } => {
                    self.end_call(&own, call, tool, output, *is_error).await;
                }
                _ => self.replay_input(&message).await,
            }
        }
        self.abandon_calls();
        Ok(())
    }

    async fn replay_input(&mut self, message: &Message) {
        for id in message.ended_jobs() {
            // The store may have dropped it since.
            if let Ok(record) = self.session.job(id.as_str()).await.map(|job| job.record()) {
                self.job_ended(&record.status, &record.text);
            }
        }
        let Some(prompt) = message.prompt() else { return };
        let send = |block| self.send(SessionUpdate::UserMessageChunk(ContentChunk::new(block)));
        send(prompt.into());
        for image in message.images() {
            send(image_block(&self.session, &image).await);
        }
    }

    /// Sends the end of each foreground command's output, if it has grown.
    pub(crate) async fn show_new_output(&mut self) {
        for ((session, _), call) in &mut self.calls {
            let Some(job) = running_job(&self.session, session, call) else { continue };
            let output = job.output();
            if let Ok(Ok(tail)) =
                tokio::time::timeout(READ_PATIENCE, output.tail(0, TAIL_BYTES)).await
                && std::mem::replace(&mut call.cursor, tail.next_cursor) != tail.next_cursor
            {
                let fields = ToolCallUpdateFields::new().content(as_content(&tail.text));
                let update = ToolCallUpdate::new(call.id.clone(), fields);
                self.client.send(&self.id, SessionUpdate::ToolCallUpdate(update));
            }
        }
    }

    /// A subagent's events pass through its parents, so its question can overtake its call.
    pub(crate) fn may_yet_show(&self, request: &ApprovalRequest) -> bool {
        let call = (request.session.clone(), request.call.id.clone());
        request.session != *self.session.id() && !self.calls.contains_key(&call)
    }

    /// Answers with a permission request that lacks only its options.
    pub(crate) fn describe(&self, (request, reply): Question) {
        let ToolUse { id, tool, input, .. } = request.call;
        let title = self.title_of(&request.session, &tool, &input);
        let id = self.calls.get(&(request.session, id)).map_or_else(new_id, |call| call.id.clone());
        // The whole call: what the title cuts off could be the part that matters.
        let whole = match (input["command"].as_str(), input.as_object().map(|fields| fields.len()))
        {
            (Some(command), Some(1)) => command.to_owned(),
            _ => format!("{input:#}"),
        };
        let fields = (ToolCallUpdateFields::new().title(title))
            .kind(kind_of(&tool))
            .content(as_content(&whole))
            .raw_input(input);
        let call = ToolCallUpdate::new(id, fields);
        let _ = reply.send(RequestPermissionRequest::new(self.id.clone(), call, Vec::new()));
    }

    fn send(&self, update: SessionUpdate) {
        self.client.send(&self.id, update);
    }

    fn update(&self, id: ToolCallId, fields: ToolCallUpdateFields) {
        self.send(SessionUpdate::ToolCallUpdate(ToolCallUpdate::new(id, fields)));
    }

    fn say(&mut self, text: &str) {
        if !text.is_empty() {
            self.end_hold(ToolCallStatus::Completed);
            self.is_answer_shown = true;
            self.send(SessionUpdate::AgentMessageChunk(ContentChunk::new(text.into())));
        }
    }

    /// Words of our own, set apart from the model's.
    fn note(&self, text: &str) {
        let quoted = format!("\n\n> {}\n\n", text.trim().replace('\n', "\n> "));
        self.send(SessionUpdate::AgentMessageChunk(ContentChunk::new(quoted.into())));
    }

    /// Something that is over by the time it is shown.
    fn report(&self, what: &str, text: &str, is_good: bool) {
        let call = acp::ToolCall::new(new_id(), title(what)).content(as_content(text));
        self.send(SessionUpdate::ToolCall(call.status(final_status(is_good))));
    }

    fn job_ended(&self, status: &JobStatus, text: &str) {
        let exit = status.exit_code.filter(|code| *code != 0).map(|code| format!(", exit {code}"));
        let what = format!("Job {}{}: {}", status.state, exit.unwrap_or_default(), status.label);
        self.report(&what, text, status.state == JobState::Completed);
    }

    fn tell_of_failed_plugins(&mut self) {
        let told = std::mem::take(&mut self.failed_plugins);
        for plugin in self.session.location().plugins() {
            let Some(error) = plugin.error else { continue };
            if !told.contains(&plugin.id) {
                self.note(&format!("Warning: plugin `{}` failed: {error}", plugin.id));
            }
            self.failed_plugins.insert(plugin.id);
        }
    }

    fn title_of(&self, session: &SessionId, tool: &str, input: &Value) -> String {
        let caller = if session == self.session.id() { "" } else { "(subagent) " };
        format!("{caller}{}", call_title(tool, input))
    }

    fn begin_call(&mut self, session: &SessionId, call: &str, tool: &str, input: &Value) {
        let title = self.title_of(session, tool, input);
        if session == self.session.id() {
            self.end_hold(ToolCallStatus::Completed);
            self.is_answer_shown = false;
        }
        let command = input["command"].as_str().map(str::to_owned);
        let open = OpenCall { id: new_id(), command, cursor: 0 };
        let shown = (acp::ToolCall::new(open.id.clone(), title).name(tool.to_owned()))
            .kind(kind_of(tool))
            .status(ToolCallStatus::InProgress)
            .raw_input(input.clone());
        self.send(SessionUpdate::ToolCall(shown));
        self.calls.insert((session.clone(), call.to_owned()), open);
    }

    async fn end_call(
        &mut self,
        session: &SessionId,
        call: &str,
        tool: &str,
        output: &Value,
        is_error: bool,
    ) {
        let Some(open) = self.calls.remove(&(session.clone(), call.to_owned())) else { return };
        let mut content = as_content(&brief::result(tool, output, is_error));
        if let Some(owner) = self.session.location().session(session) {
            let result =
                Message::tool_result(&ToolUse::new(tool, Value::Null), output.clone(), false);
            for image in result.images() {
                content.push(image_block(&owner, &image).await.into());
            }
        }
        let has_failed =
            ["failed", "timed_out", "lost"].iter().any(|state| output["state"] == *state);
        let fields = ToolCallUpdateFields::new().status(final_status(!is_error && !has_failed));
        self.update(open.id, fields.content(content).raw_output(output.clone()));
    }

    fn abandon_calls(&mut self) {
        for call in std::mem::take(&mut self.calls).into_values() {
            self.update(call.id, ToolCallUpdateFields::new().status(ToolCallStatus::Failed));
        }
    }

    fn begin_hold(&mut self) {
        self.end_hold(ToolCallStatus::Completed);
        let Some(hold) = self.session.hold().filter(|hold| !hold.tasks.is_empty()) else { return };
        let labels: Vec<_> = hold.tasks.iter().map(|task| task.label.as_str()).collect();
        let list = hold.tasks.iter().map(|task| format!("{}  {}\n", task.id, title(&task.label)));
        let id = new_id();
        let call =
            acp::ToolCall::new(id.clone(), title(&format!("Waiting for {}", labels.join("; "))))
                .status(ToolCallStatus::InProgress)
                .content(as_content(&list.collect::<String>()))
                .raw_input(json!(hold));
        self.send(SessionUpdate::ToolCall(call));
        self.hold = Some(id);
    }

    fn end_hold(&mut self, status: ToolCallStatus) {
        if let Some(id) = self.hold.take() {
            self.update(id, ToolCallUpdateFields::new().status(status));
        }
    }

    fn finish(&mut self, outcome: &Outcome) {
        self.end_hold(final_status(outcome.released == Released::Settled));
        self.abandon_calls();
        if outcome.released == Released::Settled && !outcome.is_error && !self.is_answer_shown {
            self.say(&outcome.text);
        }
        let why = match (outcome.released, &outcome.error) {
            (Released::Settled | Released::Interrupted, _) => None,
            (_, Some(error)) => Some(error.as_str()),
            (Released::Ceiling, _) => Some("the ceiling ran out"),
            (Released::DrainGrace, _) => Some("no turn followed the background work"),
            _ => Some("the backend ended"),
        };
        if let Some(why) = why {
            self.note(&format!("This answer is not final: {why}."));
        }
        let stopped = outcome.abandoned.iter().filter(|job| !outcome.left_running.contains(job));
        self.list_jobs("Stopped", stopped.chain(&outcome.stopped));
        self.list_jobs("Left running", outcome.left_running.iter());
    }

    fn list_jobs<'a>(&self, fate: &str, jobs: impl Iterator<Item = &'a JobId>) {
        let jobs: Vec<_> = jobs.map(JobId::as_str).collect();
        if !jobs.is_empty() {
            self.note(&format!("{fate}: {}", jobs.join(", ")));
        }
    }
}

/// The job of a foreground command. Its label is the command, or the start of a long one.
fn running_job(top: &Session, caller: &SessionId, call: &OpenCall) -> Option<Job> {
    let command = call.command.as_deref()?;
    top.location().session(caller)?.live_jobs().into_iter().find(|job| {
        let record = job.record();
        let label = record.status.label;
        let is_start = label.rsplit_once('…').is_some_and(|(start, _)| command.starts_with(start));
        record.foreground && !record.status.state.has_ended() && (label == command || is_start)
    })
}

fn new_id() -> ToolCallId {
    ToolCallId::new(ToolUse::new("", Value::Null).id)
}

fn final_status(is_good: bool) -> ToolCallStatus {
    if is_good { ToolCallStatus::Completed } else { ToolCallStatus::Failed }
}

fn as_content(text: &str) -> Vec<ToolCallContent> {
    let block = (!text.trim().is_empty()).then(|| ContentBlock::from(code_block(text)).into());
    block.into_iter().collect()
}

fn call_title(tool: &str, input: &Value) -> String {
    let gist = match TELLING.iter().find_map(|key| input.get(key)) {
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
        None => String::new(),
    };
    let is_command = kind_of(tool) == ToolKind::Execute && input["command"].is_string();
    title(&if is_command { gist } else { format!("{tool} {gist}") })
}

/// Clients approve reads and searches by themselves, so only tools that we know get those kinds.
fn kind_of(tool: &str) -> ToolKind {
    match tool {
        "shell" | "job_input" | "Bash" => ToolKind::Execute,
        "job_list" | "job_output" | "job_wait" | "Read" => ToolKind::Read,
        "Glob" | "Grep" => ToolKind::Search,
        "Edit" | "Write" => ToolKind::Edit,
        "WebFetch" | "WebSearch" => ToolKind::Fetch,
        _ => ToolKind::Other,
    }
}
