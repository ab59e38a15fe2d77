//! The brief form of any result. The shell's tests cover those of real jobs.

use scopetree_host::brief::{self, MAX_BYTES};
use serde_json::{Value, json};

#[test]
fn other_results_keep_all_that_they_say_once() {
    let refusal = json!({ "error": { "code": "denied", "message": "no" } });
    for (output, is_error, expected) in [
        (json!({ "text": "a\n\"b\"" }), false, "a\n\"b\""),
        (json!({ "text": "a", "content": "a", "next": null }), false, "a\n{\"next\":null}"),
        (json!({}), false, "[no output]"),
        (json!({ "text": "bad" }), true, "[error]\nbad"),
        (refusal, true, "[error: denied] no"),
        (
            json!({ "job": "job_1", "state": "completed", "text": "a", "added": 1 }),
            false,
            "[job_1 completed]\na\n{\"added\":1}",
        ),
    ] {
        assert_eq!(brief::result("tool", &output, is_error), expected);
    }
    let long = brief::result(
        "tool",
        &json!({ "text": format!("FIRST{}LAST", "é".repeat(2 << 20)) }),
        false,
    );
    assert!(long.starts_with("FIRST") && long.ends_with("LAST") && long.contains("left out"));
}

fn random_report(random: &mut fastrand::Rng, number: usize, longest: usize) -> Value {
    let mut report =
        json!({ "job": format!("job_{number:014}"), "state": "failed", "exit_code": 127 });
    for field in ["text", "head", "tail", "label", "matched_line", "added"] {
        let piece = random.choice(["a", "\n", "é", "😀 b\n", "\u{fffd}"]).unwrap();
        let count = random.usize(..longest) >> random.u32(..16);
        report[field] = if random.bool() { json!(piece.repeat(count)) } else { Value::Null };
    }
    for field in ["cursor", "next_cursor", "skipped_from"] {
        report[field] = json!(random.bool().then(|| random.u64(..) >> random.u32(..64)));
    }
    report["more"] = json!(random.bool());
    report
}

#[test]
fn any_result_fits_with_any_news_and_no_ending_is_left_out() {
    for seed in 0..300 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let tool = random.choice(["shell", "job_wait", "job_list", "other"]).unwrap();
        let count = random.choice([0, 1, 3, 128]).unwrap();
        let news: Vec<_> = (0..count).map(|number| random_report(random, number, 4000)).collect();
        let output = match random.choice([0, 1, 5, 400]).unwrap() {
            0 => random_report(random, 0, 60_000),
            jobs => {
                json!({ "jobs": (0..jobs).map(|n| random_report(random, n, 20_000 / jobs)).collect::<Vec<_>>() })
            }
        };
        let text = brief::with_news(tool, &output, seed % 10 == 0, &news);
        assert!(!text.is_empty() && text.len() <= MAX_BYTES, "seed {seed}: {} bytes", text.len());
        assert_eq!(text.matches("[notice: job_").count(), count, "seed {seed}");
    }
}
