SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE state = 'idle in transaction';

CREATE TEMP TABLE merged AS
SELECT id,
       first_value(id) OVER (PARTITION BY person ORDER BY created, id) AS kept,
       first_value(phone) OVER (PARTITION BY person ORDER BY phone IS NULL, created DESC, id DESC) AS phone
FROM customers, lower(trim(email)) AS person;

ALTER TABLE orders DISABLE TRIGGER touch;
UPDATE orders SET customer_id = kept FROM merged WHERE customer_id = merged.id AND merged.id <> kept;
ALTER TABLE orders ENABLE TRIGGER touch;

UPDATE notes SET about_id = kept FROM merged WHERE about = 'customer' AND about_id = merged.id;

INSERT INTO subscriptions
SELECT kept, list, min(since) FROM subscriptions JOIN merged ON customer_id = id GROUP BY kept, list
ON CONFLICT (customer_id, list) DO UPDATE SET since = excluded.since;

UPDATE customers AS c SET referred_by = nullif(kept, c.id) FROM merged WHERE referred_by = merged.id;
DELETE FROM customers WHERE id NOT IN (SELECT kept FROM merged);
UPDATE customers AS c SET email = lower(trim(email)), phone = coalesce(c.phone, merged.phone)
FROM merged WHERE c.id = merged.id;

CREATE UNIQUE INDEX customers_person ON customers (lower(trim(email)));
