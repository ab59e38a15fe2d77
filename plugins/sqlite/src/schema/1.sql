-- Each `record` is the host's record as JSON. Where a column repeats one of its fields, the
-- column is the one that is kept up to date. Large values come last, so that reading the other
-- columns does not walk their overflow pages.

CREATE TABLE sessions (
    id TEXT NOT NULL UNIQUE,
    -- The top-level session that it is under, or its own id.
    root TEXT NOT NULL,
    owner TEXT,
    used_ms INTEGER NOT NULL,
    record TEXT NOT NULL,
    backend_state TEXT NOT NULL
) STRICT;
CREATE INDEX sessions_by_root ON sessions (root);
CREATE INDEX sessions_by_owner ON sessions (owner, root) WHERE owner IS NOT NULL;
CREATE INDEX sessions_by_use ON sessions (used_ms, id) WHERE id = root;

CREATE TABLE messages (
    session TEXT NOT NULL,
    number INTEGER NOT NULL,
    record TEXT NOT NULL,
    UNIQUE (session, number)
) STRICT;

CREATE TABLE jobs (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    session TEXT NOT NULL,
    -- 'running', then 'unread', then 'heard'.
    phase TEXT NOT NULL,
    -- Until it is heard of, whether it keeps its session from expiring.
    keeps_session INTEGER NOT NULL,
    ended_ms INTEGER NOT NULL,
    file_bytes INTEGER NOT NULL,
    record TEXT NOT NULL
) STRICT;
CREATE INDEX jobs_by_session ON jobs (session);
CREATE INDEX jobs_pending ON jobs (phase, session) WHERE phase <> 'heard';
CREATE INDEX jobs_heard ON jobs (seq, ended_ms) WHERE phase = 'heard';
CREATE INDEX jobs_with_files ON jobs (phase, seq, file_bytes) WHERE file_bytes > 0;

CREATE TABLE wakes (
    id TEXT NOT NULL UNIQUE,
    session TEXT NOT NULL,
    cwd TEXT NOT NULL,
    due_ms INTEGER NOT NULL,
    record TEXT NOT NULL
) STRICT;
CREATE INDEX wakes_by_session ON wakes (session, due_ms);
CREATE INDEX wakes_by_cwd ON wakes (cwd, due_ms);

-- Jobs whose files a host was told to delete. It may have died first, so they are named again.
CREATE TABLE discarded_files (
    job TEXT NOT NULL,
    since_ms INTEGER NOT NULL
) STRICT;
