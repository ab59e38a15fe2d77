use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use schemars::JsonSchema;
use scopetree_host::store::*;
use scopetree_host::testing::{ScriptedModel, TestHost, last_user_text};
use scopetree_host::*;
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// On the paused clock this returns only once everything else has come to rest.
pub(crate) async fn pass(seconds: u64) {
    tokio::time::sleep(secs(seconds)).await;
}

/// What happened, in order.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    pub(crate) fn push(&self, entry: impl Into<String>) {
        self.0.lock().unwrap().push(entry.into());
    }

    /// `push`, as the whole body of a finalizer or a fiber.
    pub(crate) fn note(&self, entry: impl Into<String>) -> anyhow::Result<()> {
        self.push(entry);
        Ok(())
    }

    pub(crate) fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

#[derive(Deserialize, JsonSchema)]
struct Start {
    secs: u64,
    #[serde(default)]
    kind: JobKind,
    #[serde(default)]
    foreground: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Delegate {
    prompt: String,
    #[serde(default)]
    foreground: bool,
}

/// `start` runs a job that takes `secs`, `wait` waits for all jobs, `delegate` starts a subagent.
pub(crate) fn work() -> PluginEntry {
    PluginEntry::from_fn("work", async |plugin: Activation| {
        plugin.tool(Tool::new("start", "", async |call, start: Start| {
            let spec = JobSpec::new("sleep").kind(start.kind);
            let spec = if start.foreground { spec.foreground() } else { spec };
            let job = call.start_job(spec, move |_| slept(start.secs)).await?;
            Ok(Reply::later(async move {
                if start.foreground {
                    job.ended().await;
                }
                Reply::json(&call.report(&job))
            }))
        }))?;
        plugin.tool(Tool::new("wait", "", async |call, _: NoArguments| {
            Ok(Reply::later(async move {
                let mut texts = Vec::new();
                for status in call.session().jobs().await? {
                    let job = call.job(status.job.as_str()).await?;
                    job.ended().await;
                    texts.push(json!([call.report(&job).state, job.text()]));
                }
                Ok(json!({ "jobs": texts }))
            }))
        }))?;
        plugin.tool(Tool::new("delegate", "", async |call, task: Delegate| {
            let job = call.start_subagent(SubagentSpec::new(task.prompt)).await?;
            Ok(Reply::later(async move {
                if !task.foreground {
                    return Ok(json!(job.id()));
                }
                job.ended().await;
                Ok(json!({ "status": call.report(&job), "text": job.text() }))
            }))
        }))?;
        Ok(())
    })
}

pub(crate) async fn slept(seconds: u64) -> anyhow::Result<String> {
    pass(seconds).await;
    Ok(format!("slept {seconds}"))
}

/// A job's body that runs until it is stopped, and then takes `seconds` to clean up.
pub(crate) async fn slow_to_stop(scope: scopetree::Scope, seconds: u64) -> anyhow::Result<String> {
    scope.defer(async move |_| slept(seconds).await.map(drop))?;
    std::future::pending().await
}

pub(crate) fn idle(id: &str) -> PluginEntry {
    PluginEntry::from_fn(id, async |_| Ok(()))
}

pub(crate) fn start(seconds: u64) -> ModelReply {
    ModelReply::call("start", json!({ "secs": seconds }))
}

/// Ends the script: each later turn repeats what it was told.
pub(crate) fn echoing(script: ScriptedModel) -> ScriptedModel {
    script.otherwise(|messages| ModelReply::text(format!("heard: {}", last_user_text(messages))))
}

/// Starts one job, says "early", and then repeats what it hears.
pub(crate) fn one_job(seconds: u64) -> ScriptedModel {
    echoing(ScriptedModel::new().reply(start(seconds)).say("early"))
}

pub(crate) fn agent(model: ScriptedModel) -> SessionOptions {
    SessionOptions::new().backend(Agent::new(model))
}

pub(crate) fn ceiling(seconds: u64) -> QueryOptions {
    QueryOptions::new().ceiling(secs(seconds))
}

/// All of a query's events, having checked that its one terminal is last.
pub(crate) async fn drain(query: Query) -> (Vec<Event>, Outcome) {
    let mut events: Vec<_> = query.collect().await;
    let Some(Event::Result(outcome)) = events.pop() else { panic!("no terminal: {events:?}") };
    assert!(!events.iter().any(|event| matches!(event, Event::Result(_))));
    (events, *outcome)
}

pub(crate) async fn ask(session: &Session) -> (Vec<Event>, Outcome) {
    drain(session.query("go").await.unwrap()).await
}

pub(crate) fn texts(events: &[Event]) -> Vec<&str> {
    events
        .iter()
        .filter_map(|event| if let Event::Text { text, .. } = event { Some(&**text) } else { None })
        .collect()
}

pub(crate) fn notices(events: &[Event]) -> Vec<&Notice> {
    events
        .iter()
        .filter_map(|event| if let Event::Notice(notice) = event { Some(&**notice) } else { None })
        .collect()
}

/// The jobs that the conversation announces, once for each time.
pub(crate) async fn announced(session: &Session) -> Vec<JobId> {
    session.messages().await.unwrap().iter().flat_map(Message::ended_jobs).cloned().collect()
}

pub(crate) async fn replies(session: &Session) -> usize {
    let messages = session.messages().await.unwrap();
    messages.iter().filter(|message| matches!(message, Message::Assistant { .. })).count()
}

pub(crate) async fn states(session: &Session) -> Vec<JobState> {
    session.jobs().await.unwrap().iter().map(|job| job.state).collect()
}

pub(crate) fn message(result: &ToolResult) -> &str {
    result.output["error"]["message"].as_str().unwrap_or_default()
}

pub(crate) fn count_scopes(test: &TestHost, name: &str) -> usize {
    test.host().scope().snapshot().to_string().matches(name).count()
}

/// A store whose commits can be made to fail, before or after they are applied, or to be slow.
///
/// By default it has only the methods of the first release.
#[derive(Clone, Default)]
pub(crate) struct Flaky {
    store: MemoryStore,
    keeps_values: bool,
    pub(crate) down: Arc<AtomicBool>,
    pub(crate) loses_replies: Arc<AtomicBool>,
    pub(crate) slow: Arc<AtomicBool>,
    /// A commit that begins meanwhile never returns.
    pub(crate) hangs: Arc<AtomicBool>,
}

impl Flaky {
    pub(crate) fn with_values() -> Self {
        Self { keeps_values: true, ..Self::default() }
    }

    /// Ends `host` as a crash would, with no further write, and returns the next host's store.
    pub(crate) async fn crash(&self, host: &Host) -> Self {
        self.down.store(true, Ordering::SeqCst);
        let _ = host.close().await;
        self.leave(host.id()).await.unwrap();
        Self { store: self.store.clone(), keeps_values: self.keeps_values, ..Self::default() }
    }
}

#[async_trait]
impl Store for Flaky {
    async fn commit(&self, writes: &[Write]) -> anyhow::Result<()> {
        anyhow::ensure!(!self.down.load(Ordering::SeqCst), "disk on fire");
        let is_value = |write: &Write| matches!(write, Write::PutValue(_) | Write::RemoveValue(_));
        anyhow::ensure!(self.keeps_values || !writes.iter().any(is_value), "an unknown write");
        if self.hangs.load(Ordering::SeqCst) {
            std::future::pending::<()>().await;
        }
        if self.slow.load(Ordering::SeqCst) {
            pass(1).await;
        }
        self.store.commit(writes).await?;
        anyhow::ensure!(!self.loses_replies.load(Ordering::SeqCst), "connection reset");
        Ok(())
    }
    async fn join(&self, host: &HostId) -> anyhow::Result<()> {
        self.store.join(host).await
    }
    async fn leave(&self, host: &HostId) -> anyhow::Result<()> {
        self.store.leave(host).await
    }
    async fn claim(&self, session: &SessionId, host: &HostId) -> anyhow::Result<Claim> {
        self.store.claim(session, host).await
    }
    async fn session(&self, id: &SessionId) -> anyhow::Result<Option<SessionRecord>> {
        self.store.session(id).await
    }
    async fn messages(&self, session: &SessionId, from: u64) -> anyhow::Result<Vec<Message>> {
        self.store.messages(session, from).await
    }
    async fn job(&self, id: &JobId) -> anyhow::Result<Option<JobRecord>> {
        self.store.job(id).await
    }
    async fn jobs(&self, query: &JobQuery) -> anyhow::Result<Vec<JobRecord>> {
        self.store.jobs(query).await
    }
    async fn wakes(&self, session: &SessionId) -> anyhow::Result<Vec<Wake>> {
        self.store.wakes(session).await
    }
    async fn due_wakes(&self, cwd: &Path, by_ms: u64) -> anyhow::Result<Vec<Wake>> {
        self.store.due_wakes(cwd, by_ms).await
    }
    fn keeps_values(&self) -> bool {
        self.keeps_values
    }
    async fn values(&self, query: &ValueQuery) -> anyhow::Result<Vec<ValueRecord>> {
        anyhow::ensure!(self.keeps_values, "an unknown call");
        self.store.values(query).await
    }
    async fn prune(&self, retention: &Retention, now_ms: u64) -> anyhow::Result<Vec<JobId>> {
        self.store.prune(retention, now_ms).await
    }
}

/// `detach` starts a job that outlives its host, and ends 500 s after `detacher` was called.
pub(crate) fn detacher() -> PluginEntry {
    #[derive(Clone, Copy)]
    struct EndsAt(tokio::time::Instant);

    #[async_trait]
    impl Work for EndsAt {
        async fn wait(&self) -> Ending {
            tokio::time::sleep_until(self.0).await;
            Ending::completed("the detached result")
        }

        async fn stop(&self, _: Duration) -> Vec<String> {
            vec!["a detached job must not be stopped".into()]
        }
    }

    #[async_trait]
    impl Runner for EndsAt {
        async fn recover(&self, _: &JobRecord, _: JobContext) -> anyhow::Result<Recovered> {
            Ok(Recovered::Running(Arc::new(*self)))
        }
    }

    let work = EndsAt(tokio::time::Instant::now() + secs(500));
    PluginEntry::from_fn("detacher", async move |plugin: Activation| {
        plugin.runner("ends at", work)?;
        Ok(plugin.tool(Tool::new("detach", "", async move |call, _: NoArguments| {
            let spec = JobSpec::new("detached").runner("ends at").detached();
            Ok(call.start_work(spec, async move |_| Ok(work)).await?.id().to_string())
        }))?)
    })
}

pub(crate) fn delegate(prompt: &str, foreground: bool) -> ModelReply {
    ModelReply::call("delegate", json!({ "prompt": prompt, "foreground": foreground }))
}

/// The stored jobs of all sessions that have this label, oldest first.
pub(crate) async fn labelled(host: &Host, label: &str) -> Vec<JobId> {
    let jobs = host.store().jobs(&JobQuery::new(JobFilter::All)).await.unwrap();
    jobs.into_iter().filter(|job| job.status.label == label).map(|job| job.status.job).collect()
}

/// `reply`, at a cost of this many tokens.
pub(crate) fn costing(tokens: u64, mut reply: ModelReply) -> ModelReply {
    reply.usage = Usage::new(tokens, 0);
    reply
}

/// Asks about every call of `risky`, which notes its calls in `ran`. `outer` calls it in turn.
pub(crate) fn risky(ran: &Log) -> PluginEntry {
    let ran = ran.clone();
    PluginEntry::from_fn("risky", async move |plugin: Activation| {
        plugin.before_call(async |_, call: ToolUse| {
            Ok(if call.tool == "risky" {
                Decision::Ask("it is risky".into())
            } else {
                Decision::Allow
            })
        })?;
        plugin.tool(Tool::new("outer", "", async |call, _: NoArguments| {
            Ok(call.call_tool("risky", no_input()).await.output)
        }))?;
        Ok(plugin.tool(Tool::new("risky", "", async move |_, _: NoArguments| ran.note("risky")))?)
    })
}

pub(crate) fn no_input() -> Value {
    json!({})
}

/// A plugin whose `activate` only registers.
pub(crate) fn plugin(
    id: &str,
    register: impl FnOnce(&Activation) -> Result<(), Error> + Clone + Send + Sync + 'static,
) -> PluginEntry {
    PluginEntry::from_fn(id, async move |plugin: Activation| Ok(register(&plugin)?))
}

/// A plugin that does nothing, and a way to get the handle of its latest activation.
pub(crate) fn handing_out(id: &str) -> (PluginEntry, impl Fn() -> Activation + use<>) {
    let latest = Arc::new(Mutex::new(None));
    let kept = latest.clone();
    let entry = plugin(id, move |plugin| {
        *kept.lock().unwrap() = Some(plugin.clone());
        Ok(())
    });
    (entry, move || latest.lock().unwrap().clone().unwrap())
}

/// The session's warnings since `cursor`.
pub(crate) async fn warnings(session: &Session, cursor: Cursor) -> Vec<String> {
    let warning = async |(_, event)| match event {
        Event::Warning { message, .. } => Some(message),
        _ => None,
    };
    session.events(cursor).take_until(pass(1)).filter_map(warning).collect().await
}

/// Asks twice, so that the first exchange is compacted. The model then repeats its first message.
pub(crate) async fn compacted(test: &TestHost) -> (Vec<Event>, Outcome) {
    let model = ScriptedModel::new().otherwise(|messages| match messages[0].text() {
        Some("first") => ModelReply::text("word ".repeat(20_000)),
        Some(text) if text.starts_with("<summary-request>") => ModelReply::text("notes"),
        first => ModelReply::text(first.unwrap_or_default()),
    });
    let session =
        test.open(SessionOptions::new().backend(Agent::new(model).context_size(10_000))).await;
    session.query("first").await.unwrap().outcome().await;
    ask(&session).await
}
