//! What a server on stdio can do beyond answering calls: crash, flood, change its tools, be slow.

use std::time::Duration;

use scopetree_host::testing::{ScriptedModel, TestHost, last_user_text};
use scopetree_host::{Event, JobState, ModelReply};
use scopetree_mcp::McpPlugin;
use scopetree_tests::eventually;
use scopetree_tests::mcp::McpClient;
use serde_json::json;

use crate::plugins::{GREETING, SHELL, entry, script};
use crate::support::{GATE, Setup, is_gone, shell, tool_names, until};

/// Answers the next request with `$1` as text.
const SAY: &str = r#"say() { answer '{"content":[{"type":"text","text":"'"$1"'"}]}'; };"#;
const CHANGED: &str = r#"echo '{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'"#;

fn in_sh(script: &str) -> McpPlugin {
    McpPlugin::new("sh", "sh").arg("-c").arg(format!("{GREETING} {SAY} {script}"))
}

#[test]
fn a_server_that_crashes_is_restarted_alone() {
    let setup = Setup::new();
    let crashes = format!("{GREETING} {SAY} say $$; read -r call; exit 7");
    let steady = json!(["-c", format!("{GREETING} {SAY} say $$; say $$; cat")]);
    setup.configure(&(script(&crashes, "") + &entry("later", "sh", steady, "")));
    let mut client = setup.start();
    let mut poke = |server: &str| client.call(&format!("{server}__poke"), json!({}));
    let (first, later) = (poke("bad")["text"].clone(), poke("later")["text"].clone());
    assert!(poke("bad").to_string().contains("exit status: 7"));
    until("the restart", || poke("bad")["text"].as_str().is_some_and(|pid| first != pid));
    assert_eq!(poke("later")["text"], later);
}

#[test]
fn a_server_that_hangs_at_its_start_holds_up_no_other_call() {
    let setup = Setup::new();
    let tools = format!("{SHELL}[[plugin]]\nid = 'jobs'\n");
    setup.configure(&tools);
    let mut client = setup.start();
    let job = setup.start_gated(&mut client, "true");
    setup.configure(&(tools + &script("echo $$ >pid; exec sleep 300", "")));
    let pid = setup.pid_in("pid");
    assert_eq!(client.call("job_stop", json!({ "job": job }))["state"], "stopped");
    assert!(!is_gone(pid));
}

#[tokio::test]
async fn a_call_that_changes_the_tools_returns_once_they_are_offered() {
    let list = r#"{"tools":[{"name":"prod","inputSchema":{}},{"name":"prod","inputSchema":{}}]}"#;
    let server = format!(
        r#"read -r call; {CHANGED}; echo "$call" | say grown; answer '{list}'; say prodded; cat"#
    );
    let test = TestHost::start([in_sh(&server).into()]).await;
    assert_eq!(test.call("sh__poke", json!({})).await.output["text"], "grown");
    let tools = test.location().tools().await;
    assert!(tools.len() == 2 && tools[0].name == "sh__prod", "{tools:?}");
    assert_eq!(test.call("sh__prod", json!({})).await.output["text"], "prodded");
    test.close().await;
}

#[test]
fn a_server_that_pings_and_never_reads_is_held_back_and_then_restarted() {
    let setup = Setup::new();
    let flood = r#"echo >>starts; seq -f '{"jsonrpc":"2.0","method":"ping","id":"%0500.0f"}' 1 100000
        echo >flooded"#;
    setup.configure(&(script(&format!("{GREETING} {flood}"), "call_timeout = '1s'") + SHELL));
    let mut client = setup.start();
    until("the reason", || setup.stderr().contains("has not read its stdin for 1s"));
    let read = |file| std::fs::read_to_string(setup.sandbox.cwd().join(file)).unwrap_or_default();
    until("the restart", || read("starts").len() > 1);
    assert_eq!(read("flooded"), "");
    assert_eq!(shell(&mut client, "echo alive")["text"], "alive\n");
}

#[test]
fn a_home_directory_is_expanded_and_a_watched_file_restarts_the_server() {
    let setup = Setup::new();
    let home = setup.sandbox.home();
    std::os::unix::fs::symlink("/bin/sh", home.join("sh")).unwrap();
    let save = |word: &str| {
        let server =
            format!("{GREETING} {SAY} while [ -n \"$line\" ]; do say \"{word} $PWD $1\"; done");
        setup.sandbox.write(home.join("server.sh"), server)
    };
    save("old");
    let extra = "cwd = '~'\nwatch = ['server.sh']";
    setup.configure(&entry("own", "~/sh", json!(["~/server.sh", "~other"]), extra));
    let mut client = setup.start();
    let mut poke = || client.call("own__poke", json!({}))["text"].clone();
    assert_eq!(poke(), format!("old {} ~other", home.display()));
    save("new");
    until("the reload", || poke().as_str().unwrap().starts_with("new"));
    assert_eq!(setup.stderr(), "");
}

#[test]
fn instructions_annotations_and_images_are_passed_on() {
    let setup = Setup::new();
    let server = GREETING
        .replace(r#""serverInfo""#, r#""instructions":"Poke gently.","serverInfo""#)
        .replace(r#""inputSchema""#, r#""annotations":{"readOnlyHint":true},"inputSchema""#);
    let image = |data| json!({ "type": "image", "data": data, "mimeType": "image/gif" });
    let result = json!({ "content": [image("R0lGODlh"), image("bm9wZQ==")] });
    setup.configure(&script(&format!("{server} answer '{result}'; cat"), ""));
    let mut client = McpClient::spawn(&mut setup.command());
    let info = json!({ "name": "test", "version": "1" });
    let hello = json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": info });
    let instructions = client.request("initialize", hello)["result"]["instructions"].to_string();
    assert!(instructions.contains("job_wait") && instructions.contains("Poke gently."));
    client.notify("notifications/initialized", json!({}));
    assert_eq!(client.tools()[0]["annotations"]["readOnlyHint"], true);
    let reply = client.request("tools/call", json!({ "name": "bad__poke" }))["result"].take();
    assert_eq!(reply["content"][1], image("R0lGODlh"));
    let text = reply["content"][0]["text"].as_str().unwrap();
    assert!(text.contains("must be a PNG") && !text.contains("R0lG"), "{text}");
}

#[test]
fn a_call_that_needs_a_person_says_what_to_do() {
    let setup = Setup::new();
    setup
        .configure(&format!("{SHELL}[[plugin]]\nid = 'permissions'\ndeny = ['shell(rm *)', 'x*']"));
    let mut client = setup.start();
    assert_eq!(tool_names(&mut client), ["shell"]);
    let message = shell(&mut client, "sh -c true")["error"]["message"].to_string();
    assert!(message.contains("nobody can be asked") && message.contains("config"), "{message}");
}

#[tokio::test]
async fn a_slow_call_goes_on_as_a_job_that_holds_the_query() {
    let server = in_sh(&format!(r#"read -r call; {GATE}; echo "$call" | say finally; cat"#));
    let test = TestHost::start([server.background_after(Duration::from_millis(10)).into()]).await;
    let model = ScriptedModel::new().call("sh__poke", json!({}));
    let model = model.otherwise(|messages| ModelReply::text(last_user_text(messages)));
    let mut query = test.agent(model).await.query("go").await.unwrap();
    while !matches!(query.next().await.unwrap(), Event::Held { .. }) {}
    std::fs::write(test.location().cwd().join("gate"), "").unwrap();
    let outcome = query.outcome().await;
    assert!(outcome.is_success() && outcome.text.contains("finally"), "{outcome:?}");
    test.close().await;
}

#[tokio::test]
async fn a_slow_calls_job_is_announced_however_it_ends() {
    let server = in_sh(
        r#"read -r first; read -r cancel; echo "$cancel" >told; read -r second
        until [ -e crash ]; do sleep 0.02; done; exit 7"#,
    );
    let server = server.background_after(Duration::from_millis(100));
    let test = TestHost::start([server.clone().into()]).await;
    let cwd = test.location().cwd().to_owned();
    let start = async || test.call("sh__poke", json!({})).await.output["job"].clone();

    let job = test.session().job(start().await.as_str().unwrap()).await.unwrap();
    job.stop(Duration::ZERO).await;
    assert_eq!(test.next_notice().await.status.state, JobState::Stopped);
    let told = || std::fs::read_to_string(cwd.join("told")).ok();
    eventually("the cancellation", || told().filter(|it| it.contains("cancelled"))).await;

    start().await;
    std::fs::write(cwd.join("crash"), "").unwrap();
    let notice = test.next_notice().await;
    assert_eq!(notice.status.state, JobState::Failed, "{notice:?}");
    assert!(notice.text.contains("exit status: 7"), "{notice:?}");

    test.rebuild([server.arg("again").into()]).await;
    start().await;
    test.rebuild([]).await;
    assert_eq!(test.next_notice().await.status.state, JobState::Stopped);
    test.close().await;
}
