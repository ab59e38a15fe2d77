//! Many sessions hear of many jobs while their plugins are rebuilt without pause.
//!
//! Each row runs in a process of its own, so that its memory is its own. It fails if a notice is
//! lost or repeated, or if tasks, descriptors or memory grow. See docs/benchmarks/soak.md.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use scopetree_host::store::{JobFilter, JobQuery, Retention};
use scopetree_host::{
    Activation, Agent, Host, JobId, JobSpec, Limits, Location, Model, ModelReply, ModelRequest,
    NoArguments, PluginEntry, Session, SessionOptions, Tool, async_trait,
};
use scopetree_sqlite::{Durability, SqliteOptions, SqliteStore};
use serde_json::json;
use tokio::sync::mpsc;

const ROWS: [(&str, usize); 5] =
    [("memory", 100), ("memory", 1000), ("sqlite", 100), ("sqlite", 1000), ("sqlite-power", 1000)];
const ROUNDS: usize = 5;
const JOBS_IN_A_ROUND: usize = 20;
const PACED_JOBS: usize = 1000;
const PACE: Duration = Duration::from_millis(1);
const REBUILD_PAUSE: Duration = Duration::from_millis(10);
const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if let [store, sessions, rounds @ ..] = &arguments[..] {
        let rounds = rounds.first().map_or(Ok(ROUNDS), |rounds| rounds.parse())?;
        ensure!(rounds >= 3, "the first round warms up, and growth shows only over two more");
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        return runtime.block_on(soak(store, sessions.parse()?, rounds));
    }
    for (store, sessions) in ROWS {
        let mut row = std::process::Command::new(std::env::current_exe()?);
        let status = row.args([store, &sessions.to_string()]).status()?;
        ensure!(status.success(), "{store} with {sessions} sessions failed");
    }
    Ok(())
}

/// What passes between a session's job, its model and the benchmark.
struct Probe {
    ended_at: Mutex<Instant>,
    wake: mpsc::UnboundedSender<(Vec<JobId>, Instant)>,
    woken: tokio::sync::Mutex<mpsc::UnboundedReceiver<(Vec<JobId>, Instant)>>,
}

impl Default for Probe {
    fn default() -> Self {
        let (wake, woken) = mpsc::unbounded_channel();
        Self { ended_at: Instant::now().into(), wake, woken: woken.into() }
    }
}

struct Listener;

#[async_trait]
impl Model for Listener {
    async fn respond(&self, request: &ModelRequest<'_>) -> Result<ModelReply> {
        let heard = request.messages().last().context("no input")?.ended_jobs().to_vec();
        request.session().extension::<Probe>().wake.send((heard, Instant::now()))?;
        Ok(ModelReply::text("noted"))
    }
}

fn worker(revision: u64) -> PluginEntry {
    let activate = async |plugin: Activation| {
        plugin.tool(Tool::new("work", "Starts a job.", async |call, _: NoArguments| {
            let probe = call.session().extension::<Probe>();
            let job = call.start_job(JobSpec::new("work"), async move |_| {
                *probe.ended_at.lock().unwrap() = Instant::now();
                Ok("done".to_owned())
            });
            Ok(json!({ "job": job.await?.id() }))
        }))?;
        Ok(())
    };
    PluginEntry::from_fn("worker", activate).revision(revision.to_string())
}

/// Runs one job, and gives the time from its end to the model call that hears of it.
async fn one_job(session: &Session) -> Result<Duration> {
    let probe = session.extension::<Probe>();
    let (result, receipt) = session.call_tool("work", json!({})).await;
    drop(receipt);
    let job = JobId::from(result.output["job"].as_str().with_context(|| result.output.clone())?);
    let woken = tokio::time::timeout(PATIENCE, probe.woken.lock().await.recv()).await;
    let (heard, woken_at) = woken.ok().flatten().context("a notice was lost")?;
    ensure!(heard == [job], "a notice was repeated: {heard:?}");
    Ok(woken_at - *probe.ended_at.lock().unwrap())
}

/// Every session starts its next job as soon as it has heard of the last.
async fn round(sessions: &[Session]) -> Result<Vec<Duration>> {
    let fork = |session: &Session| {
        let driven = session.clone();
        session.scope().fork("load", async move |_| {
            let mut delays = Vec::new();
            for _ in 0..JOBS_IN_A_ROUND {
                delays.push(one_job(&driven).await?);
            }
            Ok(delays)
        })
    };
    let mut delays = Vec::new();
    for fiber in sessions.iter().map(fork).collect::<Vec<_>>() {
        delays.extend(fiber.join().await?);
    }
    Ok(delays)
}

/// Jobs start on a fixed beat, however long the earlier ones take.
async fn paced(sessions: &[Session]) -> Result<Vec<Duration>> {
    let start = tokio::time::Instant::now() + 10 * PACE;
    let fork = |(place, session): (usize, &Session)| {
        let (driven, beats) = (session.clone(), (place..PACED_JOBS).step_by(sessions.len()));
        session.scope().fork("paced load", async move |_| {
            let mut delays = Vec::new();
            for beat in beats {
                tokio::time::sleep_until(start + PACE * u32::try_from(beat)?).await;
                delays.push(one_job(&driven).await?);
            }
            Ok(delays)
        })
    };
    let mut delays = Vec::new();
    for fiber in sessions.iter().enumerate().map(fork).collect::<Vec<_>>() {
        delays.extend(fiber.join().await?);
    }
    Ok(delays)
}

fn percentiles(mut delays: Vec<Duration>) -> String {
    delays.sort();
    let ms = |percent: usize| delays[delays.len() * percent / 100].as_secs_f64() * 1e3;
    format!("median {:.2} ms, p99 {:.2} ms", ms(50), ms(99))
}

/// The number after `label` in a file of `/proc/self`, or 0 where there is none.
fn own_figure(file: &str, label: &str) -> f64 {
    let text = std::fs::read_to_string(format!("/proc/self/{file}")).unwrap_or_default();
    let rest = text.lines().find_map(|line| line.strip_prefix(label));
    rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok()).unwrap_or(0.0)
}

struct Usage {
    memory_mib: f64,
    tasks: usize,
    descriptors: usize,
}

async fn usage_at_rest(sessions: &[Session]) -> Usage {
    loop {
        tokio::time::sleep(Duration::from_millis(50)).await;
        if !sessions.iter().any(Session::is_in_turn) {
            break;
        }
    }
    Usage {
        memory_mib: own_figure("status", "VmRSS:") / 1024.0,
        tasks: tokio::runtime::Handle::current().metrics().num_alive_tasks(),
        descriptors: std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count),
    }
}

async fn start_host(store: &str, dir: &std::path::Path) -> Result<Host> {
    // Nothing is pruned, so that each round meets more history than the last.
    let builder = Host::builder()
        .retention(Retention::new().jobs(usize::MAX))
        .limits(Limits::new().replay_events(16).recent_jobs(8));
    let durability = match store {
        "memory" => return Ok(builder.build().await?),
        "sqlite" => Durability::Process,
        "sqlite-power" => Durability::Power,
        other => anyhow::bail!("there is no store {other:?}"),
    };
    let store = SqliteStore::open_with(dir, SqliteOptions::new().durability(durability)).await?;
    Ok(builder.store(store).state_dir(dir).build().await?)
}

async fn rebuild_for_ever(location: Location, count: Arc<AtomicU64>) -> Result<()> {
    loop {
        tokio::time::sleep(REBUILD_PAUSE).await;
        let rebuild =
            location.activate([worker(count.fetch_add(1, Ordering::Relaxed) + 1)]).await?;
        ensure!(rebuild.started == ["worker"], "a rebuild failed: {rebuild:?}");
    }
}

async fn soak(store: &str, count: usize, rounds: usize) -> Result<()> {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let host = start_host(store, dir.path()).await?;
    let location = host.location(dir.path())?;
    location.activate([worker(0)]).await?;
    let options = SessionOptions::new().backend(Agent::new(Listener).window(8));
    let open = (0..count).map(|_| location.open(options.clone().max_turns(u32::MAX)));
    let sessions = futures::future::try_join_all(open).await?;
    let (rebuilder, rebuilds) = (host.scope().child("rebuilds"), Arc::<AtomicU64>::default());
    let counter = rebuilds.clone();
    rebuilder.fork("rebuild", |_| rebuild_for_ever(location, counter));

    println!("{store}, {count} sessions, {} jobs", count * rounds * JOBS_IN_A_ROUND);
    let (mut delays, mut busy, mut usages) = (Vec::new(), Duration::ZERO, Vec::new());
    for number in 1..=rounds {
        let (began, written) = (Instant::now(), own_figure("io", "wchar:"));
        delays.extend(round(&sessions).await?);
        let (took, usage) = (began.elapsed(), usage_at_rest(&sessions).await);
        let rate = (count * JOBS_IN_A_ROUND) as f64 / took.as_secs_f64();
        let kib =
            (own_figure("io", "wchar:") - written) / 1024.0 / (count * JOBS_IN_A_ROUND) as f64;
        let Usage { memory_mib, tasks, descriptors } = usage;
        println!(
            "  round {number}: {rate:6.0} notices/s, {kib:4.1} KiB written for each, \
             {memory_mib:5.1} MiB, {tasks} tasks, {descriptors} descriptors"
        );
        busy += took;
        usages.push(usage);
    }
    let (flat_out, jobs) = (delays.len(), delays.len() + PACED_JOBS);
    let rate = flat_out as f64 / busy.as_secs_f64();
    println!("  flat out: {rate:.0} notices/s; delay {}", percentiles(delays));
    println!("  one job each {PACE:?}: delay {}", percentiles(paced(&sessions).await?));
    rebuilder.close().await?;

    check_stored(&host, &sessions, jobs).await?;
    check_flat(&usages[1], &usages[rounds - 1], store != "memory")?;
    println!("  {} rebuilds; no notice lost or repeated", rebuilds.load(Ordering::Relaxed));
    Ok(host.close().await?)
}

async fn check_stored(host: &Host, sessions: &[Session], jobs: usize) -> Result<()> {
    let mut announced = Vec::new();
    for session in sessions {
        let messages = session.messages().await?;
        announced.extend(messages.iter().flat_map(|message| message.ended_jobs()).cloned());
    }
    ensure!(announced.len() == jobs, "{} notices are stored for {jobs} jobs", announced.len());
    announced.sort();
    ensure!(announced.is_sorted_by(|one, next| one < next), "a notice is stored twice");
    for filter in [JobFilter::Running, JobFilter::Unread] {
        ensure!(host.store().jobs(&JobQuery::new(filter)).await?.is_empty(), "jobs are {filter:?}");
    }
    Ok(())
}

/// The in-memory store's history is memory, so that has to grow.
fn check_flat(early: &Usage, last: &Usage, history_is_on_disk: bool) -> Result<()> {
    // A rebuild may be under way, and SQLite's page cache may still be filling.
    let (spare_tasks, spare_mib) = (4, 16.0);
    ensure!(last.tasks <= early.tasks + spare_tasks, "tasks grew");
    ensure!(last.descriptors <= early.descriptors, "descriptors grew");
    ensure!(!history_is_on_disk || last.memory_mib <= early.memory_mib + spare_mib, "memory grew");
    Ok(())
}
