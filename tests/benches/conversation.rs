//! What a turn costs the host as one conversation grows. See docs/models.md.
//!
//! The binary talks to a provider on loopback, and runs one shell command in each turn. Its own
//! CPU time and resident memory are read from `/proc` as the requests arrive.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, ensure};
use scopetree_tests::provider::{Answer, Format, KEY, Provider};
use scopetree_tests::{Running, sandbox};
use serde_json::json;

const TURNS: usize = 2000;
const TURNS_IN_A_SAMPLE: usize = 200;
const CONTEXT: usize = 30_000;
const MS_PER_TICK: f64 = 10.0;

#[derive(Clone, Copy)]
struct Sample {
    cpu_ms: f64,
    resident_mib: f64,
}

fn sample(pid: u32) -> Result<Sample> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, fields) = stat.rsplit_once(") ").context("no name in stat")?;
    let ticks = fields.split(' ').skip(11).take(2).map(str::parse::<f64>);
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let resident =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?;
    Ok(Sample {
        cpu_ms: ticks.sum::<Result<f64, _>>()? * MS_PER_TICK,
        resident_mib: resident.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0,
    })
}

async fn measure(format: Format) -> Result<()> {
    let (pid, samples) = (Arc::new(OnceLock::new()), Arc::new(Mutex::new(Vec::new())));
    let (host, taken, turns) = (pid.clone(), samples.clone(), AtomicUsize::new(0));
    let provider = Provider::start(move |request| {
        if request.is_for_summary() {
            return Answer::text("I have counted a while. ".repeat(50));
        }
        let turn = turns.fetch_add(1, Ordering::Relaxed);
        if turn.is_multiple_of(TURNS_IN_A_SAMPLE) {
            taken.lock().unwrap().push(sample(*host.wait()).expect("a live host"));
        }
        match turn {
            TURNS => Answer::text("done"),
            _ => Answer::call("shell", json!({"command": "seq 300"})).reasoning("once more"),
        }
    });
    let provider = provider.with_context(CONTEXT);

    let sandbox = sandbox!();
    let mut command = sandbox.command(["run", "Count.", "--json", "--allow", "shell"]);
    command.args(["--model", format.model(), "--base-url", &provider.url()]);
    command.args(["--context", &CONTEXT.to_string(), "--max-turns", &(2 * TURNS).to_string()]);
    let mut run = Running::start(command.env(format.key_variable(), KEY));
    pid.get_or_init(|| run.pid());
    while run.line().await.is_some() {}
    let compactions = run.finish().await.expect_code(0).events_of("compacted").len();
    ensure!(provider.overflows() == 0, "a request overflowed");

    let samples = samples.lock().unwrap();
    let per_turn = |pair: &[Sample]| (pair[1].cpu_ms - pair[0].cpu_ms) / TURNS_IN_A_SAMPLE as f64;
    let cpu: Vec<_> = samples.windows(2).map(per_turn).collect();
    let memory: Vec<_> = samples[1..].iter().map(|sample| sample.resident_mib).collect();
    println!("{format:?}, {compactions} compactions, after each {TURNS_IN_A_SAMPLE} turns");
    println!("  CPU ms per turn: {cpu:.1?}\n  resident MiB:    {memory:.1?}");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    for format in Format::ALL {
        measure(format).await?;
    }
    Ok(())
}
