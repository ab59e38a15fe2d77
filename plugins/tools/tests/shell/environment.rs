//! What a job starts with: its variables, its arguments and its directory.

use scopetree_host::{Agent, ModelReply, SessionOptions, testing::ScriptedModel};

use crate::support::*;

on_supervisor! {
    async fn an_editor_does_not_wait_unless_one_is_chosen(t) {
        let commit = "git -c user.name=a -c user.email=a@example.org commit -q --allow-empty";
        t.run("git init -q . && git config core.editor 'sleep 300 #'").await;
        let aborted = t.run(commit).await;
        assert!(aborted["exit_code"] == 1 && text(&aborted).contains("empty"), "{aborted}");
        t.run("git config --unset core.editor").await;
        for name in ["EDITOR", "GIT_EDITOR"] {
            let chosen = json!({ "command": commit, "env": { name: "echo chosen >", "HOME": t.dir } });
            has(&t.call("shell", chosen).await, json!({ "exit_code": 0 }));
        }
    }

    async fn the_call_wins_over_an_export_the_setting_and_the_defaults(t) {
        t.reconfigure(t.shell.clone().env("PYTHONUNBUFFERED", "set").env("A", "set").env("B", "set")).await;
        t.run("export A=exported B=exported").await;
        let show = json!({ "command": "echo $PAGER $PYTHONUNBUFFERED $A $B", "env": { "B": "call" } });
        assert_eq!(text(&t.call("shell", show).await), "cat set exported call\n");
    }

    async fn a_python_servers_ready_line_is_seen(t) {
        let job = t.start("python3 -m http.server --bind 127.0.0.1 0").await;
        t.until(&job, "Serving HTTP").await;
    }

    async fn a_script_is_in_no_process_s_arguments_or_children_s_environment(t) {
        let word = format!("only-here-{}", std::process::id());
        // What `pgrep -f` does, with builtins alone.
        let command = format!(
            "for file in /proc/[0-9]*/cmdline; do mapfile -d '' words <$file; \
             [[ ${{words[*]}} != *{word}* ]] || echo found; done 2>/dev/null; env | grep -c -e __st_ -e {word}"
        );
        assert_eq!(t.text_of(&command).await, "0\n");
        assert_eq!(text(&t.wait(&t.start(&command).await).await), "0\n");
    }

    async fn a_resumed_conversation_keeps_its_directory(t) {
        let model = ScriptedModel::new()
            .call("shell", json!({ "command": "mkdir tree; cd tree" }))
            .otherwise(|_| ModelReply::text("moved"));
        let session = t.location.open(SessionOptions::new().backend(Agent::new(model))).await?;
        session.query("Go.").await?.outcome().await;
        has(&t.run("cd tree").await, json!({ "cwd": t.dir.join("tree") }));
        for (session, expected) in [(&session, t.dir.join("tree")), (&t.session, t.dir.clone())] {
            session.close().await?;
            let resumed = t.location.resume(session.id(), SessionOptions::new()).await?;
            let reply = call(&resumed, "shell", json!({ "command": "pwd" })).await;
            assert_eq!(text(&reply).trim(), expected.to_str().unwrap());
        }
    }
}
