CREATE TABLE named_values (
    -- Empty for a value of no session.
    session TEXT NOT NULL,
    namespace TEXT NOT NULL,
    name TEXT NOT NULL,
    keeps_session INTEGER NOT NULL,
    value TEXT NOT NULL,
    UNIQUE (session, namespace, name)
) STRICT;
CREATE INDEX values_by_name ON named_values (namespace, name, session);
CREATE INDEX values_keeping_sessions ON named_values (session) WHERE keeps_session;

CREATE INDEX sessions_by_cwd ON sessions (record ->> 'cwd', used_ms, id) WHERE id = root;
