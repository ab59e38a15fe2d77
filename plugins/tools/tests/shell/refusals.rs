//! Bad input and limits.

use scopetree_host::{Host, Limits, PluginEntry, SessionOptions};
use scopetree_tools::Shell;

use crate::support::*;

on_both! {
    async fn bad_input_is_named_and_starts_nothing(t) {
        let job = t.start(GATE).await;
        let shell = |key: &str, value: Value| ("shell", json!({ "command": "true", key: value }));
        for ((tool, input), code, named) in [
            (shell("cwd", json!("/no/such")), "cwd_not_found", "/no/such"),
            (shell("cwd", json!("/dev/null")), "cwd_not_found", "/dev/null"),
            (shell("cwd", json!("a\0")), "invalid_argument", "NUL"),
            (shell("command", json!("echo \0")), "invalid_argument", "NUL byte at offset 5"),
            (shell("env", json!({ "A": "\0" })), "invalid_argument", "\"A\""),
            (shell("env", json!({ "A=B": "" })), "invalid_argument", "A=B"),
            (shell("env", json!({ "A": "x".repeat(1 << 22) })), "invalid_argument", "too long"),
            (shell("timeout", json!("soon")), "invalid_argument", "soon"),
            (shell("timeout", json!(0)), "invalid_argument", "no limit"),
            (shell("wait", json!(-1)), "invalid_argument", "-1"),
            (shell("stdin", json!("tty")), "invalid_argument", "tty"),
            (shell("backgrund", json!(true)), "invalid_argument", "backgrund"),
            (("shell", json!({})), "invalid_argument", "command"),
            (("job_stop", json!({ "job": "1" })), "unknown_job", "\"1\""),
            (("job_output", json!({ "job": "../x" })), "unknown_job", "../x"),
            (("job_output", json!({ "job": job, "grep": "(" })), "invalid_argument", "\"(\""),
            (("job_output", json!({ "job": job, "cursor": -1 })), "invalid_argument", "cursor"),
            (("job_output", json!({ "job": job, "max_bytes": 0 })), "invalid_argument", "max_bytes"),
            (("job_wait", json!({ "jobs": [] })), "invalid_argument", "jobs"),
            (("job_wait", json!({ "jobs": [job, "nope"] })), "unknown_job", "nope"),
            (("job_wait", json!({ "jobs": [job], "until": "[" })), "invalid_argument", "\"[\""),
            (("job_input", json!({ "job": job, "text": "y" })), "invalid_argument", "stdin"),
        ] {
            let refusal = t.refused(tool, input).await;
            assert!(refusal.starts_with(code) && refusal.contains(named), "{refusal}");
        }
        assert_eq!(t.call("job_list", json!({})).await["jobs"].as_array().unwrap().len(), 1);
        t.open_gate();
        has(&t.wait(&job).await, json!({ "state": "completed" }));
        assert!(t.notices().await.is_empty());
    }
}

on_supervisor! {
    async fn enormous_durations_are_no_limit(t) {
        let job = t.call("shell", json!({ "command": "sleep 300", "timeout": 1e19, "background": true })).await["job"].take();
        has(&t.call("shell", json!({ "command": "true", "wait": 1e19 })).await, json!({ "state": "completed" }));
        let (waited, _) = tokio::join!(
            t.call("job_wait", json!({ "jobs": [job], "timeout": 1e19 })),
            t.call("job_stop", json!({ "job": job, "grace": 1e19 })),
        );
        has(&waited["jobs"][0], json!({ "state": "stopped" }));
    }

    async fn another_sessions_job_is_unknown(t) {
        let other = t.location.open(SessionOptions::new()).await?;
        let job = &call(&other, "shell", json!({ "command": "true" })).await["job"];
        assert!(t.refused("job_stop", json!({ "job": job })).await.starts_with("unknown_job"));
    }

    async fn input_that_is_not_taken_says_how_much_was_sent(t) {
        let start = async |command: &str| {
            let reply = t.call("shell", json!({ "command": command, "stdin": "pipe", "background": true })).await;
            t.until(&reply["job"], "ready").await;
            t.refused("job_input", json!({ "job": reply["job"], "text": "x".repeat(2 << 20) })).await
        };
        let (closed, deaf) = tokio::join!(start("exec <&-; echo ready; sleep 300"), start("echo ready; sleep 300"));
        assert!(closed.contains("stdin is closed"), "{closed}");
        assert!(deaf.contains("not reading") && deaf.ends_with("of 2097152 bytes were sent"), "{deaf}");
    }

    async fn a_limit_refuses_new_jobs_and_spares_the_others(t) {
        let limited = Host::builder().limits(Limits::new().running_jobs(2));
        let t = Fixture::new(limited, t.dir.clone(), Shell::new()).await;
        let jobs = [t.start(GATE).await, t.start(GATE).await];
        assert!(t.refused("shell", json!({ "command": "true" })).await.starts_with("limit_reached"));
        t.open_gate();
        for job in &jobs {
            has(&t.wait(job).await, json!({ "state": "completed" }));
        }
        t.close().await;
    }

    async fn a_deleted_log_does_not_hide_the_status(t) {
        let ready = t.until(&t.start("echo ready; sleep 300").await, "ready").await;
        std::fs::remove_file(ready["log_path"].as_str().unwrap())?;
        let reply = t.stop(&ready["job"]).await;
        has(&reply, json!({ "state": "stopped", "outcome": "stopped" }));
        assert!(reply["output_error"].as_str().unwrap().contains("output.log"));
    }

    async fn descriptions_fit_every_client_and_config_is_checked(t) {
        let tools = t.location.tools().await;
        assert!(tools.len() == 6 && tools.iter().all(|tool| tool.description.len() <= 1024));
        PluginEntry::from_config::<Shell>(json!({ "output_limit": 4096, "hide_env": ["A"] }))?;
        assert!(PluginEntry::from_config::<Shell>(json!({ "limit": 1 })).is_err());
    }
}
