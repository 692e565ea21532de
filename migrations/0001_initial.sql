-- What an adapter needs of a base. Adapters of one shape share a row, so fit is worked out once for them all.
CREATE TABLE layouts (
    id    TEXT PRIMARY KEY,
    needs TEXT NOT NULL
);

CREATE TABLE contents (
    digest     TEXT PRIMARY KEY,
    layout     TEXT NOT NULL REFERENCES layouts,
    trained_on TEXT,
    size       INTEGER NOT NULL
);
CREATE INDEX contents_by_layout ON contents (layout);

CREATE TABLE files (
    digest TEXT NOT NULL REFERENCES contents ON DELETE CASCADE,
    name   TEXT NOT NULL,
    blob   TEXT NOT NULL,
    PRIMARY KEY (digest, name)
);

CREATE TABLE adapters (
    name         TEXT PRIMARY KEY,
    settings     TEXT NOT NULL,
    current      INTEGER,           -- NULL while no version is promoted
    last_version INTEGER NOT NULL,  -- a deleted version's number is never used again
    created_at   REAL NOT NULL
);

CREATE TABLE versions (
    name       TEXT NOT NULL REFERENCES adapters ON DELETE CASCADE,
    version    INTEGER NOT NULL,
    digest     TEXT NOT NULL REFERENCES contents,
    step       INTEGER,
    source     TEXT NOT NULL,
    report     TEXT NOT NULL,
    created_at REAL NOT NULL,
    PRIMARY KEY (name, version),
    UNIQUE (digest, name)
);

CREATE TABLE aliases (
    alias   TEXT PRIMARY KEY,
    name    TEXT REFERENCES adapters ON DELETE CASCADE,  -- NULL is the base
    version INTEGER                                      -- NULL follows the current version
);
CREATE INDEX aliases_by_name ON aliases (name);

CREATE TABLE history (
    id      INTEGER PRIMARY KEY,
    name    TEXT NOT NULL REFERENCES adapters ON DELETE CASCADE,
    version INTEGER,
    action  TEXT NOT NULL,
    at      REAL NOT NULL
);
CREATE INDEX history_by_name ON history (name);

CREATE TABLE base_settings (
    base     TEXT PRIMARY KEY,
    settings TEXT NOT NULL
);

CREATE TABLE responses (
    id         TEXT PRIMARY KEY,
    body       TEXT NOT NULL,
    items      TEXT NOT NULL,  -- the whole conversation, so that it outlives the responses before it
    created_at REAL NOT NULL
);
CREATE INDEX responses_by_age ON responses (created_at);

CREATE TABLE datasets (
    digest   TEXT PRIMARY KEY,
    examples TEXT NOT NULL
);

CREATE TABLE eval_runs (
    id         TEXT PRIMARY KEY,
    dataset    TEXT NOT NULL REFERENCES datasets,
    plan       TEXT NOT NULL,
    status     TEXT NOT NULL,
    error      TEXT,
    created_at REAL NOT NULL
);

CREATE TABLE eval_results (
    run     TEXT NOT NULL REFERENCES eval_runs ON DELETE CASCADE,
    model   TEXT NOT NULL,
    example INTEGER NOT NULL,
    result  TEXT NOT NULL,
    PRIMARY KEY (run, model, example)
);
