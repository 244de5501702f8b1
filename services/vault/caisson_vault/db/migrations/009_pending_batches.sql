-- Grants and uses of secrets commit their records here, and take no lock that all of them share.
-- A vault then moves them to the chain, in the order of `position`.
CREATE TABLE audit_pending (
    position bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    writer uuid NOT NULL,
    number bigint NOT NULL,
    body bytea NOT NULL,
    seal bytea NOT NULL
) WITH (vacuum_truncate = false);
ALTER TABLE audit_pending ALTER body SET STORAGE EXTERNAL;

-- The number of each writer's last batch that is in the chain, and the head that it was put under.
CREATE TABLE audit_writers (
    writer uuid PRIMARY KEY,
    number bigint NOT NULL,
    sequence bigint NOT NULL,
    link bytea NOT NULL,
    seal bytea NOT NULL
) WITH (fillfactor = 50);

-- The head's `version` rises with each change to secrets or limits. Release 0.1.0 moves the head
-- for its changes instead, and so leaves `sequence` ahead of `versioned_sequence`.
ALTER TABLE audit_ends
    ADD COLUMN version bigint NOT NULL DEFAULT 0,
    ADD COLUMN versioned_sequence bigint NOT NULL DEFAULT 0;

-- Whether the version is still the one expected. If so, it stays until the transaction ends.
CREATE FUNCTION hold_version(expected bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtext('vault version'));
    -- Only 0.1.0 locks the head FOR UPDATE, which alone conflicts with this. It trusts its memory
    -- while the head is where it left it, so nothing may be written until the head has moved on.
    PERFORM FROM audit_ends WHERE name = 'head' FOR KEY SHARE;
    RETURN EXISTS (
        SELECT FROM audit_ends
        WHERE name = 'head' AND version = expected AND sequence = versioned_sequence);
END $$;

-- A batch with no records is left out.
CREATE FUNCTION add_batch(uuid, bigint, bytea, bytea) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO audit_pending (writer, number, body, seal) SELECT $1, $2, $3, $4 WHERE $3 <> '';
    RETURN true;
END $$;

-- Commits what its argument did without waiting for the disk, so that its locks are free sooner.
-- Then waits all the same: a row lock is logged, so the second commit is flushed, and all before it.
CREATE PROCEDURE unlock_then_sync(INOUT done boolean) LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    COMMIT;
    IF done THEN
        PERFORM FROM audit_ends WHERE name = 'head' FOR KEY SHARE;
    END IF;
END $$;

-- The functions below do all or, if they return false, nothing. A grant's revision is its row's
-- xmin, or null where there is no grant.

CREATE FUNCTION put_grant(
    id text, revision xid, new_scope text, new_worker text, new_policy bytea,
    names text[], secret_scopes text[], placeholders text[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF revision IS NULL THEN
        INSERT INTO grants VALUES (id, new_scope, new_worker, new_policy) ON CONFLICT DO NOTHING;
    ELSE
        UPDATE grants SET scope = new_scope, worker_id = new_worker, policy = new_policy
        WHERE sandbox_id = id AND xmin = revision;
    END IF;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM granted_secrets WHERE sandbox_id = id;
    INSERT INTO granted_secrets SELECT id, * FROM unnest(names, secret_scopes, placeholders);
    RETURN true;
END $$;

CREATE FUNCTION delete_grant(id text, revision xid) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM grants WHERE sandbox_id = id AND xmin = revision;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM meters WHERE sandbox_id = id AND sandbox_id <> '';
    RETURN true;
END $$;

-- Adds uses to meters and advances spools, if the grants are as expected, every meter has room,
-- and no spool's records are in the log already. Sorted arrays keep it from deadlocking.
CREATE FUNCTION count_uses(
    sandbox_ids text[], revisions xid[],
    spool_workers text[], spool_ids text[], firsts bigint[], lasts bigint[],
    owners bigint[], meter_sandboxes text[], added bigint[],
    budgets bigint[], rates bigint[], periods float8[], moment float8
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    revision xid;
    total bigint;
    recent bigint;
BEGIN
    FOR i IN 1..cardinality(sandbox_ids) LOOP
        SELECT xmin INTO revision FROM grants WHERE sandbox_id = sandbox_ids[i] FOR SHARE;
        IF revision IS DISTINCT FROM revisions[i] THEN
            RETURN false;
        END IF;
    END LOOP;
    FOR i IN 1..cardinality(spool_ids) LOOP
        INSERT INTO spools VALUES (spool_workers[i], spool_ids[i], lasts[i])
        ON CONFLICT (worker_id, id) DO UPDATE SET delivered = lasts[i]
        WHERE spools.delivered < firsts[i];
        IF NOT FOUND THEN
            RAISE SQLSTATE 'CF001';
        END IF;
    END LOOP;
    FOR i IN 1..cardinality(owners) LOOP
        -- As `Meter.count` does. With no rate, the slices stay as they are.
        INSERT INTO meters AS m VALUES (
            owners[i], meter_sandboxes[i], added[i],
            CASE WHEN rates[i] IS NULL THEN '{}' ELSE ARRAY[moment] END,
            CASE WHEN rates[i] IS NULL THEN '{}' ELSE ARRAY[added[i]] END)
        ON CONFLICT (owner, sandbox_id) DO UPDATE SET
            uses = m.uses + added[i],
            (slice_times, slice_counts) = (
                SELECT coalesce(array_agg(time ORDER BY time), m.slice_times),
                    coalesce(array_agg(count ORDER BY time), m.slice_counts)
                FROM (
                    SELECT max(time) AS time, sum(count)::bigint AS count
                    FROM unnest(
                        m.slice_times || greatest(moment, m.slice_times[cardinality(m.slice_times)]),
                        m.slice_counts || added[i]) AS _ (time, count)
                    WHERE time + periods[i] > moment
                    GROUP BY floor(time / (periods[i] / 60))) slices)
        RETURNING uses, (SELECT sum(count) FROM unnest(slice_counts) AS count) INTO total, recent;
        IF total > budgets[i] OR recent > rates[i] THEN
            RAISE SQLSTATE 'CF001';
        END IF;
    END LOOP;
    RETURN true;
EXCEPTION WHEN SQLSTATE 'CF001' THEN
    RETURN false;
END $$;
