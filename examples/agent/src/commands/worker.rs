//! `scopetree worker`: runs remote jobs.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use scopetree_host::parse_duration;

use crate::context::Context;
use crate::exit::{Exit, Failure};

#[cfg(not(feature = "temporal"))]
pub(crate) const NOT_BUILT: &str = "this build has no remote jobs; build it with \
    `cargo build --release -p scopetree-agent --features temporal`";

#[derive(Debug, Args)]
#[command(after_help = "Whoever can submit to the queue can run any command here, as this user.")]
#[cfg_attr(not(feature = "temporal"), allow(dead_code))]
pub(crate) struct WorkerArgs {
    /// The server, as http://HOST:PORT or https://HOST:PORT
    #[arg(long, value_name = "URL", required = cfg!(feature = "temporal"))]
    temporal: Option<String>,
    /// The queue to take jobs from
    #[arg(long, value_name = "NAME", required = cfg!(feature = "temporal"))]
    queue: Option<String>,
    /// The Temporal namespace
    #[arg(long, value_name = "NAME", default_value = "default")]
    namespace: String,
    /// How many jobs run at once [default: one for each CPU]
    #[arg(long, value_name = "N")]
    max_jobs: Option<usize>,
    /// How long running jobs may take to finish after a signal. A second signal stops them at once
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = "10m")]
    drain: Duration,
    /// How often a job reports its output and hears of a stop [default: 250ms]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    heartbeat: Option<Duration>,
    /// The interval that a silent job's reports slow down to [default: 5s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    idle_heartbeat: Option<Duration>,
    /// What job statuses call this worker [default: PID@HOST]
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// Variables to keep from jobs, besides the API keys of model providers and Temporal
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    hide_env: Vec<String>,
    /// Hidden variables that jobs do inherit
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pass_env: Vec<String>,
    /// A file that holds the API key [default: the variable TEMPORAL_API_KEY]
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Certificates to trust in place of the system's, in PEM
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// A client certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The name to expect in the server's certificate [default: the URL's host]
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,
}

#[cfg(not(feature = "temporal"))]
pub(crate) async fn run(_: WorkerArgs, _: &Context) -> Result<Exit, Failure> {
    Err(Failure::usage(NOT_BUILT))
}

#[cfg(feature = "temporal")]
pub(crate) async fn run(args: WorkerArgs, context: &Context) -> Result<Exit, Failure> {
    use std::io::Write;

    let say = |line: String| _ = writeln!(std::io::stdout(), "{line}");
    let (queue, drain) = (args.queue.clone().unwrap_or_default(), args.drain);
    let worker = args.worker(context.common.cwd.clone()).start(&context.scope);
    let worker = context.signals.or_stop(worker).await??;
    say(format!("taking jobs from queue {queue}"));
    if let Ok(ended) = context.signals.or_stop(worker.ended()).await {
        return Ok(ended.map(|()| Exit::Success)?);
    }
    let again = crate::signals::Signals::listen(&context.scope).map_err(Failure::failed)?;
    worker.request_drain();
    say(format!("draining for up to {drain:?}; signal again to stop the jobs now"));
    // Whatever still runs after this is stopped, and reported, when the command's scope closes.
    if let Ok(Ok(ended)) = tokio::time::timeout(drain, again.or_stop(worker.ended())).await {
        ended?;
    }
    Ok(Exit::Success)
}

#[cfg(feature = "temporal")]
impl WorkerArgs {
    fn worker(self, cwd: Option<PathBuf>) -> scopetree_temporal::Worker {
        use scopetree_temporal::{Server, Worker};

        /// Applies a builder's method to each value that was given.
        fn with<B, T>(builder: B, values: impl IntoIterator<Item = T>, set: fn(B, T) -> B) -> B {
            values.into_iter().fold(builder, set)
        }

        let server = Server::new(self.temporal.unwrap_or_default()).namespace(self.namespace);
        let server = with(server, self.api_key_file, Server::api_key_file);
        let server = with(server, self.tls_ca, Server::tls_ca);
        let server = with(server, self.tls_server_name, Server::tls_server_name);
        let identity = self.tls_cert.zip(self.tls_key);
        let server = with(server, identity, |server, (cert, key)| server.tls_identity(cert, key));
        let worker = Worker::new(server, self.queue.unwrap_or_default());
        let worker = with(worker, cwd, Worker::cwd);
        let worker = with(worker, self.max_jobs, Worker::max_jobs);
        let worker = with(worker, self.heartbeat, Worker::heartbeat);
        let worker = with(worker, self.idle_heartbeat, Worker::idle_heartbeat);
        let worker = with(worker, self.name, Worker::name);
        let worker = with(worker, scopetree_llm::KEY_VARIABLES.iter().copied(), Worker::hide_env);
        let worker = with(worker, self.hide_env, Worker::hide_env);
        with(worker, self.pass_env, Worker::pass_env)
    }
}
