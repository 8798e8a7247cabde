-- These are the queries, as the app prepares them.

-- The first page of a mailbox. The shared ones are huge, and nearly all of their mail is archived.
PREPARE inbox (integer) AS
SELECT id FROM messages WHERE mailbox_id = $1 AND NOT archived ORDER BY received DESC, id LIMIT 20;

-- The latest mail from one sender.
PREPARE by_sender (text) AS
SELECT id FROM messages WHERE lower(sender) = lower($1) ORDER BY id DESC LIMIT 5;

-- A conversation, as in EXECUTE thread('t17').
PREPARE thread (text) AS
SELECT id FROM messages WHERE headers @> jsonb_build_object('thread', $1) ORDER BY received;
