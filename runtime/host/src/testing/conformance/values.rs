//! These checks pass on a store that keeps no values.

use std::time::Duration;

use serde_json::json;

use super::{Checked, create, session};
use crate::store::{Retention, SessionRecord, Store, ValueKey, ValueQuery, ValueRecord, Write};

fn key(session: Option<&str>, name: &str) -> ValueKey {
    ValueKey { session: session.map(Into::into), ..ValueKey::new("plugin", name) }
}

fn record(session: Option<&str>, name: &str) -> ValueRecord {
    ValueRecord::new(key(session, name), json!({ "of": session, "name": name }))
}

pub(super) async fn values_are_selected_in_order(store: &dyn Store) -> Checked {
    if !store.keeps_values() {
        return Ok(());
    }
    let names = ["a", "a%", "a/", "a/\0", "a/b", "a/é", "a/\u{10ffff}!", "a0"];
    let of_s = names.map(|name| record(Some("s"), name));
    let others = [record(None, "a"), record(Some("t"), "a"), record(Some("missing"), "a")];
    let foreign = ValueRecord::new(ValueKey::new("other", "a").session(&"s".into()), json!(null));
    let puts = of_s.iter().rev().chain(&others).chain([&foreign]).cloned().map(Write::PutValue);
    let writes: Vec<_> = [create("s"), create("t")].into_iter().chain(puts).collect();
    store.commit(&writes).await?;
    store.commit(&writes).await?;

    let under = |session, name| ValueQuery::Prefix(key(session, name));
    assert_eq!(store.values(&under(Some("s"), "")).await?, of_s);
    assert_eq!(store.values(&under(Some("s"), "a/")).await?, of_s[2..7]);
    assert_eq!(store.values(&under(Some("s"), "a%")).await?, of_s[1..2]);
    assert_eq!(store.values(&under(None, "")).await?, others[..1]);
    assert_eq!(store.values(&ValueQuery::Exact(foreign.key.clone())).await?, [foreign]);
    let everywhere = ValueQuery::InEverySession(key(None, "a"));
    assert_eq!(
        store.values(&everywhere).await?,
        [None, Some("s"), Some("t")].map(|id| record(id, "a"))
    );

    let changed = ValueRecord { value: json!(2), keeps_session: true, ..record(Some("t"), "a") };
    let removals = [None, Some("s"), Some("missing")].map(|id| Write::RemoveValue(key(id, "a")));
    store.commit(&removals).await?;
    store.commit(&[Write::PutValue(changed.clone())]).await?;
    assert_eq!(store.values(&everywhere).await?, [changed]);
    Ok(())
}

pub(super) async fn values_go_with_their_session_or_keep_it(store: &dyn Store) -> Checked {
    if !store.keeps_values() {
        return Ok(());
    }
    let child = SessionRecord { parent: Some("plain".into()), ..session("child") };
    let keeping = |id| ValueRecord { keeps_session: true, ..record(Some(id), "a") };
    let values = [record(None, "a"), keeping("kept"), record(Some("plain"), "a"), keeping("child")];
    store.commit(&[create("kept"), create("plain"), Write::CreateSession(child)]).await?;
    store.commit(&values.clone().map(Write::PutValue)).await?;

    let everywhere = ValueQuery::InEverySession(key(None, "a"));
    store.prune(&Retention::new().sessions(0), 1000).await?;
    assert_eq!(store.values(&everywhere).await?, values[..2]);
    store.prune(&Retention::new().abandoned(Duration::ZERO), 1000).await?;
    assert_eq!(store.values(&everywhere).await?, values[..1]);
    assert_eq!(store.session(&"kept".into()).await?, None);
    Ok(())
}
