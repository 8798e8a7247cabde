CREATE TABLE tags (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE
);

CREATE TABLE note_tags (
    note_id INTEGER NOT NULL REFERENCES notes (id) ON DELETE CASCADE,
    tag_id INTEGER NOT NULL REFERENCES tags (id) ON DELETE CASCADE,
    PRIMARY KEY (note_id, tag_id)
);

CREATE TEMP TABLE typed_tags AS
WITH RECURSIVE split (note_id, name, rest) AS (
    SELECT id, '', tags || ',' FROM notes
    UNION ALL
    SELECT
        note_id,
        lower(trim(substr(rest, 1, instr(rest, ',') - 1))),
        substr(rest, instr(rest, ',') + 1)
    FROM split
    WHERE rest <> ''
)
SELECT DISTINCT note_id, name FROM split WHERE name <> '';

INSERT INTO tags (name) SELECT DISTINCT name FROM typed_tags;
INSERT INTO note_tags SELECT note_id, tags.id FROM typed_tags JOIN tags USING (name);
DROP TABLE typed_tags;

-- Rebuilding the table instead would cascade into comments.
ALTER TABLE notes DROP COLUMN tags;
