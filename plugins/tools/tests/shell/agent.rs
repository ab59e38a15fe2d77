//! Shell jobs under an agent and its held query.

use scopetree_host::{
    Agent, ModelReply, PluginEntry, SessionOptions,
    testing::{ScriptedModel, last_user_text},
};
use scopetree_tools::Subagents;

use crate::support::*;

on_both! {
    async fn a_query_is_held_for_a_task_but_not_for_a_service(t) {
        let gate = t.dir.join("go");
        let model = ScriptedModel::new()
            .call("shell", json!({ "command": "sleep 300", "background": true, "kind": "service" }))
            .call("shell", json!({ "command": "sleep 300 &" }))
            .call("shell", json!({ "command": format!("{GATE}; echo ok; echo fine"), "background": true }))
            .otherwise(move |messages| {
                std::fs::write(&gate, "").unwrap();
                ModelReply::text(last_user_text(messages))
            });
        let session = t.location.open(SessionOptions::new().backend(Agent::new(model))).await?;
        let outcome = session.query("Go.").await?.outcome().await;
        assert!(outcome.text.contains(r"ok\nfine"), "{}", outcome.text);
        assert_eq!(session.live_jobs().iter().filter(|job| !job.state().has_ended()).count(), 2);
    }

    async fn a_subagent_works_where_its_parents_shell_is_or_where_it_is_told(t) {
        let plugins = [PluginEntry::new(t.shell.clone()), Subagents::default().into()];
        t.location.activate(plugins).await?;
        let touch = |name: &str| json!({ "command": format!("touch {name}") });
        let child = ScriptedModel::new().call("shell", touch("first")).say("done");
        let model = ScriptedModel::new().on_prompt("Write.", child.call("shell", touch("again")).say("done"));
        let session = t.location.open(SessionOptions::new().backend(Agent::new(model))).await?;
        call(&session, "shell", json!({ "command": "mkdir -p tree/leaf; cd tree" })).await;
        call(&session, "subagent", json!({ "prompt": "Write." })).await;
        let told = call(&session, "subagent", json!({ "prompt": "Write.", "cwd": "leaf" })).await;
        call(&session, "subagent", json!({ "prompt": "More.", "resume": told["job"] })).await;
        let written = ["first", "tree/first", "tree/leaf/first", "tree/again", "tree/leaf/again"];
        assert_eq!(written.map(|path| t.dir.join(path).exists()), [false, true, true, false, true]);
    }

    async fn what_a_subagent_left_running_ends_with_it(t) {
        let plugins = [PluginEntry::new(t.shell.clone()), Subagents::default().into()];
        t.location.activate(plugins).await?;
        let child = ScriptedModel::new()
            .call("shell", json!({ "command": "sleep 300 >/dev/null 2>&1 & echo $! >pids" }))
            .otherwise(|_| ModelReply::text("started"));
        let model = ScriptedModel::new().on_prompt("Load it.", child);
        let session = t.location.open(SessionOptions::new().backend(Agent::new(model))).await?;
        has(&call(&session, "subagent", json!({ "prompt": "Load it." })).await, json!({ "state": "completed" }));
        assert_gone(&t.written_pids().await);
    }
}
