//! Makes the fixtures: with `SCOPETREE_CLAUDE_RECORD_TO` set, tests save what the CLI wrote there.

use std::path::PathBuf;

use scopetree_tests::Sandbox;
use serde_json::Value;

/// Catalogues, statistics and local paths, of which the backend reads nothing.
const LEFT_OUT: &str = "response tools slash_commands terminal_slash_commands agents skills plugins \
    capabilities memory_paths subagent_stats usage tool_use_result tool_result_meta uuid cwd \
    timestamp written_at transcript_path output_file permission_suggestions blocked_path";

fn directory() -> Option<PathBuf> {
    std::env::var_os("SCOPETREE_CLAUDE_RECORD_TO").map(PathBuf::from)
}

/// A script that runs its arguments and keeps their output.
pub(super) fn launcher(sandbox: &Sandbox) -> Option<PathBuf> {
    directory().map(|_| sandbox.write("record.sh", r#""$@" | tee wire.jsonl"#))
}

pub(super) fn save(sandbox: &Sandbox, name: &str) {
    let Some(dir) = directory() else { return };
    let mut fixture = String::new();
    for line in std::fs::read_to_string(sandbox.cwd().join("wire.jsonl")).unwrap().lines() {
        let mut message: Value = line.parse().unwrap();
        if message["type"] != "control_response" {
            scrub(&mut message);
            fixture += &format!("{message}\n");
        }
    }
    std::fs::create_dir_all(&dir).unwrap();
    std::fs::write(dir.join(format!("{name}.jsonl")), fixture).unwrap();
}

fn scrub(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, _| !LEFT_OUT.split(' ').any(|left_out| left_out == name));
            fields.values_mut().for_each(scrub);
        }
        Value::Array(items) => items.iter_mut().for_each(scrub),
        Value::String(text) if text.len() > 80 || text.contains('/') => *text = "<text>".into(),
        _ => {}
    }
}
