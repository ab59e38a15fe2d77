use scopetree_host::testing::TestHost;
use scopetree_host::{Approval, ApprovalRequest, ErrorCode, SessionOptions};
use scopetree_tools::Permissions;
use serde_json::json;

use crate::echoes;

const TOOLS: &[&str] = &["shell", "job_input", "job_list", "subagent", "git_log", "git_push"];

/// The tools that run when nobody can be asked.
async fn running_under(permissions: Permissions) -> Vec<&'static str> {
    let test = TestHost::start([permissions.into(), echoes(TOOLS)]).await;
    let mut running = Vec::new();
    for tool in TOOLS {
        match test.call(tool, json!({})).await.error_code() {
            None => running.push(*tool),
            Some(code) => assert_eq!(code, ErrorCode::Denied),
        }
    }
    test.close().await;
    running
}

#[tokio::test(start_paused = true)]
async fn without_rules_only_harmless_tools_run() {
    assert_eq!(running_under(Permissions::new()).await, ["job_list", "subagent"]);
}

#[tokio::test(start_paused = true)]
async fn a_rule_is_a_whole_name_a_start_or_all() {
    let some = Permissions::new().allow([" shell ", "git_*", "job", "JOB_INPUT", ""]);
    assert_eq!(running_under(some).await, ["shell", "job_list", "subagent", "git_log", "git_push"]);
    assert_eq!(running_under(Permissions::new().allow(["all"])).await, TOOLS);
}

#[tokio::test(start_paused = true)]
async fn deny_outranks_allow_and_covers_harmless_tools() {
    let rules = Permissions::new().allow(["all", "git_push"]).deny(["git_push", "job_*"]);
    assert_eq!(running_under(rules).await, ["shell", "subagent", "git_log"]);
}

#[tokio::test(start_paused = true)]
async fn the_approver_decides_the_rest_but_cannot_lift_a_deny() {
    let test = TestHost::start([Permissions::new().deny(["git_push"]).into(), echoes(TOOLS)]).await;
    let options = SessionOptions::new().approver(async |request: ApprovalRequest| {
        let agreed = request.call.input["agree"] == true;
        Ok(if agreed { Approval::Allow } else { Approval::Deny("no".into()) })
    });
    let session = test.location().open(options).await.unwrap();
    for (tool, agree, runs) in
        [("shell", true, true), ("shell", false, false), ("git_push", true, false)]
    {
        let (result, _) = session.call_tool(tool, json!({ "agree": agree })).await;
        assert_eq!(!result.is_error, runs, "{tool}: {}", result.output);
    }
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_malformed_rule_stops_every_tool() {
    let test = TestHost::start([echoes(TOOLS)]).await;
    let rules = Permissions::new().allow(["all"]).deny(["Bash(rm *)"]);
    let rebuild = test.rebuild([rules.into(), echoes(TOOLS)]).await;
    assert!(rebuild.problems[0].message.contains("Bash(rm *)"));
    assert_eq!(test.call("job_list", json!({})).await.error_code(), Some(ErrorCode::Denied));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn changed_rules_are_never_taken_for_the_same_and_a_denied_tool_is_not_offered() {
    let allowing = Permissions::new().allow(["all"]);
    let test = TestHost::start([allowing.clone().into(), echoes(TOOLS)]).await;
    let denying = || [allowing.clone().deny(["git_*", "shell(rm *)"]).into(), echoes(TOOLS)];
    assert_eq!(test.rebuild(denying()).await.kept, [""; 0]);
    assert_eq!(test.rebuild(denying()).await.kept, ["permissions", "echoes"]);
    assert_eq!(test.call("git_push", json!({})).await.error_code(), Some(ErrorCode::Denied));
    let offered = test.location().offer().await.tools;
    assert_eq!(
        offered.iter().map(|tool| &tool.name).collect::<Vec<_>>(),
        TOOLS[..4].iter().collect::<Vec<_>>()
    );
    test.close().await;
}
