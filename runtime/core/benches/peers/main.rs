//! scopetree beside hand-written tokio. `docs/benchmarks/core.md` gives the method.
//!
//! Arguments that are not flags select rows by name.

#![expect(clippy::disallowed_methods, reason = "the peers are plain tokio")]

#[path = "../../tests/support/heap.rs"]
mod heap;
mod join_set;
mod ours;
mod tracker;
mod work;

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::Builder;

use work::{CYCLES, FIBERS, TREE_NODES, YIELDS};

const MIN_ROUNDS: usize = 5;
const MAX_ROUNDS: usize = 61;
/// A row takes further rounds until it has used this much time.
const ROW_BUDGET: Duration = Duration::from_millis(2500);

/// Does the work once, checks that it was done, and gives its cost in nanoseconds or bytes.
type Contender = fn() -> BoxFuture<'static, f64>;

struct Row {
    name: &'static str,
    unit: &'static str,
    items: usize,
    /// Ours, the baseline, and `JoinSet` where it can do the work.
    contenders: Vec<Contender>,
}

macro_rules! row {
    ($name:ident, $unit:literal, $items:expr, [$($module:ident),+]) => {
        Row {
            name: stringify!($name),
            unit: $unit,
            items: $items,
            contenders: vec![$(|| $module::$name().boxed()),+],
        }
    };
}

fn rows() -> Vec<Row> {
    vec![
        row!(spawn_join, "ns", FIBERS, [ours, tracker, join_set]),
        row!(cancel, "ns", FIBERS, [ours, tracker, join_set]),
        row!(scope_cycle, "ns", CYCLES, [ours, tracker]),
        row!(tree_cancel, "ns", TREE_NODES, [ours, tracker]),
        Row { name: "yield", ..row!(yield_often, "ns", YIELDS, [ours, tracker, join_set]) },
        row!(memory, "B", FIBERS, [ours, tracker, join_set]),
    ]
}

/// Not a comparison: ours alone, with a tenth of the fibers and with all of them.
fn scaling() -> Row {
    let contenders: [Contender; 2] =
        [|| ours::lifetime(FIBERS / 10).boxed(), || ours::lifetime(FIBERS).boxed()];
    Row { name: "scaling", unit: "ns", items: 1, contenders: contenders.into() }
}

fn main() -> anyhow::Result<()> {
    let mut args: Vec<_> = std::env::args().skip(1).collect();
    if let [flag, row, flavor, contender] = args.as_slice()
        && flag == "--serve"
    {
        let mut known = rows().into_iter().chain([scaling()]);
        let row = known.find(|known| known.name == row).context("unknown row")?;
        return serve(row.contenders[contender.parse::<usize>()?], flavor);
    }
    args.retain(|arg| !arg.starts_with('-'));

    println!("{:<20} {:>12} {:>12} {:>12}  rounds", "per item", "scopetree", "baseline", "JoinSet");
    let mut ratios = Vec::new();
    for row in rows().iter().filter(|row| args.is_empty() || args.iter().any(|a| a == row.name)) {
        for flavor in ["current", "multi"] {
            let (medians, rounds) = measure(row, flavor)?;
            let [ours, baseline, join_set] = [0, 1, 2].map(|index| match medians.get(index) {
                Some(median) => format!("{median:.0} {}", row.unit),
                None => "-".to_owned(),
            });
            let name = row.name;
            println!("{name:<12} {flavor:<7} {ours:>12} {baseline:>12} {join_set:>12}  {rounds}");
            ratios.push(format!("ratio {name} {flavor} {:.2}", medians[0] / medians[1]));
        }
    }
    if args.is_empty() {
        let (per_fiber, _) = measure(&scaling(), "current")?;
        let factor = 10.0 * per_fiber[1] / per_fiber[0];
        println!("\nten times the fibers take {factor:.1} times as long");
        anyhow::ensure!(factor < 30.0, "the cost of a fiber grows with their number");
    }
    println!("\n{}", ratios.join("\n"));
    Ok(())
}

/// Does the work once for each line of input, and answers with its cost.
fn serve(contender: Contender, flavor: &str) -> anyhow::Result<()> {
    let runtime = match flavor {
        "current" => Builder::new_current_thread().build()?,
        _ => Builder::new_multi_thread().worker_threads(2).build()?,
    };
    for line in io::stdin().lines() {
        line?;
        // On a task, as in a server: from `block_on`, each wakeup would cross threads.
        println!("{}", runtime.block_on(runtime.spawn(contender()))?);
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
            .args(["--serve", row.name, flavor, &contender.to_string()])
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

/// Each contender's median cost per item, and the number of rounds.
fn measure(row: &Row, flavor: &str) -> anyhow::Result<(Vec<f64>, usize)> {
    let workers = (0..row.contenders.len()).map(|index| Worker::start(row, flavor, index));
    let mut workers = workers.collect::<anyhow::Result<Vec<_>>>()?;
    let most = if row.unit == "B" { 1 } else { MAX_ROUNDS };
    let (started, mut rounds) = (Instant::now(), 0);
    while rounds < most && (rounds < MIN_ROUNDS || started.elapsed() < ROW_BUDGET) {
        workers.iter_mut().try_for_each(Worker::run_once)?;
        rounds += 1;
    }
    let mut medians = Vec::new();
    for mut worker in workers {
        worker.process.wait()?;
        medians.push(median(worker.samples) / row.items as f64);
    }
    Ok((medians, rounds))
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
