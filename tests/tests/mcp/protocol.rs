//! What is listed, and what bad input does.

use scopetree_tests::mcp::McpClient;
use serde_json::{Value, json};

use crate::support::{Setup, shell, tool_names};

#[test]
fn serves_the_shell_and_job_tools_but_no_subagent() {
    let setup = Setup::new();
    let mut client = setup.start();
    let names = ["job_input", "job_list", "job_output", "job_stop", "job_wait", "shell"];
    assert_eq!(tool_names(&mut client), names);
    assert_eq!(client.call("subagent", json!({ "prompt": "hi" }))["error"]["code"], "unknown_tool");
}

#[test]
fn descriptions_and_schemas_suit_strict_clients() {
    fn check(schema: &Value) {
        assert!(schema["type"].is_string() || schema["anyOf"].is_array(), "{schema}");
        for keyword in ["$ref", "$defs", "$schema", "oneOf", "allOf", "const", "format"] {
            assert!(schema.get(keyword).is_none(), "{schema}");
        }
        assert!(schema["enum"].as_array().into_iter().flatten().all(Value::is_string), "{schema}");
        schema["anyOf"].as_array().into_iter().flatten().for_each(check);
        schema["properties"].as_object().into_iter().flatten().for_each(|(_, inner)| check(inner));
        schema.get("items").inspect(|inner| check(inner));
    }
    let setup = Setup::new();
    for tool in setup.start().tools() {
        let description = tool["description"].as_str().unwrap();
        assert!(description.len() <= 1024 && description.ends_with('.'), "{description}");
        assert!(tool["inputSchema"]["properties"].is_object());
        check(&tool["inputSchema"]);
    }
}

#[test]
fn refusals_are_tool_errors_that_name_the_value() {
    let setup = Setup::new();
    let mut client = setup.start();
    for (tool, arguments, code, named) in [
        ("job_stop", json!({ "job": "4242" }), "unknown_job", "4242"),
        ("shell", json!({ "command": "true", "cwd": "nowhere" }), "cwd_not_found", "nowhere"),
        ("shell", json!({ "command": "true", "wait": "soon" }), "invalid_argument", "soon"),
        ("shell", json!({ "command": 7 }), "invalid_argument", "command"),
        ("shell", json!({}), "invalid_argument", "command"),
        ("shel", json!({}), "unknown_tool", "shel"),
    ] {
        let error = &client.call(tool, arguments)["error"];
        assert_eq!(error["code"], code, "{error}");
        assert!(error["message"].as_str().unwrap().contains(named), "{error}");
    }
}

#[test]
fn arguments_can_be_left_out_or_null() {
    let setup = Setup::new();
    let mut client = setup.start();
    let call = client.send("tools/call", json!({ "name": "job_list" }));
    assert_eq!(client.finish(call)["jobs"], json!([]));
    assert_eq!(client.call("shell", json!({ "command": "true", "cwd": null }))["exit_code"], 0);
}

#[test]
fn bad_lines_are_survived_before_and_after_the_handshake() {
    let setup = Setup::new();
    let mut client = McpClient::spawn(&mut setup.command());
    let (deep, answer) = ("[".repeat(100_000), br#"{"jsonrpc":"2.0","id":"x","result":{}}"#);
    let lines: [&[u8]; 7] =
        [b"hello", b"", b"\xff\xfe\0", b"{\"id\":", b"[]", deep.as_bytes(), answer];
    lines.iter().for_each(|line| client.send_line(line));
    client.greet();
    lines.iter().for_each(|line| client.send_line(line));
    assert_eq!(client.request("no/such", json!({}))["error"]["code"], -32601);
    for params in [json!({}), json!({ "name": "shell", "arguments": "true" })] {
        assert_eq!(client.request("tools/call", params)["error"]["code"], -32602);
    }
    assert_eq!(shell(&mut client, "echo fine")["text"], "fine\n");
}

#[test]
fn an_oversized_line_is_refused_without_being_kept() {
    let setup = Setup::new();
    let mut client = setup.start();
    let before = client.footprint().peak_kib;
    let start = br#"{"jsonrpc":"2.0","id":"big","method":"tools/call","params":{"name":""#;
    client.send_line([start, &vec![b'x'; 48 << 20][..], br#""}}"#].concat());
    assert_eq!(client.receive(|message| message["id"] == "big")["error"]["code"], -32600);
    assert!(client.footprint().peak_kib - before < 24 << 10);
    let script = format!("#{}\necho fine", "x".repeat(1 << 20));
    assert_eq!(shell(&mut client, &script)["text"], "fine\n");
}

#[test]
fn logs_and_job_output_stay_off_stdout() {
    let setup = Setup::new();
    let mut command = setup.command();
    command.env("SCOPETREE_LOG", "trace").stderr(std::process::Stdio::null());
    let mut client = McpClient::start(&mut command);
    assert_eq!(shell(&mut client, "echo out; echo err >&2")["text"], "out\nerr\n");
    client.request("ping", json!({}));
    assert_eq!(client.unclaimed(), Vec::<Value>::new());
}

#[test]
fn a_config_change_rebuilds_the_plugins_under_a_running_wait() {
    let setup = Setup::new();
    let mut client = setup.start();
    let job = setup.start_gated(&mut client, "echo done");
    let wait = client.begin("job_wait", json!({ "jobs": [job] }));
    client.call("job_list", json!({}));

    setup.configure(
        "[[plugin]]\nid = \"audit\"\npath = \"audit.jsonl\"\n[[plugin]]\nid = \"shell\"\n",
    );
    client.receive(|message| message["method"] == "notifications/tools/list_changed");
    assert_eq!(tool_names(&mut client), ["shell"]);
    setup.open_gate();
    assert_eq!(client.finish(wait)["jobs"][0]["text"], "done\n");
    assert_eq!(shell(&mut client, "true")["notices"], json!([]));
}

#[test]
fn descriptions_promise_no_wake_up_and_say_which_tools_only_read() {
    for tool in Setup::new().start().tools() {
        let name = tool["name"].as_str().unwrap();
        assert!(!tool.to_string().contains("notice"), "{tool}");
        let only_reads = ["job_list", "job_output", "job_wait"].contains(&name);
        assert_eq!(tool["annotations"]["readOnlyHint"] == true, only_reads, "{name}");
        assert_eq!(tool["_meta"]["anthropic/alwaysLoad"], true);
        let says = |words| tool["description"].as_str().unwrap().contains(words);
        assert!(name != "shell" || (says("Call job_wait") && says("run concurrently")));
    }
}

#[test]
fn a_request_that_cannot_be_read_is_refused_under_its_id() {
    let setup = Setup::new();
    let mut client = setup.start();
    let before = client.footprint().peak_kib;
    let many = format!("[{}0]", r#"{"a":1},"#.repeat(800_000));
    let deep = "[".repeat(500) + &"]".repeat(500);
    let values = [br#""\ud83d""#, &b"\"\xff\""[..], b"1e999", deep.as_bytes(), many.as_bytes()];
    for (id, value) in (100..).zip(values) {
        let start = br#"{"jsonrpc":"2.0","method":"tools/call","params":{"name":"shell","arguments":{"command":"#;
        client.send_line([start, value, format!(r#"}}}},"id":{id}}}"#).as_bytes()].concat());
        let error = &client.receive(|message| message["id"] == id)["error"];
        assert!(error["message"].as_str().unwrap().contains("cannot be read"), "{error}");
    }
    assert!(client.footprint().peak_kib - before < 64 << 10);
    assert_eq!(shell(&mut client, "echo fine")["text"], "fine\n");
}
