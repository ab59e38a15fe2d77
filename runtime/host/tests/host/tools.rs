//! Typed arguments, and what a handler's trouble looks like to the caller.

use schemars::JsonSchema;
use scopetree_host::testing::TestHost;
use scopetree_host::*;
use serde::Deserialize;
use serde_json::json;

use crate::support::*;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Nap {
    /// How long.
    time: DurationArg,
    mood: Option<String>,
}

fn napper() -> PluginEntry {
    PluginEntry::from_fn("napper", async |plugin: Activation| {
        Ok(plugin.tool(Tool::new("nap", "Naps.", async |_, nap: Nap| {
            match nap.mood.as_deref() {
                Some("cross") => anyhow::bail!("not tired"),
                Some("wild") => panic!("fell out of bed"),
                Some("chatty") => Ok(json!("z".repeat(9 << 20))),
                _ => Ok(json!(std::time::Duration::from(nap.time).as_millis() as u64)),
            }
        }))?)
    })
}

#[tokio::test(start_paused = true)]
async fn the_schema_comes_from_the_struct() {
    let test = TestHost::start([napper()]).await;
    let schema = test.location().tools().await.remove(0).input_schema;
    assert_eq!(
        (&schema["required"], &schema["properties"]["time"]["description"]),
        (&json!(["time"]), &json!("How long."))
    );
    assert_eq!(test.call("nap", json!({ "time": 1.5 })).await.output, json!({ "value": 1500 }));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn trouble_goes_back_as_an_error_that_names_the_cause() {
    let test = TestHost::start([napper()]).await;
    let cases = [
        (json!({}), ErrorCode::InvalidArgument, "missing field `time`"),
        (json!({ "time": "soon" }), ErrorCode::InvalidArgument, "time: \"soon\" is not a duration"),
        (json!({ "time": -1 }), ErrorCode::InvalidArgument, "-1 is not a duration"),
        (json!({ "time": 1, "mod": 1 }), ErrorCode::InvalidArgument, "unknown field `mod`"),
        (json!([1]), ErrorCode::InvalidArgument, "expected a JSON object"),
        (json!({ "time": 1, "mood": "cross" }), ErrorCode::Failed, "not tired"),
        (json!({ "time": 1, "mood": "wild" }), ErrorCode::Failed, "fell out of bed"),
        (
            json!({ "time": 1, "mood": "chatty" }),
            ErrorCode::LimitReached,
            "bytes in a tool's result",
        ),
    ];
    for (input, code, text) in cases {
        let result = test.call("nap", input).await;
        assert!(result.error_code() == Some(code) && message(&result).contains(text), "{result:?}");
    }
    assert!(message(&test.call("napp", no_input()).await).ends_with("did you mean \"nap\"?"));
    test.close().await;
}

#[test]
fn durations_read_as_people_write_them() {
    let good = [
        ("500ms", 500),
        (" 30S ", 30_000),
        ("1h30m", 5_400_000),
        ("2 Days", 172_800_000),
        ("1.5s", 1500),
        ("0", 0),
    ];
    for (text, millis) in good {
        assert_eq!(parse_duration(text).unwrap().as_millis(), millis, "{text}");
    }
    let bad = [
        ("30", "30s"),
        ("-1s", "negative"),
        ("1h ago", "negative"),
        ("1 month", "days"),
        ("", "500ms"),
        ("inf", "500ms"),
    ];
    for (text, hint) in bad {
        assert!(parse_duration(text).unwrap_err().to_string().contains(hint), "{text}");
    }
    assert_eq!("None".parse(), Ok(Ceiling::Unlimited));
}
