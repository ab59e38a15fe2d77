//! Shell jobs under an agent and its held query.

use scopetree_host::{
    Agent, ModelReply, SessionOptions,
    testing::{ScriptedModel, last_user_text},
};

use crate::support::*;

on_both! {
    async fn a_query_is_held_for_a_task_but_not_for_a_service(t) {
        let gate = t.dir.join("go");
        let model = ScriptedModel::new()
            .call("shell", json!({ "command": "sleep 300", "background": true, "kind": "service" }))
            .call("shell", json!({ "command": "sleep 300 &" }))
            .call("shell", json!({ "command": format!("{GATE}; echo o\"\"k; echo fine"), "background": true }))
            .otherwise(move |messages| {
                std::fs::write(&gate, "").unwrap();
                ModelReply::text(last_user_text(messages))
            });
        let session = t.location.open(SessionOptions::new().backend(Agent::new(model))).await?;
        let outcome = session.query("Go.").await?.outcome().await;
        assert!(outcome.text.contains(r"ok\nfine"), "{}", outcome.text);
        assert_eq!(session.live_jobs().iter().filter(|job| !job.state().has_ended()).count(), 2);
    }
}
