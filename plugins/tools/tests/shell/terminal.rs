//! A job's screen, and waiting for what follows input.

use crate::support::*;

async fn on_terminal(t: &Fixture, command: &str) -> Value {
    let start = json!({ "command": command, "stdin": "pty", "background": true });
    t.call("shell", start).await["job"].take()
}

on_both! {
    async fn a_terminal_answers_questions(t) {
        let ask = r#"stty -echo; ask() { printf "$1"; read -rd "$2" answer; printf '%s\n' "${answer:2}"; }"#;
        let job = on_terminal(t, &format!(r"{ask}; ask '\e[5;7H\e[6n' R; ask '\e[c' c; ask '\e[18t' t")).await;
        assert_eq!(text(&t.wait(&job).await), "5;7\n?62;22\n8;40;120\n");
    }

    async fn the_screen_is_what_a_person_would_see_also_after_the_end(t) {
        let job = on_terminal(t, r"printf 'gone\e[2J\e[2;3Hsecond\e[1;1Hfirst'; read -rsn1; printf '\e[1;1H\e[Kdone'").await;
        t.until(&job, "first").await;
        let look = json!({ "job": job, "screen": true });
        assert_eq!(text(&t.call("job_output", look.clone()).await), "first\n  second\n");
        let key = json!({ "job": job, "text": "q", "until": "done", "screen": true });
        assert_eq!(text(&t.call("job_input", key).await), "done\n  second\n");
        t.wait(&job).await;
        eventually(|| t.session.live_jobs().is_empty()).await;
        assert_eq!(text(&t.call("job_output", look).await), "done\n  second\n");
    }
}

on_supervisor! {
    async fn a_flood_or_an_endless_sequence_does_not_stop_the_answers(t) {
        let flood = r"stty -echo; printf '\e]0;'; head -c 20000000 /dev/zero | tr '\0' x";
        let job = on_terminal(t, &format!(r"{flood}; printf '\a\e[H\e[6n'; read -rd R a; echo got ${{a:2}}")).await;
        assert!(text(&t.wait(&job).await).ends_with("got 1;1\n"));
    }

    async fn a_job_without_a_terminal_has_no_screen(t) {
        let job = t.start("true").await;
        assert!(t.refused("job_output", json!({ "job": job, "screen": true })).await.contains("no screen"));
    }

    async fn input_waits_for_what_follows_it(t) {
        let job = on_terminal(t, "printf '> '; while read -r pause; do sleep $pause; printf 'slept\n> '; done").await;
        t.until(&job, "> $").await;
        let reply = t.call("job_input", json!({ "job": job, "text": "0.5\n", "until": "> $" })).await;
        has(&reply, json!({ "text": "0.5\nslept\n> ", "matched": "> ", "waited": "matched" }));
        let reply = t.call("job_input", json!({ "job": job, "text": "0.5\n", "wait": "5m" })).await;
        assert_eq!(text(&reply), "0.5\nslept\n> ");
        let never = json!({ "job": job, "text": "300\n", "until": "> $", "wait": "50ms" });
        has(&t.call("job_input", never).await, json!({ "state": "running", "waited": "timeout" }));
    }
}
