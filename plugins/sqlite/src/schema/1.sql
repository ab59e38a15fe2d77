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

-- A conversation is a chain from its last message back. An index by session would give each
-- session a page of its own to write, so commits would grow dearer as the history grew.
CREATE TABLE conversations (
    session TEXT PRIMARY KEY,
    length INTEGER NOT NULL,
    last_message INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE messages (
    seq INTEGER PRIMARY KEY,
    previous INTEGER,
    record TEXT NOT NULL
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
-- In blocks of 1,024 jobs, so that new ones share a few pages.
CREATE INDEX jobs_by_session ON jobs (seq >> 10, session);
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
