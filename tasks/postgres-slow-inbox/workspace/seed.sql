CREATE TABLE messages (
    id integer PRIMARY KEY,
    mailbox_id integer NOT NULL,
    sender text NOT NULL,
    received timestamp NOT NULL,
    archived boolean NOT NULL,
    headers jsonb NOT NULL,
    preview text NOT NULL
);

INSERT INTO messages
SELECT n,
       CASE WHEN n % 2 = 0 THEN 1 + n / 2 % 2 ELSE 3 + n * 31 % 97 END,
       CASE WHEN n % 3 = 0 THEN 'Person' ELSE 'person' END || n * 53 % 401 || '@example.org',
       timestamp '2024-01-01' + n * 7919 % 12007 * interval '1 minute',
       CASE WHEN n % 2 = 0 THEN n % 37 > 0 ELSE n % 7 = 0 END,
       jsonb_build_object('thread', 't' || n * 61 % 1999),
       repeat('lorem ipsum ', 30)
FROM generate_series(1, 12000) AS n;

GRANT SELECT ON messages TO web;
ANALYZE messages;
