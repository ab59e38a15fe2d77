//! What a run of 50 shell calls costs, beside an earlier build. See docs/benchmarks/agent.md.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use scopetree_tests::provider::{Answer, Format, KEY, Provider};
use scopetree_tests::{Running, Sandbox};
use serde_json::json;

const CALLS: usize = 50;
const ROUNDS: usize = 31;
const MS_PER_TICK: f64 = 10.0;
const ROWS: [&str; 4] = ["start-up, ms", "CPU time, ms", "peak memory, MiB", "tool results, bytes"];

/// One figure for each of the rows.
type Sample = [f64; ROWS.len()];

/// Of all the descendants that have been waited for.
fn children_cpu_ms() -> Result<f64> {
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let (_, fields) = stat.rsplit_once(") ").context("no name in stat")?;
    let ticks = fields.split(' ').skip(13).take(2).map(str::parse::<f64>);
    Ok(ticks.sum::<Result<f64, _>>()? * MS_PER_TICK)
}

fn peak_mib(pid: u32) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(peak.trim_end_matches("kB").trim().parse::<f64>().ok()? / 1024.0)
}

async fn measure(binary: &Path) -> Result<Sample> {
    let (pid, peak) = (Arc::new(OnceLock::new()), Arc::new(OnceLock::new()));
    let (host, seen) = (pid.clone(), peak.clone());
    let provider = Provider::start(move |request| match request.number {
        CALLS => {
            seen.get_or_init(|| peak_mib(*host.wait()));
            Answer::text("done")
        }
        call => Answer::call("shell", json!({ "command": format!("echo step $(({call} + 1))") })),
    });
    let (sandbox, format) = (Sandbox::new(binary), Format::OpenAi);
    let mut command = sandbox.command(["run", "Count.", "--json", "--allow", "shell"]);
    command.args(["--model", format.model(), "--base-url", &provider.url()]);

    let (cpu_before, spawned) = (children_cpu_ms()?, Instant::now());
    let run = Running::start(command.env(format.key_variable(), KEY));
    pid.get_or_init(|| run.pid());
    ensure!(run.finish().await.expect_code(0).result()["text"] == "done", "a wrong answer");
    let cpu_ms = children_cpu_ms()? - cpu_before;

    let requests = provider.requests();
    let messages = requests[CALLS].body["messages"].as_array().context("no messages")?;
    let results = messages.iter().filter(|message| message["role"] == "tool");
    let results: Vec<_> = results.filter_map(|message| message["content"].as_str()).collect();
    let has_output = |call: usize| results[call].contains(&format!("step {}", call + 1));
    ensure!(results.len() == CALLS && (0..CALLS).all(has_output), "wrong results: {results:?}");
    Ok([
        (requests[0].at - spawned).as_secs_f64() * 1000.0,
        cpu_ms,
        peak.get().copied().flatten().context("no peak memory in /proc")?,
        results.concat().len() as f64,
    ])
}

/// The mean of the middle half, since a median of CPU times would be a whole number of ticks.
fn typical(samples: &[Sample], row: usize) -> f64 {
    let mut values: Vec<_> = samples.iter().map(|sample| sample[row]).collect();
    values.sort_by(f64::total_cmp);
    let middle = &values[values.len() / 4..values.len() - values.len() / 4];
    middle.iter().sum::<f64>() / middle.len() as f64
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with("--")).collect();
    let [earlier, this, rounds @ ..] = &arguments[..] else {
        println!("usage: cargo bench --bench agent -- /EARLIER/scopetree /THIS/scopetree [ROUNDS]");
        return Ok(());
    };
    let rounds = rounds.first().map_or(Ok(ROUNDS), |rounds| rounds.parse())?.max(1);
    let binaries = [earlier, this].map(Path::new);
    for binary in binaries {
        let is_usable = binary.is_absolute() && binary.is_file();
        ensure!(is_usable, "{} is no absolute path of a file", binary.display());
    }
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..=rounds {
        for (binary, samples) in binaries.iter().zip(&mut samples) {
            samples.push(measure(binary).await?);
        }
    }
    println!("{:22}{:>10}{:>10}{:>8}", "", "earlier", "this", "ratio");
    for (row, name) in ROWS.iter().enumerate() {
        // The first round warms the page cache.
        let [earlier, this] = samples.each_ref().map(|samples| typical(&samples[1..], row));
        println!("{name:22}{earlier:10.1}{this:10.1}{:8.2}", this / earlier);
    }
    Ok(())
}
