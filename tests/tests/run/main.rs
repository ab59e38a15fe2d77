//! `scopetree run` with scripted models. The binary, its files and its processes are real.
#![cfg(unix)]

mod approvals;
mod ceilings;
mod endings;
mod files;
mod first_day;
mod rebuilds;
mod results;
mod resuming;
mod scripts;
mod sessions;
mod usage;
mod view;

use serde_json::Value;

/// Shell text that waits until the test writes the file `go`.
const GATE: &str = "until [ -e go ]; do sleep 0.01; done";
/// A job that never ends by itself, with a child and a grandchild that has left its session.
const ENDLESS: &str = "sleep 600 & (setsid sleep 600 &); echo > up; wait";

/// A step that calls `shell` with further `arguments`, and names the call `job`.
fn shell_step(command: &str, arguments: &str) -> String {
    let input = format!("{{ command = {}, {arguments} }}", Value::from(command));
    format!("[[step]]\n[[step.call]]\nname = 'job'\ntool = 'shell'\ninput = {input}\n")
}

/// A script that starts `command` in the background, says `early`, and later says how it ended.
fn background(command: &str) -> String {
    shell_step(command, "background = true")
        + "[[step]]\nsay = 'early'\n\
           [[step]]\nafter = ['job']\nsay = 'exit {{job.exit_code}}: {{job.text}}'\n"
}

/// A config that lists these plugins. `audit` writes to `audit.jsonl`.
fn plugins(ids: &[&str]) -> String {
    let entry = |id: &&str| match *id {
        "audit" => "[[plugin]]\nid = 'audit'\npath = 'audit.jsonl'\n".to_owned(),
        id => format!("[[plugin]]\nid = '{id}'\n"),
    };
    ids.iter().map(entry).collect()
}

/// Asserts that `event` has each field of `expected`.
#[track_caller]
fn has(event: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(event.get(key), Some(value), "`{key}` in {event}");
    }
}
