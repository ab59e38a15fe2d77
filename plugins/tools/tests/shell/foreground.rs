//! Foreground calls, and what lasts from one to the next.

use std::fs;

use scopetree_host::SessionOptions;

use crate::support::*;

on_both! {
    async fn a_reply_is_one_flat_object_and_stands_in_for_the_notice(t) {
        let reply = t.run("echo out; echo err >&2").await;
        has(&reply, json!({
            "state": "completed", "kind": "task", "exit_code": 0, "signal": null,
            "leader_exited": true, "text": "out\nerr\n", "next_cursor": 8, "more": false,
            "dropped_bytes": 0,
        }));
        assert!(reply["duration_ms"].is_u64() && reply["live_processes"].is_u64());
        assert!(reply["job"].as_str().unwrap().parse::<f64>().is_err());
        assert_eq!(fs::read_to_string(reply["log_path"].as_str().unwrap())?, "out\nerr\n");
        assert!(t.notices().await.is_empty());
    }

    async fn a_code_or_a_signal_is_a_failure(t) {
        has(&t.run("exit 3").await, json!({ "state": "failed", "exit_code": 3, "signal": null }));
        has(&t.run("true; false").await, json!({ "state": "failed", "exit_code": 1 }));
        has(&t.run("kill -TERM $$").await, json!({ "state": "failed", "exit_code": null, "signal": 15 }));
        fs::write(t.dir.join("dies"), "kill -KILL $$")?;
        has(&t.run("sh dies").await, json!({ "state": "failed", "signal": 9, "text": "" }));
    }

    async fn a_script_does_the_same_in_the_foreground_as_in_plain_bash(t) {
        for script in [
            "sleep 0.01 & cat; wait",
            "{ echo err >&2; } 2>&1 | tr a-z A-Z",
            "echo hidden &>file; echo 'a & b' \"c &\" \\&; cat file",
            "cat <<'EOF'\n$HOME & `x`\nEOF",
            "echo $0 $# \"$@\" # a comment",
            "true\nno-such-command\necho $LINENO",
            "set -euo pipefail; false; echo unreachable",
            "trap 'echo bye $? >&2' EXIT; (exit 4)",
            "trap 'echo bye' EXIT; exit 5",
            "set -C; umask 777; echo é; exec echo replaced",
            "pwd() { echo mine; }; printf() { echo mine; }; PATH=; unset PWD; (exit 6)",
        ] {
            let bash = std::process::Command::new("bash")
                .args(["-c", &format!("exec 2>&1; {script}")])
                .current_dir(&t.dir)
                .output()?;
            let expected = json!({ "exit_code": bash.status.code(), "text": String::from_utf8(bash.stdout)? });
            has(&t.run(script).await, expected);
        }
    }

    async fn a_script_of_a_megabyte_runs_and_its_cd_lasts(t) {
        let script = format!("a='{}'; cd /; echo ${{#a}} $#", "x".repeat(1 << 20));
        let reply = t.run(&script).await;
        assert_eq!(text(&reply), "1048576 0\n");
        assert!(reply.to_string().len() < 2000);
        assert_eq!(t.text_of("pwd").await, "/\n");
        assert_eq!(text(&t.wait(&t.start(&script).await).await), "1048576 0\n");
    }

    async fn a_call_that_outlasts_its_wait_goes_on_and_is_announced(t) {
        let command = format!("{GATE}; cd /; echo done");
        let reply = t.call("shell", json!({ "command": command, "wait": 0.02 })).await;
        has(&reply, json!({ "state": "running", "kind": "task", "leader_exited": false }));
        t.open_gate();
        t.ends(&reply["job"]).await;
        has(&t.notices().await[0], json!({ "job": reply["job"], "state": "completed", "text": "done\n" }));
        assert_ne!(t.text_of("pwd").await, "/\n", "a background job moves nobody");
    }

    async fn a_server_left_behind_becomes_a_service(t) {
        let reply = t.run(&format!("echo a; ({GATE}; echo b $BASHPID; exec sleep 300) & export A=1")).await;
        has(&reply, json!({
            "state": "running", "kind": "service", "exit_code": 0, "leader_exited": true, "text": "a\n",
        }));
        assert_eq!(t.text_of("echo $A").await, "1\n");
        t.open_gate();
        let later = t.until(&reply["job"], r"^b \d+\n").await;
        has(&later, json!({ "state": "running", "live_processes": 1 }));
        has(&t.stop(&reply["job"]).await, json!({ "state": "stopped", "outcome": "stopped" }));
        assert_gone(&pids_in(text(&later)));
    }

    async fn cd_and_export_last_for_the_session(t) {
        let home = t.dir.to_str().unwrap();
        t.run("mkdir -p 'a b/c'; cd 'a b'; export A=$'1\\n\"2' B=x; LOCAL=1; exit 1").await;
        let show = "echo \"${PWD##*/} $A ${B-unset} ${LOCAL-unset} ${ONCE-unset}\"";
        assert_eq!(t.text_of(show).await, "a b 1\n\"2 x unset unset\n");
        t.run("trap 'echo mine' EXIT; unset B; A=3").await;
        let once = json!({ "command": show, "cwd": "c", "env": { "ONCE": "1", "A": "4" } });
        assert_eq!(text(&t.call("shell", once).await), "c 4 unset unset 1\n");
        t.reconfigure(t.shell.clone()).await;
        assert_eq!(text(&t.wait(&t.start(show).await).await), "a b 3 unset unset unset\n");
        assert_eq!(t.text_of("cd -").await.trim(), home);
        let other = t.location.open(SessionOptions::new()).await?;
        assert_eq!(text(&call(&other, "shell", json!({ "command": "echo ${A-unset}" })).await), "unset\n");
    }
}

on_supervisor! {
    async fn nothing_that_lasts_can_wedge_a_session(t) {
        t.run("mkdir gone; cd gone; export HUGE=$(printf %200000s)").await;
        assert_eq!(t.text_of("rmdir ../gone; echo ${#HUGE}").await, "0\n");
        let refusal = t.refused("shell", json!({ "command": "touch misplaced" })).await;
        assert!(refusal.starts_with("cwd_not_found") && refusal.contains("/gone is gone"), "{refusal}");
        assert_eq!(t.text_of("ls; pwd").await.trim(), t.dir.to_str().unwrap());
    }

    async fn the_saved_environment_is_not_left_on_disk(t) {
        let reply = t.run("export SECRET=1").await;
        let dir = std::path::Path::new(reply["log_path"].as_str().unwrap()).parent().unwrap();
        assert!(!dir.join("shell-state").exists());
    }
}

#[tokio::test]
async fn jobs_get_the_hosts_environment_less_its_keys() {
    let names = ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "SHOP_API_KEY", "OWN_SECRET"];
    if !alone(&format!("PATH= {}", names.map(|name| format!("{name}=dummy")).join(" "))) {
        return;
    }
    let show = format!("echo {}", names.map(|name| format!("${{{name}-no}}")).join(" "));
    let body = async |t: &Fixture| {
        assert_eq!(t.text_of(&show).await, "no no dummy dummy\n");
        t.reconfigure(t.shell.clone().hide_env("OWN_SECRET").pass_env("OPENAI_API_KEY")).await;
        assert_eq!(t.text_of(&show).await, "no dummy dummy no\n");
        Ok(())
    };
    run(false, body).await;
}
