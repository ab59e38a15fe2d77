//! The table of values.

use anyhow::bail;
use rusqlite::{Connection, Row};
use scopetree_host::store::{ValueKey, ValueQuery, ValueRecord};

use crate::read::{decode, rows};
use crate::write::run;

fn columns(key: &ValueKey) -> (&str, &str, &str) {
    (key.session.as_deref().unwrap_or_default(), &key.namespace, &key.name)
}

pub(crate) fn put(db: &Connection, record: &ValueRecord) -> anyhow::Result<usize> {
    let (session, namespace, name) = columns(&record.key);
    let value = serde_json::to_string(&record.value)?;
    let sql = "INSERT OR FAIL INTO named_values SELECT ?1, ?2, ?3, ?4, ?5
        WHERE ?1 = '' OR EXISTS (SELECT 1 FROM sessions WHERE id = ?1)
        ON CONFLICT DO UPDATE SET keeps_session = ?4, value = ?5";
    run(db, sql, (session, namespace, name, record.keeps_session, value))
}

pub(crate) fn remove(db: &Connection, key: &ValueKey) -> anyhow::Result<usize> {
    let sql = "DELETE FROM named_values WHERE session = ?1 AND namespace = ?2 AND name = ?3";
    run(db, sql, columns(key))
}

pub(crate) fn select(db: &Connection, query: &ValueQuery) -> anyhow::Result<Vec<ValueRecord>> {
    let (key, source) = match query {
        ValueQuery::Exact(key) => (key, "WHERE session = ?1 AND namespace = ?2 AND name = ?3"),
        // No UTF-8 has the byte FF, so this range is exactly the names with that prefix.
        ValueQuery::Prefix(key) => (
            key,
            "WHERE session = ?1 AND namespace = ?2 AND name >= ?3 AND name < ?3 || x'FF'
             ORDER BY name",
        ),
        ValueQuery::InEverySession(key) => {
            (key, "INDEXED BY values_by_name WHERE namespace = ?2 AND name = ?3 ORDER BY session")
        }
        other => bail!("this version of scopetree-sqlite does not know the query {other:?}"),
    };
    let sql =
        format!("SELECT session, namespace, name, keeps_session, value FROM named_values {source}");
    rows(db, &sql, columns(key), record)
}

fn record(row: &Row<'_>) -> anyhow::Result<ValueRecord> {
    let (session, namespace, name, keeps_session) =
        <(String, String, String, bool)>::try_from(row)?;
    let mut record = ValueRecord::new(ValueKey::new(namespace, name), decode(row, 4)?);
    record.key.session = (!session.is_empty()).then(|| session.into());
    record.keeps_session = keeps_session;
    Ok(record)
}
