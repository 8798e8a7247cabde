CREATE INDEX ON messages (mailbox_id, received DESC, id) WHERE NOT archived;
CREATE INDEX ON messages (lower(sender), id);
CREATE INDEX ON messages USING gin (headers jsonb_path_ops);
