//! MCP servers as plugins. The server is `scopetree mcp` itself, or a shell script that misbehaves.

use scopetree_tests::mcp::McpClient;
use serde_json::{Value, json};

use crate::support::{Setup, is_gone, shell, tool_names, until};

pub(crate) const SHELL: &str = "[[plugin]]\nid = 'shell'\n";
/// Answers the handshake and lists the tool `poke`.
pub(crate) const GREETING: &str = r#"
    answer() { read -r line; id=${line#*\"id\":}; echo "{\"jsonrpc\":\"2.0\",\"id\":${id%%,*},\"result\":$1}"; }
    answer '{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"x","version":"1"}}'
    read -r initialized
    answer '{"tools":[{"name":"poke","inputSchema":{}}]}'
"#;

pub(crate) fn entry(name: &str, command: impl Into<Value>, args: Value, extra: &str) -> String {
    let command = command.into();
    format!(
        "[[plugin]]\nid = 'mcp'\nname = '{name}'\ncommand = {command}\nargs = {args}\n{extra}\n"
    )
}

fn ourselves(setup: &Setup, name: &str, extra: &str) -> String {
    let config = setup.sandbox.write("inner.toml", "");
    let args = json!(["mcp", "--config", config, "--state", format!("state-{name}")]);
    entry(name, setup.sandbox.binary().to_str(), args, extra)
}

pub(crate) fn script(script: &str, extra: &str) -> String {
    entry("bad", "sh", json!(["-c", script]), extra)
}

fn run(client: &mut McpClient, server: &str, command: &str) -> Value {
    client.call(&format!("{server}__shell"), json!({ "command": command }))
}

#[test]
fn several_servers_offer_their_tools_results_and_refusals() {
    let setup = Setup::new();
    let only_shell = "tools = ['shell']\nenv = { WHO = 'größe' }";
    setup.configure(&[ourselves(&setup, "a", ""), ourselves(&setup, "b", only_shell)].concat());
    let mut client = setup.start();
    let names = tool_names(&mut client);
    assert_eq!(names[5..], ["a__shell", "b__shell"]);
    assert_eq!(run(&mut client, "a", "echo a$WHO")["text"], "a\n");
    assert_eq!(run(&mut client, "b", "echo b$WHO")["text"], "bgröße\n");
    assert_eq!(client.call("a__job_stop", json!({ "job": "x" }))["error"]["code"], "unknown_job");
    drop(client);
    assert_eq!(setup.stderr(), "");
}

#[test]
fn a_server_inherits_no_key_unless_its_entry_passes_it() {
    let setup = Setup::new();
    setup.configure(&script(&format!("env >env; {GREETING} cat"), "pass_env = ['OPENAI_API_KEY']"));
    let keys =
        ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "NEXT_YEARS_TOKEN"].map(|key| (key, "dummy"));
    let mut client = McpClient::start(setup.command().envs(keys));
    assert_eq!(tool_names(&mut client), ["bad__poke"]);
    let seen = std::fs::read_to_string(setup.sandbox.cwd().join("env")).unwrap();
    let passed: Vec<_> = seen.lines().filter(|line| line.ends_with("=dummy")).collect();
    assert_eq!(passed, ["OPENAI_API_KEY=dummy"]);
}

#[test]
fn its_tools_are_behind_permissions() {
    let setup = Setup::new();
    let deny = "[[plugin]]\nid = 'permissions'\ndeny = ['inner__*']\n";
    setup.configure(&(ourselves(&setup, "inner", "") + deny));
    assert_eq!(run(&mut setup.start(), "inner", "touch ran")["error"]["code"], "denied");
    assert!(!setup.sandbox.cwd().join("ran").exists());
}

#[test]
fn a_cancellation_is_passed_on() {
    let setup = Setup::new();
    setup.configure(&ourselves(&setup, "inner", ""));
    let mut client = setup.start();
    let (call, pid) = setup.begin_sleeper(&mut client, "inner__shell", false);
    client.cancel(call);
    until("the command to end", || is_gone(pid));
    assert_eq!(run(&mut client, "inner", "echo alive")["text"], "alive\n");
}

#[test]
fn editing_the_entry_restarts_it_and_leaves_nothing() {
    let setup = Setup::new();
    let server =
        format!("setsid sleep 300 & echo $! >$WHO-child; echo $$ >$WHO; {GREETING} exec sleep 300");
    setup.configure(&script(&server, "env = { WHO = 'old' }"));
    let mut client = setup.start();
    let old = [setup.pid_in("old"), setup.pid_in("old-child")];
    setup.configure(&script(&server, "env = { WHO = 'new' }"));
    let new = [setup.pid_in("new"), setup.pid_in("new-child")];
    assert_eq!((old.map(is_gone), new.map(is_gone)), ([true; 2], [false; 2]));
    assert_eq!(tool_names(&mut client), ["bad__poke"]);
    drop(client);
    assert_eq!(new.map(is_gone), [true; 2]);
}

#[test]
fn a_server_that_does_not_start_is_named_and_later_plugins_run() {
    let hang = "echo $$ >pid; exec sleep 300";
    let refuse = r#"read -r line; id=${line#*\"id\":}
        echo '{"jsonrpc":"2.0","id":'${id%%,*}',"error":{"code":-32602,"message":"too old"}}'; cat"#;
    for (entry, expected) in [
        (entry("bad", "no-such-server", json!([]), ""), "cannot start no-such-server"),
        (
            script("echo no token >&2; exit 3", ""),
            r#"(exit status: 3); its stderr ends: "no token""#,
        ),
        (script(refuse, ""), "too old"),
        (script("cat", "watch = ['missing.py']"), "cannot watch"),
        (script(hang, "start_timeout = '200ms'"), "did not list its tools within 200ms"),
        (script("exec yes", "start_timeout = '200ms'"), "did not list its tools within 200ms"),
        (script(&format!("{GREETING} cat"), "tools = ['pok']"), r#"did you mean "poke"?"#),
    ] {
        let setup = Setup::new();
        setup.configure(&(entry + SHELL));
        let mut client = setup.start();
        assert_eq!(tool_names(&mut client), ["shell"]);
        assert_eq!(shell(&mut client, "! kill -0 $(cat pid)")["exit_code"], 0);
        until(expected, || setup.stderr().contains(expected));
        assert!(setup.stderr().contains(r#"the MCP server "bad""#));
    }
}

/// The error of a call to a server that runs `then` once it has read that call.
fn poke(then: &str, extra: &str) -> (Setup, McpClient, String) {
    let setup = Setup::new();
    setup.configure(&script(&format!("{GREETING} read -r call; {then}"), extra));
    let mut client = setup.start();
    let message =
        client.call("bad__poke", json!({}))["error"]["message"].as_str().unwrap().to_owned();
    (setup, client, message)
}

#[test]
fn a_server_that_floods_stderr_and_dies_fails_its_calls_and_leaves_nothing() {
    let dies = "sleep 300 & echo $! >pid; seq 1000000 >&2; echo last words >&2; exit 7";
    let (setup, _client, message) = poke(dies, "");
    assert!(
        message.contains("has exited (exit status: 7)") && message.ends_with("last words\""),
        "{message}"
    );
    assert!(message.len() < 4096);
    until("its child to end", || is_gone(setup.pid_in("pid")));
}

#[test]
fn a_call_that_hangs_is_cancelled() {
    let record =
        "case $call in *cancelled*) ;; *) read -r call;; esac; echo $call >told; echo $$ >pid; cat";
    let (setup, _client, message) = poke(record, "call_timeout = '100ms'");
    assert!(message.contains("no answer or progress for 100ms"), "{message}");
    setup.pid_in("pid");
    let told = std::fs::read_to_string(setup.sandbox.cwd().join("told")).unwrap();
    assert!(told.contains("notifications/cancelled"), "{told}");
}

#[test]
fn a_bad_entry_is_refused_with_its_line() {
    let twice = script("true", "").repeat(2);
    let web = |keys| format!("[[plugin]]\nid = 'mcp'\nname = 'web'\n{keys}");
    for (config, expected) in [
        (entry("no spaces", "true", json!([]), ""), "no spaces"),
        (script("true", "arg = []"), "args"),
        (script("true", "url = 'http://localhost'"), "not both"),
        (script("true", "token_env = 'TOKEN'"), "need a `url`"),
        ("[[plugin]]\nid = 'mcp'\nname = 'bad'".into(), "`command` or its `url`"),
        (web("url = 'localhost:80'"), "http://"),
        (web("url = 'http://me:hunter2@localhost'"), "no credentials"),
        (web("url = 'http://localhost'\ntoken_env = 'hunter2'"), "not the token"),
        (twice, "`mcp:bad` is listed twice"),
    ] {
        let setup = Setup::new();
        setup.configure(&config);
        assert_eq!(McpClient::spawn(&mut setup.command()).wait().code(), Some(2));
        let stderr = setup.stderr();
        assert!(stderr.contains(expected) && stderr.contains("config.toml:"), "{stderr}");
        assert!(!stderr.contains("hunter2"), "{stderr}");
    }
}

#[test]
fn a_result_that_cannot_be_read_fails_its_call_at_once() {
    let setup = Setup::new();
    let results = r#"
        answer '{"content":[],"structuredContent":{"n":1e999}}'
        answer "{\"content\":[],\"structuredContent\":{\"n\":[$(seq -s , 300000)]}}"
        read -r end
    "#;
    setup.configure(&script(&[GREETING, results].concat(), ""));
    let mut client = setup.start();
    for cause in ["out of range", "JSON values"] {
        let error = &client.call("bad__poke", json!({}))["error"];
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
}
