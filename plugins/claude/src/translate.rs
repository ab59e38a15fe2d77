//! Tells the host what the CLI says. Nothing here decides whether an answer is final.
//!
//! 1. A message is shown before the host hears what it means, so the terminal comes after it.
//!    Only a turn's start is told first, since a slow consumer must not let the quiet time pass.
//! 2. A prompt is written between turns, or while the CLI waits for a tool hook's answer. So a
//!    `result` and an `idle` that were on their way already are never taken for its answer.

use std::time::Duration;

use anyhow::{Context, bail};
use futures::FutureExt;
use scopetree_host::{Event, Link, Message as Stored, SessionId, Terminal, ToolUse};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::calls::{Calls, Passage, result_of};
use crate::cli::Cli;
use crate::cost::Meter;
use crate::input::Input;
use crate::lines::{Line, Unreadable};
use crate::message::{self, text};
use crate::plugins::{Change, Plugins};
use crate::requests::Questions;
use crate::shared::SharedTools;
use crate::tasks::Tasks;
use crate::terminal::terminal_of;
use crate::turns::{Controls, Phase, Turns};
use crate::{Block, ClaudeCode, Content, Kind, Message, SessionState};

const STATE_VERSION: u64 = 1;
const WARNINGS: usize = 20;
const RESULT_AFTER_IDLE: Duration = Duration::from_secs(2);

/// Runs one process of the CLI, until it ends or the host closes the link's scope.
pub(crate) async fn serve(options: &ClaudeCode, link: Link) -> anyhow::Result<()> {
    let conversation = stored_conversation(&link).await?;
    let command = options.command(link.session().cwd(), conversation.as_deref())?;
    let calls = Calls::new(&link)?;
    let mut cli = Cli::start(link.scope(), command, options.line_limit).await?;
    let (turns, watched) = watch::channel(Turns::default());
    link.set_control(Controls { input: cli.input.clone(), turns: watched });
    link.set_quiet_time(Some(options.quiet_time));
    let mut translator = Translator {
        link: &link,
        options,
        input: cli.input.clone(),
        questions: Questions::new(&link, &cli.input, &calls),
        shared: options.shares_tools.then(|| SharedTools::new(&link, &cli.input)),
        calls,
        turns,
        conversation,
        meter: Meter::default(),
        tasks: Tasks::default(),
        last_reply: Value::Null,
        last_terminal: None,
        stopped_by: None,
        idle: true,
        stirred: false,
        warnings: 0,
    };

    let mut plugins = Plugins::introduce(options, &link, &cli.input).await?;
    let mut silence = tokio::time::sleep(options.startup_limit).boxed();
    let mut has_spoken = false;
    translator.begin_turn().await?;
    loop {
        tokio::select! {
            biased;
            change = plugins.next() => match change? {
                Change::Tools => translator.shared.iter().for_each(SharedTools::announce_change),
                Change::AsksAboutEveryCall(rules) => {
                    translator.questions.own_rules = Some(rules);
                    translator.warn("in bare mode it calls no hooks, so it now asks about every call").await;
                }
            },
            () = &mut silence, if !has_spoken => bail!(
                "the program sent no message within {:?}; is it Claude Code?{}",
                options.startup_limit,
                cli.last_words()
            ),
            () = link.wait_for_input(), if translator.phase() == Phase::Between => {
                translator.begin_turn().await?;
            }
            line = cli.next() => match line? {
                Some(Line::Message(message)) => {
                    has_spoken = true;
                    translator.message(message).await?;
                }
                Some(Line::Unreadable(line)) => translator.pass_over(line).await?,
                None => return cli.ending(translator.phase() != Phase::Between).await,
            },
            // With no terminal there is no ceiling, so nothing else would end this wait.
            () = tokio::time::sleep(RESULT_AFTER_IDLE), if translator.is_idle_in_turn() => {
                let terminal = Terminal::error("Claude Code ended its turn without a result");
                translator.end_turn(terminal).await;
                link.idle();
            }
        }
    }
}

async fn stored_conversation(link: &Link) -> anyhow::Result<Option<String>> {
    let state = link.saved_state().await?;
    let Some(claude) = state.get("claude_code") else { return Ok(None) };
    let id = claude["session"].as_str().filter(|_| claude["version"] == STATE_VERSION);
    Ok(Some(id.context("this session was stored by a newer version of scopetree")?.to_owned()))
}

struct Translator<'a> {
    link: &'a Link,
    options: &'a ClaudeCode,
    input: Input,
    questions: Questions,
    shared: Option<SharedTools>,
    calls: Calls,
    turns: watch::Sender<Turns>,
    /// The CLI's own session id, as stored.
    conversation: Option<String>,
    meter: Meter,
    tasks: Tasks,
    /// The id of the main agent's latest reply, whose blocks come one a message.
    last_reply: Value,
    last_terminal: Option<Terminal>,
    /// The words of one of the CLI's own hooks that has stopped this turn.
    stopped_by: Option<String>,
    /// The CLI has said that it owes no turn, and has been given none since.
    idle: bool,
    /// The CLI has been at work since the last prompt, so its next `idle` is not an old one.
    stirred: bool,
    warnings: usize,
}

impl Translator<'_> {
    fn phase(&self) -> Phase {
        self.turns.borrow().phase
    }

    fn is_idle_in_turn(&self) -> bool {
        self.idle && self.phase() != Phase::Between
    }

    fn enter(&mut self, phase: Phase) {
        self.turns.send_modify(|turns| turns.phase = phase);
        self.link.turn_started();
    }

    async fn begin_turn(&mut self) -> anyhow::Result<()> {
        self.stirred = false;
        self.enter(Phase::Prompted);
        if self.forward_input().await? {
            return Ok(());
        }
        // An empty prompt asks for the answer so far.
        let terminal = match self.last_terminal.clone() {
            Some(terminal) => terminal,
            None => match self.link.session().messages().await?.pop() {
                Some(Stored::Assistant { text, calls, .. }) if calls.is_empty() => {
                    Terminal::answer(text)
                }
                _ => Terminal::error("there is no prompt to answer"),
            },
        };
        self.end_turn(terminal).await;
        if self.idle {
            self.link.idle();
        }
        Ok(())
    }

    async fn forward_input(&mut self) -> anyhow::Result<bool> {
        let Some(input) = self.link.take_input().await? else { return Ok(false) };
        self.idle = false;
        let mut images = Vec::new();
        for image in input.images() {
            let data = self.link.session().read_image(&image).await?;
            images.push((image.media_type().to_owned(), data));
        }
        self.input.prompt(input.text().unwrap_or_default(), &images)?;
        Ok(true)
    }

    async fn end_turn(&mut self, terminal: Terminal) {
        if terminal != Terminal::blank() {
            self.last_terminal = Some(terminal.clone());
        }
        self.link.turn_ended(terminal).await;
        self.turns.send_modify(|turns| {
            *turns = Turns { phase: Phase::Between, ended: turns.ended + 1 };
        });
    }

    async fn message(&mut self, message: Message) -> anyhow::Result<()> {
        let raw = message.raw();
        match text(raw, "type") {
            "control_request" => self.request(text(raw, "request_id"), &raw["request"]).await?,
            "control_cancel_request" => {
                let id = text(raw, "request_id");
                self.questions.withdraw(id);
                self.shared.iter_mut().for_each(|shared| shared.withdraw(id));
            }
            "control_response" => self.input.replied(&raw["response"]),
            "keep_alive" => {}
            _ => self.news(raw, message.kind()).await?,
        }
        Ok(())
    }

    async fn news(&mut self, raw: &Value, kind: Kind<'_>) -> anyhow::Result<()> {
        if let Kind::Init { .. } = kind {
            self.idle = false;
            self.enter(Phase::Running);
        }
        if let Some(mode) = raw["permissionMode"].as_str() {
            mode.clone_into(&mut self.questions.mode);
        }
        if self.options.all_messages || !has_other_form(&kind) {
            self.link.emit(Event::backend(self.link.session().id(), raw.clone())).await;
        }
        match kind {
            Kind::Init { session_id: Some(id), .. } => self.remember(id).await?,
            Kind::Assistant(content) => self.assistant(&raw["message"], content).await?,
            Kind::User(content) => self.tool_results(content).await?,
            Kind::Tasks(Some(tasks)) => {
                self.tasks.note_ambient(&tasks);
                self.link.set_tasks(self.tasks.live(&tasks));
            }
            Kind::TaskEnded { id, status, summary } => {
                let session = self.link.session().id();
                if let Some(mut notice) = self.tasks.ended(session, id, status, summary) {
                    // A subagent that is revived ends again, under the same id.
                    notice.id.extend(raw["run_id"].as_str().map(|run| format!("_{run}")));
                    self.link.emit(Event::Notice(notice.into())).await;
                }
            }
            Kind::Tasks(None) => self.warn("ignored a malformed list of tasks").await,
            Kind::State(state) => self.state(state),
            Kind::Result(result) => {
                self.link.add_usage(self.meter.read(raw));
                let terminal = terminal_of(raw, &result, self.stopped_by.take());
                self.end_turn(terminal).await;
            }
            Kind::Other if raw["prevent_continuation"] == true => {
                self.stopped_by = Some(text(raw, "content").to_owned());
            }
            _ => {}
        }
        Ok(())
    }

    async fn remember(&mut self, id: &str) -> anyhow::Result<()> {
        if self.conversation.as_deref() != Some(id) {
            let state = json!({ "claude_code": { "version": STATE_VERSION, "session": id } });
            self.link.save_state(state).await?;
            self.conversation = Some(id.to_owned());
        }
        Ok(())
    }

    fn state(&mut self, state: SessionState) {
        self.link.set_quiet_time(None);
        self.stirred |= state == SessionState::Running;
        let is_current = self.stirred || self.phase() != Phase::Prompted;
        self.idle = state == SessionState::Idle && is_current;
        if self.idle && self.phase() == Phase::Between {
            self.link.idle();
        }
    }

    fn speaker(&self, content: &Content<'_>) -> SessionId {
        content.subagent.map_or_else(|| self.link.session().id().clone(), SessionId::from)
    }

    async fn assistant(&mut self, reply: &Value, content: Content<'_>) -> anyhow::Result<()> {
        let (speaker, mut said, mut calls) = (self.speaker(&content), String::new(), Vec::new());
        for block in content.blocks {
            match block {
                Block::Text(text) => {
                    said.push_str(text);
                    self.link.emit(Event::text(&speaker, text)).await;
                }
                Block::ToolUse { id, name, input } => {
                    let call = ToolUse::new(name, input.clone()).with_id(id);
                    self.calls.open(&call);
                    self.link.emit(Event::tool_call(&speaker, &call)).await;
                    calls.push(call);
                }
                _ => {}
            }
        }
        if content.subagent.is_some() {
            return Ok(());
        }
        if self.phase() != Phase::Between {
            // The turn goes on, whatever an earlier `idle` said.
            self.idle = false;
        }
        if !said.is_empty() || !calls.is_empty() {
            self.link.record(Stored::assistant(said, calls)).await?;
        }
        // The CLI words an API error as a reply of this model.
        if reply["id"] != self.last_reply && reply["model"] != "<synthetic>" {
            self.last_reply = reply["id"].clone();
            self.link.count_model_call()?;
        }
        Ok(())
    }

    async fn tool_results(&mut self, content: Content<'_>) -> anyhow::Result<()> {
        let speaker = self.speaker(&content);
        for block in content.blocks {
            let Block::ToolResult { id, content: output, is_error } = block else { continue };
            let ((call, passage), result) = (self.calls.close(id), result_of(output, is_error));
            self.shared.iter_mut().for_each(|shared| shared.shown(id, is_error));
            if passage != Passage::Shared {
                self.link.report_tool(call.clone(), result.clone()).await;
            }
            if content.subagent.is_none() {
                let stored = Stored::tool_result(&call, result.output.clone(), is_error);
                self.link.record(stored).await?;
            }
            self.link.emit(Event::tool_result(&speaker, &call, result.output, is_error)).await;
        }
        Ok(())
    }

    async fn request(&mut self, id: &str, request: &Value) -> anyhow::Result<()> {
        let hook = &request["input"];
        if let Some(shared) = self.shared.as_mut().filter(|_| request["subtype"] == "mcp_message") {
            let message = &request["message"];
            self.calls.share(text(&message["params"]["_meta"], "claudecode/toolUseId"));
            return shared.serve(id, message);
        }
        match (text(request, "subtype"), text(hook, "hook_event_name")) {
            ("can_use_tool", _) => self.questions.approve(id, request),
            ("hook_callback", "PreToolUse") => {
                // Rule 2: this is the running turn's next step.
                let of_main_agent = self.phase() == Phase::Running && hook["agent_id"].is_null();
                if of_main_agent && self.link.wait_for_input().now_or_never().is_some() {
                    self.forward_input().await?;
                }
                self.questions.check(id, hook)
            }
            ("hook_callback", event) => {
                if event == "Stop" {
                    self.snapshots(hook).await;
                }
                self.input.answer(id, Ok(json!({})))
            }
            (other, _) => self.input.answer(id, Err(format!("the host does not serve {other:?}"))),
        }
    }

    /// The Stop hook's two lists, each judged by itself. An older CLI leaves them out.
    async fn snapshots(&mut self, hook: &Value) {
        match hook.get("background_tasks").map(message::hook_tasks) {
            Some(Some(tasks)) => self.link.set_tasks(self.tasks.live(&tasks)),
            Some(None) => self.warn("ignored a malformed list of tasks").await,
            None => {}
        }
        match hook.get("session_crons").map(message::wakes) {
            Some(Some(wakes)) => {
                if let Err(error) = self.link.set_wakes(wakes).await {
                    self.warn(&format!("could not keep a list of wakes: {error}")).await;
                }
            }
            Some(None) => self.warn("ignored a malformed list of wakes").await,
            None => {}
        }
    }

    async fn pass_over(&mut self, line: Unreadable) -> anyhow::Result<()> {
        let Unreadable { start, request_id, was_result } = line;
        self.warn(&format!("passed over a line that is not a JSON message: {start:?}")).await;
        if was_result && self.phase() != Phase::Between {
            self.end_turn(Terminal::error("Claude Code's result could not be read")).await;
        }
        request_id.map_or(Ok(()), |id| self.input.answer(&id, Err("unreadable request".into())))
    }

    async fn warn(&mut self, what: &str) {
        self.warnings = self.warnings.saturating_add(1);
        let more = if self.warnings == WARNINGS { " (no more warnings follow)" } else { "" };
        if self.warnings <= WARNINGS {
            let message = format!("Claude Code: {what}{more}");
            self.link.emit(Event::warning(self.link.session().id(), message)).await;
        }
    }
}

/// Whether text and tool events say all that the message does.
fn has_other_form(kind: &Kind<'_>) -> bool {
    match kind {
        Kind::Assistant(content) => (content.blocks.iter())
            .all(|block| matches!(block, Block::Text(_) | Block::ToolUse { .. })),
        Kind::User(content) => {
            content.blocks.iter().all(|block| matches!(block, Block::ToolResult { .. }))
        }
        _ => false,
    }
}
