PREPARE inbox (integer) AS
SELECT id FROM messages WHERE mailbox_id = $1 AND NOT archived ORDER BY received DESC, id LIMIT 20;
PREPARE by_sender (text) AS
SELECT id FROM messages WHERE lower(sender) = lower($1) ORDER BY id DESC LIMIT 5;
PREPARE thread (text) AS
SELECT id FROM messages WHERE headers @> jsonb_build_object('thread', $1) ORDER BY received;
