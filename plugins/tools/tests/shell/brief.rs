//! What a model reads of the tools' real results.

use scopetree_host::brief;

use crate::support::*;

async fn read(t: &Fixture, tool: &str, input: Value) -> String {
    let text = brief::result(tool, &t.call(tool, input).await, false);
    assert!(text.len() <= 16 << 10, "{} bytes", text.len());
    text
}

/// The arguments of the first `job_output` call that `text` suggests.
fn suggested(text: &str) -> Option<Value> {
    let arguments = text.split_once("job_output ")?.1.split_once(']')?.0.split(' ');
    let pairs = arguments.filter_map(|argument| argument.split_once('='));
    Some(pairs.map(|(name, value)| (name, value.parse().unwrap_or(json!(value)))).collect())
}

on_supervisor! {
    async fn only_what_is_unusual_is_added_to_the_output(t) {
        for (command, expected) in [
            ("echo hi", "hi\n".to_owned()),
            ("kill -PIPE $$", "[failed, signal 13 (SIGPIPE)]".to_owned()),
            ("true", "[completed]".to_owned()),
            ("echo no; exit 3", "[failed, exit 3]\nno\n".to_owned()),
            ("cd /", "[completed, now in \"/\"]".to_owned()),
        ] {
            assert_eq!(read(t, "shell", json!({ "command": command })).await, expected);
        }
        for input in [json!({ "command": GATE, "background": true }), json!({ "command": "sleep 300 >&- 2>&- &" })] {
            let output = t.call("shell", input).await;
            assert!(brief::result("shell", &output, false).contains(output["job"].as_str().unwrap()));
        }
    }

    async fn a_long_output_shows_both_ends_and_its_hints_lead_through_the_rest(t) {
        for last in [4500, 30_000] {
            let command = format!("echo FIRST; seq {last}; echo LAST; exit 1");
            let text = read(t, "shell", json!({ "command": command })).await;
            assert!(text.starts_with("[failed, exit 1]\nFIRST\n1\n") && text.ends_with("\nLAST\n"));
            let mut whole = text.split('[').nth(1).unwrap().split_once('\n').unwrap().1.to_owned();
            let mut next = suggested(&text);
            while let Some(input) = next {
                let page = brief::result("job_output", &t.call("job_output", input.clone()).await, false);
                let (_, text) = page.split_once('\n').unwrap();
                next = suggested(text);
                let end = next.as_ref().map(|next| next["cursor"].as_u64().unwrap() - input["cursor"].as_u64().unwrap());
                whole += &text[..end.map_or(text.len(), |end| end as usize)];
            }
            let numbers: String = (1..=last).map(|number| format!("{number}\n")).collect();
            assert!(whole == format!("FIRST\n{numbers}LAST\n"));
        }
    }

    async fn a_late_match_comes_with_the_start_and_the_end(t) {
        let job = t.start(&format!("echo FIRST; seq 30000; echo ready on 80; seq 30000; echo LAST; {GATE}; echo ready again; sleep 300")).await;
        let output = t.session.job(job.as_str().unwrap()).await?.output();
        while output.tail(0, 5).await?.text != "LAST\n" {
            tokio::task::yield_now().await;
        }
        let text = read(t, "job_wait", json!({ "jobs": [job], "until": "ready" })).await;
        assert!(["\nFIRST\n", "ready on 80", "\nLAST\n"].iter().all(|part| text.contains(part)), "{text}");
        t.open_gate();
        let text = read(t, "job_wait", json!({ "jobs": [job], "until": "ready.*", "new": true })).await;
        assert!(text.contains("ready again") && !text.contains("ready on 80"), "{text}");
    }

    async fn the_rest_of_a_search_is_asked_for_with_its_pattern(t) {
        let job = &t.run("seq 30000").await["job"];
        let text = read(t, "job_output", json!({ "job": job, "grep": "9", "max_bytes": 100 })).await;
        assert!(text.ends_with(", with the same grep]"), "{text}");
    }

    async fn a_call_can_ask_for_more(t) {
        let job = &t.run("seq 30000").await["job"];
        let output = t.call("job_output", json!({ "job": job, "cursor": 0, "max_bytes": 200_000 })).await;
        assert!(brief::result("job_output", &output, false) == format!("[completed]\n{}", text(&output)));
    }

    async fn each_job_of_a_wait_has_its_status_and_its_end(t) {
        let jobs = [t.start("seq 20000").await, t.start("seq 20000; exit 2").await, t.start("echo short").await];
        let text = read(t, "job_wait", json!({ "jobs": jobs })).await;
        assert!(jobs.iter().all(|job| text.contains(&format!("[{} ", job.as_str().unwrap()))));
        assert!(text.matches("\n20000\n").count() == 2 && text.contains("exit 2") && text.ends_with("short\n"));
    }
}
