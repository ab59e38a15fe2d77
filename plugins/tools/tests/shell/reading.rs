//! `job_output`, `job_input` and `job_list`.

use scopetree_host::JobSpec;

use crate::support::*;

fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Reads from the start to the end, and returns each reply's text.
async fn pages(t: &Fixture, mut arguments: Value) -> Vec<String> {
    let mut pages = Vec::new();
    arguments["cursor"] = json!(0);
    loop {
        let reply = t.call("job_output", arguments.clone()).await;
        pages.push(text(&reply).to_owned());
        arguments["cursor"] = reply["next_cursor"].clone();
        if reply["more"] == false {
            return pages;
        }
    }
}

on_both! {
    async fn polling_gives_each_byte_once_and_cursors_give_it_again(t) {
        let job = t.start(&format!("printf 'open line'; {GATE}; echo ' closed'")).await;
        assert_eq!(text(&t.until(&job, "line").await), "open line");
        has(&t.call("job_output", json!({ "job": job })).await, json!({ "text": "", "next_cursor": 9 }));
        t.open_gate();
        assert_eq!(text(&t.wait(&job).await), " closed\n");
        for _ in 0..2 {
            assert_eq!(text(&t.call("job_output", json!({ "job": job, "cursor": 5 })).await), "line closed\n");
        }
        has(&t.call("job_output", json!({ "job": job, "cursor": u64::MAX })).await, json!({ "text": "", "more": false }));
    }

    async fn a_long_output_shows_its_end_and_can_be_paged(t) {
        let reply = t.run("seq 30000").await;
        has(&reply, json!({ "more": false, "skipped_from": 0 }));
        assert!(text(&reply).len() == 32 << 10 && text(&reply).ends_with("\n30000\n"));
        let pages = pages(t, json!({ "job": reply["job"] })).await;
        assert!(pages.iter().all(|page| page.len() <= 32 << 10));
        assert!(pages.concat() == numbers(30000));
    }

    async fn a_flood_is_capped_and_keeps_both_ends(t) {
        t.reconfigure(t.shell.clone().output_limit(1 << 20)).await;
        let reply = t.run("echo FIRST; head -c 30000000 /dev/zero | tr '\\0' x; echo LAST").await;
        assert!(text(&reply).ends_with("xLAST\n"));
        let kept = std::fs::metadata(reply["log_path"].as_str().unwrap())?.len();
        assert!(kept <= 1 << 20);
        assert_eq!(reply["dropped_bytes"], 30_000_011 - kept);
        let head = t.call("job_output", json!({ "job": reply["job"], "cursor": 0, "max_bytes": 7 })).await;
        assert_eq!(text(&head), "FIRST\nx");
    }

    async fn text_is_whole_and_rendered(t) {
        let job = t.start(&format!(r"printf 'a\360\237'; {GATE}; printf '\230\200 \377\n'")).await;
        assert_eq!(text(&t.until(&job, "a").await), "a");
        t.open_gate();
        assert_eq!(text(&t.wait(&job).await), "😀 \u{fffd}\n");
        let progress = r"for i in {0..1000}; do printf '\r\033[32m%d/1000\033[0m' $i; done";
        assert_eq!(t.text_of(progress).await, "1000/1000");
    }

    async fn a_prompt_is_answered_through_a_pipe_or_a_terminal(t) {
        for (stdin, expected) in [("pipe", "got y\n"), ("pty", "y\ngot y\n")] {
            let command = "printf 'Proceed? [y/N] '; read -r a; echo got $a; cat >/dev/null";
            let job = &t.call("shell", json!({ "command": command, "stdin": stdin, "background": true })).await["job"];
            t.until(job, r"\[y/N\] $").await;
            let answer = t.call("job_input", json!({ "job": job, "text": "y\n" })).await;
            let last = t.call("job_input", json!({ "job": job, "text": "", "eof": true })).await;
            let end = t.wait(job).await;
            assert_eq!([&answer, &last, &end].map(text).concat(), expected);
            has(&end, json!({ "state": "completed" }));
        }
    }
}

on_supervisor! {
    async fn grep_pages_through_whole_lines(t) {
        let job = &t.run(r"seq 20000 | sed 's/.*/\x1b[1m&\x1b[0m/'; printf 'open 77'").await["job"];
        let all = numbers(20000) + "open 77";
        for (grep, suffix, max_bytes) in [("77$", "77", 32768), ("777$", "777", 20), ("7$", "7", 3000)] {
            let pages = pages(t, json!({ "job": job, "grep": grep, "max_bytes": max_bytes })).await;
            let expected: String = all.split_inclusive('\n').filter(|l| l.trim_end().ends_with(suffix)).collect();
            assert!(pages.iter().all(|page| page.len() <= max_bytes));
            assert_eq!(pages.concat(), expected);
        }
        assert_eq!(text(&t.call("job_output", json!({ "job": job, "grep": "^12$" })).await), "12\n");
    }

    async fn grep_finds_a_word_anywhere_in_a_long_line(t) {
        for before in [10, 40_000, 57_340, 65_530, 65_533, 65_536, 131_070, 200_000] {
            let job = &t.run(&format!("printf '%{before}sNEEDLE%70000s\\nlast\\n' '' ''")).await["job"];
            let grep = async |grep: &str| pages(t, json!({ "job": job, "grep": grep })).await.concat();
            assert_eq!(grep("NEEDLE").await.matches("NEEDLE").count(), 1, "{before}");
            assert_eq!(grep("^NEEDLE|NEEDLE$|t$").await.replace(' ', ""), "last\n", "{before}");
        }
    }

    async fn a_broken_character_before_an_open_sequence_is_read(t) {
        let job = &t.run(r"printf 'abc\303\033'").await["job"];
        assert_eq!(pages(t, json!({ "job": job, "max_bytes": 1 })).await.concat(), "abc\u{fffd}");
        let output = t.session.job(job.as_str().unwrap()).await?.output();
        assert_eq!(output.tail(0, 1).await?.next_cursor, 5);
    }

    async fn a_result_can_be_read_after_any_number_of_lists_and_starts(t) {
        let job = t.start("echo kept").await;
        t.ends(&job).await;
        for _ in 0..300 {
            t.session.start_job(JobSpec::new("other"), async |_| Ok(String::new())).await?.ended().await;
        }
        for _ in 0..2 {
            let list = t.call("job_list", json!({})).await;
            assert_eq!(list["jobs"].as_array().unwrap().len(), 301);
            has(&list["jobs"][0], json!({ "job": job, "state": "completed", "label": "echo kept" }));
        }
        assert_eq!(t.notices().await[0]["job"], job, "a listing is no notice");
        let reply = t.call("job_output", json!({ "job": job })).await;
        assert!(text(&reply) == "kept\n" && reply["log_path"].is_string());
    }

    async fn the_tools_work_on_a_job_that_is_no_process(t) {
        let start = async |answer: Option<&'static str>| {
            let body = async move |_| match answer {
                Some(answer) => Ok(answer.to_owned()),
                None => std::future::pending().await,
            };
            json!(t.session.start_job(JobSpec::new("future"), body).await.unwrap().id())
        };
        let (quick, endless) = (start(Some("one\ntwo\n")).await, start(None).await);
        has(&t.until(&quick, "^two").await, json!({ "state": "completed", "text": "one\ntwo\n", "log_path": null }));
        assert_eq!(text(&t.call("job_output", json!({ "job": quick, "grep": "w" })).await), "two\n");
        assert!(t.refused("job_input", json!({ "job": endless, "text": "x" })).await.starts_with("unsupported"));
        has(&t.stop(&endless).await, json!({ "state": "stopped", "outcome": "stopped", "survivors": [] }));
    }
}
