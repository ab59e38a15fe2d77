//! `session/list`.

use agent_client_protocol::v1::schema::{ListSessionsRequest, ListSessionsResponse, SessionInfo};
use scopetree_host::store::SessionQuery;
use scopetree_host::{Error, Host};

const PAGE: usize = 100;

/// A page of the sessions that have a conversation, the most recently used first.
pub(crate) async fn list(
    host: &Host,
    request: ListSessionsRequest,
) -> Result<ListSessionsResponse, Error> {
    let mut query = SessionQuery::new().with_conversation().newest(PAGE);
    if let Some(cwd) = &request.cwd {
        query = query.cwd(cwd);
    }
    if let Some(cursor) = &request.cursor {
        let place = cursor.split_once(' ').and_then(|(ms, id)| Some((ms.parse().ok()?, id.into())));
        let (used_ms, id) = place.ok_or_else(|| Error::invalid("the cursor is not one of ours"))?;
        query = query.after(used_ms, &id);
    }
    let page = host.sessions(&query).await?;
    let next = page.get(PAGE - 1).map(|last| format!("{} {}", last.used_ms, last.session));
    let describe = |info: scopetree_host::store::SessionInfo| {
        let used = jiff::Timestamp::from_millisecond(info.used_ms.cast_signed()).ok();
        // The client knows its directory by the name that it gave, which may be a link.
        SessionInfo::new(info.session.to_string(), request.cwd.clone().unwrap_or(info.cwd))
            .title(info.title)
            .updated_at(used.map(|time| time.to_string()))
    };
    Ok(ListSessionsResponse::new(page.into_iter().map(describe).collect()).next_cursor(next))
}
