use std::path::Path;

use scopetree_host::testing::TestHost;
use scopetree_host::{Activation, ErrorCode, NoArguments, PluginEntry, Tool};
use scopetree_tools::{Audit, Permissions};
use serde_json::{Value, json};

use crate::echoes;

fn lines(path: &Path) -> Vec<Value> {
    let text = std::fs::read_to_string(path).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn every_call_has_one_line_also_a_refused_one() {
    let guard = Permissions::new().allow(["echo"]).deny(["secret"]);
    let plugins = [guard.into(), Audit::new("logs/é.jsonl").into(), echoes(&["echo", "secret"])];
    let test = TestHost::start(plugins).await;
    test.call("echo", json!({ "text": "two\nlines" })).await;
    test.call("secret", json!({})).await;

    let path = test.location().cwd().join("logs/é.jsonl");
    let [ran, refused] = &lines(&path)[..] else { panic!("{:?}", lines(&path)) };
    assert_eq!((&ran["tool"], &ran["input"]["text"]), (&json!("echo"), &json!("two\nlines")));
    assert_eq!(ran["session"], test.session().id().as_str());
    assert!(ran["time"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok());
    assert_eq!((&refused["tool"], &refused["error"]["code"]), (&json!("secret"), &json!("denied")));
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o077, 0);
    test.close().await;
}

#[tokio::test]
async fn the_line_is_written_before_the_tool_runs() {
    let reader = PluginEntry::from_fn("reader", async |plugin: Activation| {
        Ok(plugin.tool(Tool::new("read", "Reads the log.", async |call, _: NoArguments| {
            Ok(lines(&call.session().cwd().join("audit.jsonl")).remove(0))
        }))?)
    });
    let test = TestHost::start([Audit::new("audit.jsonl").into(), reader]).await;
    assert_eq!(test.call("read", json!({})).await.output["tool"], "read");
    test.close().await;
}

#[tokio::test]
async fn parallel_calls_do_not_mix_their_lines() {
    let test = TestHost::start([Audit::new("audit.jsonl").into(), echoes(&["echo"])]).await;
    let input = json!({ "text": "x".repeat(20_000) });
    futures::future::join_all((0..32).map(|_| test.call("echo", input.clone()))).await;
    assert_eq!(lines(&test.location().cwd().join("audit.jsonl")).len(), 32);
    test.close().await;
}

#[tokio::test]
async fn a_rotated_file_is_made_anew_and_an_unwritable_one_refuses_the_call() {
    let test = TestHost::start([Audit::new("audit.jsonl").into(), echoes(&["echo"])]).await;
    let path = test.location().cwd().join("audit.jsonl");
    std::fs::rename(&path, path.with_extension("1")).unwrap();
    test.call("echo", json!({})).await;
    assert_eq!(lines(&path).len(), 1);

    std::fs::remove_file(&path).unwrap();
    std::fs::create_dir(&path).unwrap();
    let result = test.call("echo", json!({})).await;
    assert_eq!(result.error_code(), Some(ErrorCode::Denied));
    assert!(result.output["error"]["message"].as_str().unwrap().contains("audit.jsonl"));
    test.close().await;
}

#[tokio::test]
async fn a_line_is_whole_after_a_torn_one_and_safe_to_print() {
    let test = TestHost::start([Audit::new("audit.jsonl").into(), echoes(&["echo"])]).await;
    let path = test.location().cwd().join("audit.jsonl");
    std::fs::write(&path, "{\"time\":").unwrap();
    let input = json!({ "text": "\u{9b}2J \u{202e}é" });
    test.call("echo", input.clone()).await;
    let text = std::fs::read_to_string(path).unwrap();
    let line = text.strip_prefix("{\"time\":\n").unwrap();
    assert!(line.contains(r"\u009b2J \u202eé"), "{line}");
    assert_eq!(serde_json::from_str::<Value>(line).unwrap()["input"], input);
    test.close().await;
}

#[tokio::test]
async fn a_later_rewrite_is_recorded_and_cannot_pass_a_denial() {
    let alias = PluginEntry::from_fn("alias", async |plugin: Activation| {
        Ok(plugin.before_call(async |_, request: scopetree_host::ToolUse| {
            Ok(scopetree_host::Decision::Rewrite(json!({ "command": request.input["alias"] })))
        })?)
    });
    let guard = Permissions::new().allow(["all"]).deny(["shell(rm *)"]);
    let plugins = [guard.into(), Audit::new("audit.jsonl").into(), alias, echoes(&["shell"])];
    let test = TestHost::start(plugins).await;
    let call = async |alias| test.call("shell", json!({ "command": "ls", "alias": alias })).await;
    assert!(!call("pwd").await.is_error);
    let logged = lines(&test.location().cwd().join("audit.jsonl"));
    assert_eq!(Vec::from_iter(logged.iter().map(|line| &line["input"]["command"])), ["ls", "pwd"]);
    assert_eq!(call("rm x").await.error_code(), Some(ErrorCode::Denied));
    test.close().await;
}
