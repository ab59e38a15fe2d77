//! The host's side: the `queue` argument of `shell`.

mod config;
mod job;
mod output;
mod runner;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use scopetree_host::util::millis;
use scopetree_host::{
    Activation, Error, ErrorCode, Needs, Plugin, Reply, Tool, ToolCall, ToolSpec, async_trait,
};
use scopetree_tools::{ShellArguments, ShellStdin};
use serde::Deserialize;
use serde_json::{Value, json};

use self::job::RemoteJob;
use self::runner::{RemoteRunner, Ticket};
use crate::Server;
use crate::client::{Client, Submission};
use crate::server::Key;
use crate::wire::{self, Request};

const ID: &str = "temporal";
const QUEUE_DESCRIPTION: &str = "Runs the script on a remote worker that serves this queue. It \
    sees the worker's files, not these; `cwd` is on the worker. It takes no input, `cd` and \
    `export` neither reach it nor last, and only the end of its output is kept.";
/// Half of the size at which Temporal refuses a payload.
const MAX_REQUEST: usize = 1 << 20;
/// Lets a worker stop a job at its limit, and report that, before Temporal gives up on it.
const STOP_ALLOWANCE: Duration = Duration::from_secs(60);

/// The `temporal` plugin: gives `shell` a `queue` argument, which runs a command on a
/// [`Worker`](crate::Worker). List it after the `shell` plugin.
///
/// It connects when it is first needed. Its jobs outlive its activation, and a session that is
/// resumed after a crash finds them again.
#[derive(Debug, Clone, Deserialize)]
#[serde(from = "config::Config")]
#[must_use]
pub struct Temporal {
    server: Server,
    queues: Vec<String>,
    timeouts: Timeouts,
}

#[derive(Debug, Clone, Copy)]
struct Timeouts {
    submit: Duration,
    queue: Duration,
    run: Duration,
    heartbeat: Duration,
    outage: Duration,
}

impl Temporal {
    /// The plugin for `server`, with its defaults.
    pub fn new(server: Server) -> Self {
        let timeouts = Timeouts {
            submit: Duration::from_secs(5),
            queue: Duration::from_secs(5 * 60),
            run: Duration::from_secs(24 * 3600),
            heartbeat: Duration::from_secs(30),
            outage: Duration::from_secs(5 * 60),
        };
        Self { server, queues: Vec::new(), timeouts }
    }

    /// Offers this queue to the model. Once one is named, all that are not are refused.
    pub fn queue(mut self, name: impl Into<String>) -> Self {
        self.queues.push(name.into());
        self
    }

    /// How long a call keeps trying to reach the server before it is refused. Default: 5 s.
    pub fn submit_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.submit = timeout;
        self
    }

    /// How long a job may wait for a free worker before it fails. Default: 5 minutes.
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.queue = timeout;
        self
    }

    /// How long a job that has no `timeout` of its own may run. Default: 24 hours.
    pub fn run_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.run = timeout;
        self
    }

    /// How long a worker may be silent before its job is `lost`. Default: 30 s.
    ///
    /// This is also the longest that the server can be down without losing running jobs.
    pub fn heartbeat_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.heartbeat = timeout;
        self
    }

    /// How long this host may get no news from the server before a job is `lost`. Default:
    /// 5 minutes.
    pub fn outage_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.outage = timeout;
        self
    }

    fn check(&self) -> Result<(), Error> {
        let Timeouts { submit, queue, run, heartbeat, outage } = self.timeouts;
        let named = [
            ("submit", submit),
            ("queue", queue),
            ("run", run),
            ("heartbeat", heartbeat),
            ("outage", outage),
        ];
        // Temporal reads zero as no limit, and its timers are no finer than this.
        match named.iter().find(|(_, timeout)| *timeout < Duration::from_secs(1)) {
            Some((name, timeout)) => {
                Err(Error::invalid(format!("{name}_timeout must be at least 1s, not {timeout:?}")))
            }
            None => self.queues.iter().try_for_each(|queue| wire::check_queue(queue)),
        }
    }

    fn spec(&self, local: &ToolSpec) -> anyhow::Result<ToolSpec> {
        let mut queue = json!({ "type": "string", "description": QUEUE_DESCRIPTION });
        if !self.queues.is_empty() {
            queue["enum"] = json!(self.queues);
        }
        let mut spec = local.clone();
        let properties = spec.input_schema.get_mut("properties").and_then(Value::as_object_mut);
        properties.context("the shell tool has no arguments")?.insert("queue".to_owned(), queue);
        Ok(spec)
    }

    fn submission(&self, queue: &Value, arguments: &ShellArguments) -> Result<Submission, Error> {
        let queue = queue.as_str().ok_or_else(|| Error::invalid("queue must be a string"))?;
        wire::check_queue(queue)?;
        if !self.queues.is_empty() && self.queues.iter().all(|known| known != queue) {
            let known = self.queues.join(", ");
            return Err(Error::invalid(format!(
                "there is no queue {queue:?}; use one of: {known}"
            )));
        }
        if arguments.stdin.unwrap_or_default() != ShellStdin::Null {
            let message = "a remote job takes no input; leave out stdin, or queue";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        let limit = arguments.timeout.map_or(self.timeouts.run, Duration::from);
        let request = Request {
            command: arguments.command.clone(),
            cwd: arguments.cwd.clone(),
            env: arguments.env.clone().unwrap_or_default(),
            limit_ms: millis(limit),
        };
        let input = wire::encode_bytes(&request);
        if input.len() > MAX_REQUEST {
            let size = input.len();
            let message = format!("a remote command and its env may take 1 MiB, not {size} bytes");
            return Err(Error::new(ErrorCode::LimitReached, message));
        }
        Ok(Submission {
            queue: queue.to_owned(),
            input,
            queue_timeout: self.timeouts.queue,
            run_timeout: limit.saturating_add(STOP_ALLOWANCE),
            heartbeat_timeout: self.timeouts.heartbeat,
        })
    }

    async fn call(
        &self,
        client: Arc<Client>,
        call: ToolCall,
        queue: Value,
        input: Value,
    ) -> anyhow::Result<Reply> {
        let arguments: ShellArguments = scopetree_host::parse_arguments(input)?;
        let (spec, submission) = (arguments.job_spec()?, self.submission(&queue, &arguments)?);
        let ticket = Ticket { place: client.place.clone(), queue: submission.queue.clone() };
        let (spec, timeouts) = (spec.runner(ID).recoverable(wire::encode(&ticket)), self.timeouts);
        let job = call.start_work(spec, async move |context| {
            let job = RemoteJob::new(client, &context, ticket, timeouts).await?;
            job.submit(context.scope(), &submission).await?;
            Ok(job)
        });
        let job = job.await?;
        Ok(arguments.reply(call, job))
    }
}

#[async_trait]
impl Plugin for Temporal {
    fn id(&self) -> &str {
        ID
    }

    fn revision(&self) -> String {
        // `Debug` leaves the key out.
        match &self.server.key {
            Some(Key::Given(key)) => format!("{self:?} {key:?}"),
            Some(Key::File(path)) => format!("{self:?} from {path:?}"),
            None => format!("{self:?}"),
        }
    }

    fn needs(&self) -> Option<Needs> {
        Some(Needs::nothing().tool("shell"))
    }

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        self.check()?;
        let client = Arc::new(Client::new(&self.server, "scopetree")?);
        let local =
            plugin.earlier_tool("shell").context("list the shell plugin before this one")?;
        plugin.runner(ID, RemoteRunner { client: client.clone(), timeouts: self.timeouts })?;
        let (spec, this) = (self.spec(local.spec())?, Arc::new(self.clone()));
        plugin.replace_tool(Tool::from_spec(
            spec,
            async move |call, mut input: Value| match input
                .as_object_mut()
                .and_then(|input| input.remove("queue"))
            {
                None | Some(Value::Null) => local.invoke(call, input).await,
                Some(queue) => this.call(client, call, queue, input).await,
            },
        ))?;
        Ok(())
    }
}
