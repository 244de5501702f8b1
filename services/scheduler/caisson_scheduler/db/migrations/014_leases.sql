-- When its lifetime was last set. Null stands for its creation.
ALTER TABLE sandboxes ADD COLUMN lifetime_start timestamptz;

-- One row. The clock of leases runs on for five seconds after each tick of an api's and then
-- stops, so no lease runs out while no one could have renewed it.
CREATE TABLE lease_clock (seconds float8 NOT NULL, tick_time timestamptz NOT NULL)
    WITH (fillfactor = 20);
INSERT INTO lease_clock VALUES (0, 'epoch');

CREATE FUNCTION lease_now() RETURNS float8 LANGUAGE sql STABLE AS $$
    SELECT seconds + least(greatest(extract(epoch FROM now() - tick_time), 0), 5) FROM lease_clock
$$;

ALTER TABLE sandboxes
    ADD COLUMN lease_seconds bigint NOT NULL DEFAULT 0,
    ADD COLUMN lease_end float8; -- by `lease_now`
CREATE INDEX sandboxes_leased ON sandboxes (lease_end)
    WHERE lease_end IS NOT NULL AND state <> 'deleted';

ALTER TABLE accounts
    ADD COLUMN default_lifetime_seconds bigint, ADD COLUMN max_lifetime_seconds bigint;
-- It has the columns of `accounts`, in the same order.
ALTER TABLE readings
    ADD COLUMN default_lifetime_seconds bigint, ADD COLUMN max_lifetime_seconds bigint;

-- A link proves itself by its MAC, so one with no row works too.
CREATE TABLE links (
    sandbox_id text REFERENCES sandboxes ON DELETE CASCADE,
    id text,
    position bigint GENERATED ALWAYS AS IDENTITY,
    port integer NOT NULL,
    key_id text NOT NULL,
    expire_time timestamptz NOT NULL,
    revoked boolean NOT NULL,
    PRIMARY KEY (sandbox_id, id)
);
