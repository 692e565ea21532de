-- An alias that splits its requests has each target here, as [name, version, weight], and its heaviest in its own row.
ALTER TABLE aliases ADD COLUMN split TEXT;

CREATE VIEW alias_targets (alias, name, version, weight) AS
SELECT alias, name, version, 1 FROM aliases WHERE split IS NULL
UNION ALL
SELECT alias, json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]')
FROM aliases, json_each(split);

-- Which of a user's scorers gave a run its scores, and their names in its order.
ALTER TABLE eval_runs ADD COLUMN scoring TEXT;

CREATE TABLE eval_scores (
    run     TEXT NOT NULL,
    model   TEXT NOT NULL,
    example INTEGER NOT NULL,
    scores  TEXT NOT NULL,  -- an object of numbers for each sample
    PRIMARY KEY (run, model, example),
    FOREIGN KEY (run, model, example) REFERENCES eval_results ON DELETE CASCADE
);

-- Replies to one prompt share its row, which is also how they are paired.
CREATE TABLE traffic_prompts (
    digest TEXT PRIMARY KEY,
    kind   TEXT NOT NULL,
    prompt TEXT NOT NULL
);

CREATE TABLE traffic (
    place      INTEGER PRIMARY KEY,
    id         TEXT NOT NULL,
    choice     INTEGER NOT NULL,
    name       TEXT NOT NULL,  -- no foreign key: a reply outlives the version that wrote it
    version    INTEGER,
    digest     TEXT,
    asked      TEXT NOT NULL,  -- the request's `model`
    prompt     TEXT NOT NULL REFERENCES traffic_prompts,
    finish     TEXT NOT NULL,
    score      REAL,
    created_at REAL NOT NULL,
    expires_at REAL NOT NULL,
    reply      TEXT NOT NULL,
    UNIQUE (id, choice)
);
CREATE INDEX traffic_by_name ON traffic (name);
CREATE INDEX traffic_by_alias ON traffic (asked);
CREATE INDEX traffic_by_prompt ON traffic (prompt);
CREATE INDEX traffic_by_expiry ON traffic (expires_at);
CREATE TRIGGER reply_deleted AFTER DELETE ON traffic BEGIN
    DELETE FROM traffic_prompts
    WHERE digest = old.prompt AND NOT EXISTS (SELECT 1 FROM traffic WHERE prompt = old.prompt);
END;
