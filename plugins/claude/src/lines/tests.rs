use futures::executor::block_on;
use futures::{FutureExt, join};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::*;

/// Reads `bytes` as they come through a pipe that holds `chunk` of them, and drops each read that
/// would wait, as `select!` does.
fn read(bytes: &[u8], chunk: usize, limit: usize) -> anyhow::Result<Vec<Line>> {
    let (mut writer, reader) = tokio::io::duplex(chunk);
    let write = async move { drop(writer.write_all(bytes).await) };
    let read = async move {
        let (mut lines, mut all) = (Lines::new(reader, limit), Vec::new());
        loop {
            match lines.next().now_or_never().transpose()? {
                Some(Some(line)) => all.push(line),
                Some(None) => return Ok(all),
                None => tokio::task::yield_now().await,
            }
        }
    };
    block_on(async { join!(write, read).1 })
}

/// Objects that use the protocol's own words in all the wrong places.
fn object() -> impl Strategy<Value = Value> {
    let word = "type|subtype|system|result|assistant|user|message|content|tasks|task_id|state|\
                background_tasks_changed|tool_use|tool_result|is_error|errors|modelUsage|\\PC{0,6}";
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        word.prop_map(Value::from),
        any::<String>().prop_map(Value::from),
    ];
    let value = leaf.prop_recursive(3, 24, 4, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::from),
            btree_map(word, inner, 0..4).prop_map(Value::from_iter),
        ]
    });
    btree_map(word, value, 0..5).prop_map(Value::from_iter)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn messages_survive_any_chunking_and_any_noise_between_them(
        parts in vec((vec(any::<u8>(), 0..40), object()), 0..5),
        chunk in 1..200_usize,
        ending in "\r?\n",
    ) {
        let mut bytes = Vec::new();
        for (noise, object) in &parts {
            bytes.extend(noise.iter().filter(|&&byte| byte != b'{'));
            bytes.extend(format!("\n{object}{ending}").bytes());
        }
        let mut found = Vec::new();
        for line in read(&bytes, chunk, usize::MAX).unwrap() {
            if let Line::Message(message) = line {
                let _never_panics = message.kind();
                found.push(Value::from(message));
            }
        }
        prop_assert_eq!(found, parts.into_iter().map(|(_, object)| object).collect::<Vec<_>>());
    }

    #[test]
    fn a_cut_line_is_never_a_message(object in object(), cut in any::<prop::sample::Index>()) {
        let bytes = object.to_string().into_bytes();
        let lines = read(&bytes[..1 + cut.index(bytes.len() - 1)], 64, usize::MAX).unwrap();
        prop_assert!(matches!(lines[..], [Line::Unreadable(_)]), "{:?}", lines);
    }

    #[test]
    fn the_limit_is_exact(object in object(), chunk in 1..200_usize) {
        let line = format!("{object}\n");
        prop_assert_eq!(read(line.as_bytes(), chunk, line.len() - 1).unwrap().len(), 1);
        prop_assert!(read(line.as_bytes(), chunk, line.len() - 2).is_err());
    }

    #[test]
    fn any_javascript_string_is_read(
        units in vec(prop_oneof![0xD7FE..0xE002_u16, 0x20..0x80_u16], 0..12),
    ) {
        let escaped: String = units.iter().map(|unit| format!("\\u{unit:04x}")).collect();
        let line = format!(r#"{{"text":"\\ud800é{escaped}"}}"#);
        let text = format!("\\ud800é{}", String::from_utf16_lossy(&units));
        prop_assert_eq!(parse(line.as_bytes()), Line::Message(json!({ "text": text }).into()));
    }
}

#[test]
fn a_request_that_is_too_deep_to_read_can_still_be_refused() {
    let nest = "[".repeat(100_000) + &"]".repeat(100_000);
    let line = format!(r#"{{"type":"control_request","request":{nest},"request_id":"r"}}"#);
    let line = parse(line.as_bytes());
    assert!(matches!(line, Line::Unreadable(line) if line.request_id.as_deref() == Some("r")));
}
