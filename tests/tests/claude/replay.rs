//! Recordings of the real CLI, played by a script that waits for the answer to each request.
//!
//! A line is a message from the CLI, or `{"dir": "in" | "out", "msg": …}` where both directions
//! were recorded. `SCOPETREE_CLAUDE_RECORDINGS` names a directory with more recordings.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::StreamExt;
use scopetree_host::{Outcome, QueryOptions, Released};
use scopetree_tests::sandbox;
use serde_json::Value;

use crate::support::*;

const SOON: Duration = Duration::from_millis(100);

struct Recording {
    name: String,
    messages: Vec<Value>,
    /// With its prompt as an argument, the CLI reads no input and ends by itself.
    reads_input: bool,
}

impl Recording {
    fn load(path: &Path) -> Self {
        let text = std::fs::read_to_string(path).unwrap();
        let lines: Vec<Value> = text.lines().map(|line| line.parse().unwrap()).collect();
        let written = lines.iter().filter(|line| line["dir"] != "in");
        Self {
            name: path.display().to_string(),
            messages: written.map(|line| line.get("msg").unwrap_or(line).clone()).collect(),
            reads_input: lines.iter().any(|line| line["dir"] != "out"),
        }
    }

    fn last_result(&self) -> usize {
        self.messages.iter().rposition(|message| message["type"] == "result").unwrap()
    }

    fn tasks_before(&self, end: usize) -> usize {
        let snapshot = |message: &&Value| message["subtype"] == "background_tasks_changed";
        let last = self.messages[..end].iter().rfind(snapshot);
        last.map_or(0, |message| message["tasks"].as_array().unwrap().len())
    }

    async fn play(&self, then: &str, options: QueryOptions) -> Outcome {
        let (sandbox, mut script) = (sandbox!(), String::from("hear '\"role\":\"user\"'\n"));
        let parts = self.messages.split_inclusive(|message| message["type"] == "control_request");
        for (number, part) in parts.enumerate() {
            let lines: String = part.iter().map(|message| format!("{message}\n")).collect();
            sandbox.write(number.to_string(), lines);
            script += &format!("cat {number}\n");
            if let Some(request) = part.last().filter(|last| last["type"] == "control_request") {
                script += &format!("hear {}\n", request["request_id"]);
            }
        }
        let (host, session) = open(&sandbox, stand_in(&sandbox, &(script + then))).await;
        let (_, outcome) = drain(session.query_with("go", options).await.unwrap()).await;
        close(&sandbox, host).await;
        outcome
    }

    /// Returns whether the CLI reached a final answer.
    async fn check(&self) -> bool {
        let (name, last) = (&self.name, &self.messages[self.last_result()]);
        let is_final = self.reads_input && self.tasks_before(self.last_result()) == 0;
        let outcome = self.play(if is_final { "stay" } else { "" }, QueryOptions::new()).await;
        let released = if is_final { Released::Settled } else { Released::Ended };
        assert_eq!(outcome.released, released, "{name}");
        assert_eq!(outcome.text, *last.get("result").unwrap_or(&last["errors"][0]), "{name}");
        assert_eq!(outcome.is_error, last["is_error"], "{name}");
        let cost = last["total_cost_usd"].as_f64().unwrap();
        assert!((outcome.usage.cost_usd.unwrap() - cost).abs() < 1e-12, "{name}: {outcome:?}");

        if self.reads_input && !is_final {
            let outcome = self.play("stay", QueryOptions::new().ceiling(SOON)).await;
            assert_eq!(outcome.released, Released::Ceiling, "{name}");
            if self.tasks_before(self.messages.len()) == 0 {
                let outcome = self.play("stay", QueryOptions::new().drain_grace(SOON)).await;
                assert_eq!(outcome.released, Released::DrainGrace, "{name}");
            }
        }
        is_final
    }
}

fn recordings_under(dir: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let paths =
        paths.flat_map(|path| if path.is_dir() { recordings_under(&path) } else { vec![path] });
    paths.filter(|path| path.extension().is_some_and(|ending| ending == "jsonl")).collect()
}

/// Returns how many recordings reach a final answer, and how many do not.
async fn check_all(dir: &Path) -> (usize, usize) {
    // A runtime each, since the check for leftovers counts every task on its runtime.
    let check = |path: PathBuf| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(Recording::load(&path).check())
    };
    let checks = futures::stream::iter(recordings_under(dir))
        .map(async |path| tokio::task::spawn_blocking(move || check(path)).await.unwrap());
    let finals: Vec<_> = checks.buffer_unordered(4).collect().await;
    let settled = finals.iter().filter(|&&is_final| is_final).count();
    (settled, finals.len() - settled)
}

#[tokio::test]
async fn each_fixture_gives_its_last_answer_or_says_why_not() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/claude/fixtures");
    let (settled, unsettled) = check_all(&fixtures).await;
    assert!(settled > 0 && unsettled > 0);
}

#[tokio::test]
#[ignore = "needs a directory of recordings in SCOPETREE_CLAUDE_RECORDINGS"]
async fn each_outside_recording_gives_its_last_answer_or_says_why_not() {
    let dir = std::env::var_os("SCOPETREE_CLAUDE_RECORDINGS").expect("no directory is named");
    let (settled, unsettled) = check_all(dir.as_ref()).await;
    println!("{settled} recordings settled, and {unsettled} ended otherwise");
    assert!(settled > 0);
}
