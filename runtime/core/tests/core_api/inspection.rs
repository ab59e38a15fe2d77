use scopetree::{NodeKind, NodeState, Scope};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_snapshot_shows_names_kinds_states_ages_and_locations() {
    let (line, root) = (line!(), Scope::root("app"));
    let server = root.child("server");
    sleep(1500).await;
    server.fork("line\nbreak", |_| park());
    let cache = root.child("cache");
    cache.defer(|_| park()).unwrap();
    let _finished = root.fork("finished", async |_| Ok(()));
    cache.request_close();
    sleep(20).await;

    let snapshot = root.snapshot();
    let at = |offset| format!("{}:{}", file!(), line + offset);
    let expected = [
        format!("app (scope, open, 1.52s) {}", at(0)),
        format!("├─ server (scope, open, 1.52s) {}", at(1)),
        format!("│  └─ line\\nbreak (fiber, open, 20ms) {}", at(3)),
        format!("└─ cache (scope, closing, 20ms) {}", at(4)),
        format!("   └─ finalizer (finalizer, open, 20ms) {}", at(5)),
    ];
    assert_eq!(snapshot.to_string(), expected.join("\n"));
    let children: Vec<_> = snapshot.children().map(|c| (c.kind(), c.state(), c.age())).collect();
    let (open, closing) = (NodeState::Open, NodeState::Closing);
    assert_eq!(children, [(NodeKind::Scope, open, ms(1520)), (NodeKind::Scope, closing, ms(20))]);
    assert_eq!(cache.path(), "app/cache");
}

#[cfg(feature = "serde")]
#[test]
fn a_snapshot_survives_json_and_bad_json_is_refused() {
    use scopetree::Snapshot;

    let root = Scope::root("app");
    root.child("a").child("b");
    root.child("c");
    for snapshot in [root.snapshot(), root.snapshot().find("a").unwrap()] {
        let read: Snapshot = serde_json::from_value(serde_json::json!(snapshot)).unwrap();
        assert_eq!(read.to_string(), snapshot.to_string());
    }
    let json = serde_json::to_string(&root.snapshot()).unwrap();
    for (from, to, complaint) in [
        ("\"version\":1", "\"version\":2", "version 2"),
        ("\"depth\":2", "\"depth\":18446744073709551615", "one tree"),
        ("\"depth\":2", "\"depth\":0", "one tree"),
    ] {
        let error = serde_json::from_str::<Snapshot>(&json.replace(from, to)).unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
    assert!(serde_json::from_str::<Snapshot>(r#"{"version":1,"nodes":[]}"#).is_err());
}
