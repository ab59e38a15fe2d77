//! scopetree beside hand-written tokio. `docs/benchmarks/core.md` gives the method.
//!
//! Arguments that are not flags select rows by name.

#![expect(clippy::disallowed_methods, reason = "the peers are plain tokio")]

#[path = "../../tests/support/heap.rs"]
mod heap;
mod ours;
mod plain;
mod work;

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::Builder;
use tracing::Instrument;

use work::{ITEMS, REQUESTS};

const MIN_ROUNDS: usize = 5;
const MAX_ROUNDS: usize = 61;
/// A row takes further rounds until it has used this much time.
const ROW_BUDGET: Duration = Duration::from_millis(1500);

/// Does the work once, checks that it was done, and gives its cost in nanoseconds or bytes.
type Contender = fn() -> BoxFuture<'static, f64>;

struct Row {
    name: String,
    unit: &'static str,
    items: usize,
    is_traced: bool,
    /// The ratio that the worse runtime must not exceed.
    required: f64,
    /// Ours, then the baseline.
    contenders: [Contender; 2],
}

macro_rules! row {
    ($name:ident, traced: $traced:literal, $items:expr, $unit:literal, $required:literal) => {
        Row {
            name: format!("{}{}", stringify!($name), if $traced { "_traced" } else { "" }),
            unit: $unit,
            items: $items,
            is_traced: $traced,
            required: $required,
            contenders: [|| ours::$name().boxed(), || plain::$name::<$traced>().boxed()],
        }
    };
}

fn rows() -> Vec<Row> {
    vec![
        row!(request, traced: false, REQUESTS, "ns", 2.3),
        row!(request, traced: true, REQUESTS, "ns", 2.2),
        row!(for_each, traced: false, ITEMS, "ns", 2.3),
        row!(for_each, traced: true, ITEMS, "ns", 2.3),
        row!(race, traced: false, ITEMS, "ns", 7.0),
        row!(timeout, traced: false, ITEMS, "ns", 2.7),
        row!(timeout, traced: true, ITEMS, "ns", 2.7),
        row!(fork_join, traced: false, ITEMS, "ns", 1.4),
        row!(fork_join, traced: true, ITEMS, "ns", 1.4),
        row!(token, traced: false, ITEMS, "ns", 1.7),
        row!(cancel, traced: false, ITEMS, "ns", 1.3),
        row!(memory, traced: true, ITEMS, "B", 1.1),
    ]
}

fn main() -> anyhow::Result<()> {
    let mut args: Vec<_> = std::env::args().skip(1).collect();
    if let [flag, row, flavor, contender] = args.as_slice()
        && flag == "--serve"
    {
        let row = rows().into_iter().find(|known| known.name == *row).context("unknown row")?;
        return serve(&row, row.contenders[contender.parse::<usize>()?], flavor);
    }
    args.retain(|arg| !arg.starts_with('-'));

    println!("{:<17} {:^24} {:^24} worse  required", "per item", "one thread", "two workers");
    for row in rows().iter().filter(|row| args.is_empty() || args.contains(&row.name)) {
        print!("{:<17}", row.name);
        let mut worse = 0.0_f64;
        for flavor in ["current", "multi"] {
            let [ours, baseline] = measure(row, flavor)?;
            print!(" {ours:>6.0} / {baseline:>5.0} {:<2} = {:.2}", row.unit, ours / baseline);
            worse = worse.max(ours / baseline);
        }
        let verdict = if worse <= row.required { "" } else { "  missed" };
        println!(" {worse:>5.2} {:>9.1}{verdict}", row.required);
    }
    Ok(())
}

/// Does the work once for each line of input, and answers with its cost.
fn serve(row: &Row, contender: Contender, flavor: &str) -> anyhow::Result<()> {
    if row.is_traced {
        tracing_subscriber::fmt().with_writer(io::stderr).init();
    }
    let runtime = match flavor {
        "current" => Builder::new_current_thread().enable_time().build()?,
        _ => Builder::new_multi_thread().enable_time().worker_threads(2).build()?,
    };
    for line in io::stdin().lines() {
        line?;
        // On a task, as in a server: from `block_on`, each wakeup would cross threads.
        let task = runtime.spawn(contender().instrument(tracing::info_span!("caller")));
        println!("{}", runtime.block_on(task)?);
    }
    Ok(())
}

/// A contender in a process of its own. In a shared heap each inherits the free lists that the one
/// before has left, which changed the same code's time by a factor of two.
struct Worker {
    process: Child,
    answers: BufReader<ChildStdout>,
    samples: Vec<f64>,
}

impl Worker {
    fn start(row: &Row, flavor: &str, contender: usize) -> anyhow::Result<Self> {
        let mut process = Command::new(std::env::current_exe()?)
            .args(["--serve", &row.name, flavor, &contender.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers = BufReader::new(process.stdout.take().context("no stdout")?);
        Ok(Self { process, answers, samples: Vec::new() })
    }

    fn run_once(&mut self) -> anyhow::Result<()> {
        writeln!(self.process.stdin.as_mut().context("no stdin")?)?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        self.samples.push(answer.trim().parse().context("a contender failed its check")?);
        Ok(())
    }
}

/// Each contender's median cost per item.
fn measure(row: &Row, flavor: &str) -> anyhow::Result<[f64; 2]> {
    let mut workers = [Worker::start(row, flavor, 0)?, Worker::start(row, flavor, 1)?];
    let most = if row.unit == "B" { 1 } else { MAX_ROUNDS };
    let (started, mut rounds) = (Instant::now(), 0);
    while rounds < most && (rounds < MIN_ROUNDS || started.elapsed() < ROW_BUDGET) {
        workers.iter_mut().try_for_each(Worker::run_once)?;
        rounds += 1;
    }
    for worker in &mut workers {
        worker.process.wait()?;
    }
    Ok(workers.map(|worker| median(worker.samples) / row.items as f64))
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
