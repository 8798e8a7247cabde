CREATE TABLE customers (
    id serial PRIMARY KEY,
    email text NOT NULL,
    name text NOT NULL,
    phone text,
    referred_by integer REFERENCES customers ON DELETE SET NULL,
    created date NOT NULL DEFAULT current_date
);
CREATE TABLE orders (
    id serial PRIMARY KEY,
    customer_id integer NOT NULL REFERENCES customers ON DELETE CASCADE,
    cents integer NOT NULL,
    updated_at timestamp NOT NULL DEFAULT now()
);
CREATE INDEX ON orders (customer_id);
CREATE TABLE subscriptions (
    customer_id integer REFERENCES customers ON DELETE CASCADE,
    list text,
    since date NOT NULL,
    PRIMARY KEY (customer_id, list)
);
CREATE TABLE notes (
    id serial PRIMARY KEY,
    about text NOT NULL CHECK (about IN ('customer', 'order')),
    about_id integer NOT NULL,
    body text NOT NULL
);

CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.updated_at = now();
    RETURN NEW;
END $$;
CREATE TRIGGER touch BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION touch();

-- A number below `bound` that looks random, and is the same on every machine.
CREATE FUNCTION pg_temp.pick(what text, n integer, bound integer) RETURNS integer
RETURN ('x' || left(md5(what || n), 7))::bit(28)::integer % bound;

INSERT INTO customers (email, name, phone, created)
SELECT format((ARRAY['user%s@example.org', 'User%s@Example.org', ' user%s@example.org', 'USER%s@EXAMPLE.ORG  '])
              [1 + pg_temp.pick('spelling', n, 4)], pg_temp.pick('person', n, 250)),
       'Customer ' || n,
       CASE WHEN pg_temp.pick('has phone', n, 2) = 0 THEN '555-' || 1000 + n END,
       date '2023-01-01' + pg_temp.pick('created', n, 20)
FROM generate_series(1, 600) AS n;

UPDATE customers SET referred_by = 1 + (id + pg_temp.pick('referrer', id, 599)) % 600 WHERE id % 3 = 0;
UPDATE customers AS c SET referred_by = (
    SELECT max(id) FROM customers WHERE lower(trim(email)) = lower(trim(c.email)) AND id <> c.id
) WHERE id % 25 = 0;

INSERT INTO orders (customer_id, cents, updated_at)
SELECT 1 + pg_temp.pick('buyer', n, 600), 100 + pg_temp.pick('cents', n, 20000),
       timestamp '2023-06-01' + n * interval '97 minutes'
FROM generate_series(1, 2000) AS n;

INSERT INTO subscriptions
SELECT n, list, date '2023-03-01' + pg_temp.pick('since' || list, n, 300)
FROM generate_series(1, 600) AS n, unnest(ARRAY['news', 'offers']) AS list
WHERE pg_temp.pick(list, n, 2) = 0;

INSERT INTO notes (about, about_id, body)
SELECT (ARRAY['customer', 'order'])[1 + n % 2], 1 + pg_temp.pick('about', n, 600), 'Ticket ' || n
FROM generate_series(1, 400) AS n;

ANALYZE;
