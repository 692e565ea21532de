-- One row. The journal beside the files ends in the same pair, which is how an older catalog is noticed.
CREATE TABLE state (
    catalog  TEXT NOT NULL,
    revision INTEGER NOT NULL
);
INSERT INTO state VALUES (lower(hex(randomblob(16))), 0);

-- The only stored files that may be removed, once no row of `files` needs them:
-- those of deleted versions, and those of a registration that has not committed.
CREATE TABLE disposable (
    blob TEXT PRIMARY KEY
);
CREATE TRIGGER file_deleted AFTER DELETE ON files BEGIN
    INSERT OR IGNORE INTO disposable VALUES (old.blob);
END;
CREATE INDEX files_by_blob ON files (blob);
