-- No create waits for a lock that all creates share. Replicas of earlier releases may still run.
--
-- Advisory locks, in the order in which a transaction takes them:
--   (2, a worker)              placing on it
--   (3, a scope)               shared by what grows in it, and exclusive to change its quota
--   (100 to 115, a scope)      the slots of its quota

-- Placement ---------------------------------------------------------------------------------------

-- Waits for the workers `ids`, or for all. Then takes the first `most` of `likely` that are free.
CREATE FUNCTION lock_workers(
    ids text[], likely text[], most integer, OUT quiesced boolean, OUT held text[]
) LANGUAGE plpgsql AS $$
DECLARE
    worker text;
BEGIN
    -- Shared, so it holds up only a stop, and an earlier release, which locks this row to place.
    SELECT fleet.quiesced INTO quiesced FROM fleet FOR SHARE;
    held := coalesce(ids, ARRAY(SELECT id FROM workers WHERE NOT removed OR lost_time IS NULL
        OR lost_time > now()));
    PERFORM pg_advisory_xact_lock(2, key)
    FROM (SELECT DISTINCT hashtext(id) AS key FROM unnest(held) AS id ORDER BY 1) AS keys;
    FOREACH worker IN ARRAY likely LOOP
        EXIT WHEN most = 0;
        IF pg_try_advisory_xact_lock(2, hashtext(worker)) THEN
            held := held || worker;
            most := most - 1;
        END IF;
    END LOOP;
END $$;

-- Events ------------------------------------------------------------------------------------------

-- Events that have yet to be numbered. One with no kind only wakes those who wait for its sandbox.
CREATE TABLE pending_events (
    position bigint GENERATED ALWAYS AS IDENTITY,
    time timestamptz NOT NULL DEFAULT clock_timestamp(),
    sandbox_id text NOT NULL,
    scope text NOT NULL,
    kind text NOT NULL,
    state text NOT NULL,
    detail text NOT NULL
);

CREATE FUNCTION record_event(sandbox_id text, scope text, kind text, state text, detail text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pending_events (sandbox_id, scope, kind, state, detail)
    VALUES (sandbox_id, scope, kind, state, detail);
END $$;

-- Numbers all that has been committed. One that commits later gets a later number, so a reader
-- misses none. The notification names the sandboxes and their tenants, or is empty for too many.
CREATE FUNCTION publish_events() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    last_number bigint;
    last_time timestamptz;
    topics text;
BEGIN
    IF NOT EXISTS (SELECT FROM pending_events) THEN
        RETURN;
    END IF;
    SELECT newest INTO last_number FROM event_range FOR NO KEY UPDATE;
    SELECT time INTO last_time FROM events WHERE sequence = last_number;
    WITH batch AS (DELETE FROM pending_events RETURNING *),
        numbered AS (
            INSERT INTO events (sequence, time, sandbox_id, scope, kind, state, detail)
            SELECT last_number + row_number() OVER so_far,
                greatest(last_time, max(time) OVER so_far), sandbox_id, scope, kind, state, detail
            FROM batch WHERE kind <> '' WINDOW so_far AS (ORDER BY position) RETURNING sequence),
        counted AS (
            UPDATE event_range SET newest = (SELECT max(sequence) FROM numbered)
            WHERE EXISTS (SELECT FROM numbered))
    SELECT string_agg(DISTINCT topic, ' ') INTO topics
    FROM batch, unnest(ARRAY[sandbox_id, '/' || tenant_of(scope)]) AS topic;
    IF topics IS NOT NULL THEN
        PERFORM pg_notify(
            'caisson_scheduler', CASE WHEN octet_length(topics) < 8000 THEN topics ELSE '' END);
    END IF;
END $$;

-- Only earlier releases call it. Until one of this release runs, no one else publishes or posts.
CREATE OR REPLACE FUNCTION announce(sandbox_id text, scope text, kind text, state text, detail text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM record_event(sandbox_id, scope, kind, state, detail);
    PERFORM publish_events();
    PERFORM post_charges();
END $$;

-- Usage -------------------------------------------------------------------------------------------

-- As before, but it also follows a change of shape.
CREATE OR REPLACE FUNCTION charge_sandbox() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    was text := standing(OLD.state, OLD.worker_id, OLD.operation, OLD.wake_after_start);
    becomes text := standing(NEW.state, NEW.worker_id, NEW.operation, NEW.wake_after_start);
BEGIN
    PERFORM charge(
        coalesce(NEW.scope, OLD.scope),
        sum(sign * (disk + memory))::bigint,
        sum(sign),
        sum(sign * cpus * (stands <> 'stored')::integer)::bigint,
        sum(sign * memory * (stands <> 'stored')::integer)::bigint,
        sum(sign * cpus * (stands = 'parked')::integer)::bigint,
        sum(sign * memory * (stands = 'parked')::integer)::bigint,
        -- One that never started is removed, and was not created after all.
        CASE TG_OP WHEN 'UPDATE' THEN 0 ELSE sum(sign) END)
    FROM (VALUES (-1, was, OLD.cpus, OLD.memory_mib, OLD.disk_mib),
        (1, becomes, NEW.cpus, NEW.memory_mib, NEW.disk_mib)) AS _ (sign, stands, cpus, memory, disk)
    WHERE stands <> 'gone' HAVING count(*) > 0;
    RETURN NULL;
END $$;
DROP TRIGGER charge_changed ON sandboxes;
CREATE CONSTRAINT TRIGGER charge_changed AFTER UPDATE ON sandboxes INITIALLY DEFERRED
    FOR EACH ROW WHEN (standing(OLD.state, OLD.worker_id, OLD.operation, OLD.wake_after_start)
            <> standing(NEW.state, NEW.worker_id, NEW.operation, NEW.wake_after_start)
        OR (OLD.cpus, OLD.memory_mib, OLD.disk_mib) <> (NEW.cpus, NEW.memory_mib, NEW.disk_mib))
    EXECUTE FUNCTION charge_sandbox();

-- Changes of usage that have yet to be added to `accounts`. A scope holds the sum of both.
CREATE TABLE charges (
    transaction_id bigint DEFAULT txid_current(),
    position bigint GENERATED ALWAYS AS IDENTITY,
    time timestamptz NOT NULL DEFAULT clock_timestamp(),
    scope text COLLATE "C" NOT NULL,
    sandboxes bigint NOT NULL DEFAULT 0,
    cpus bigint NOT NULL DEFAULT 0,
    memory_mib bigint NOT NULL DEFAULT 0,
    storage_mib bigint NOT NULL,
    parked_cpus bigint NOT NULL DEFAULT 0,
    parked_memory_mib bigint NOT NULL DEFAULT 0,
    sandboxes_created bigint NOT NULL DEFAULT 0,
    refusable boolean NOT NULL, -- it adds something, and a quota may refuse that
    PRIMARY KEY (transaction_id, position)
);
CREATE INDEX ON charges (scope);

CREATE OR REPLACE FUNCTION charge(
    payer text,
    more_storage bigint,
    more_sandboxes bigint DEFAULT 0,
    more_cpus bigint DEFAULT 0,
    more_memory bigint DEFAULT 0,
    more_parked_cpus bigint DEFAULT 0,
    more_parked_memory bigint DEFAULT 0,
    more_created bigint DEFAULT 0
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO charges (scope, sandboxes, cpus, memory_mib, storage_mib, parked_cpus,
        parked_memory_mib, sandboxes_created, refusable)
    VALUES (payer, more_sandboxes, more_cpus, more_memory, more_storage, more_parked_cpus,
        more_parked_memory, more_created,
        greatest(more_sandboxes, more_cpus, more_memory, more_storage) > 0);
END $$;

-- Even past the quota, or a reader could keep a writer from saving.
CREATE OR REPLACE FUNCTION charge_old_revision() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO charges (scope, storage_mib, refusable)
    VALUES (coalesce(NEW.scope, OLD.scope), coalesce(NEW.size_mib, -OLD.size_mib), false);
    RETURN NULL;
END $$;

-- Adds the charges to the accounts, each as of its own time. It goes hour by hour, so that
-- `keep_reading` sees each account as it last was in each.
CREATE FUNCTION post_charges() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    posted timestamptz;
    hour_end timestamptz;
BEGIN
    IF NOT EXISTS (SELECT FROM charges) THEN
        RETURN;
    END IF;
    PERFORM FROM accounts WHERE scope = '' FOR NO KEY UPDATE;
    LOOP
        -- The root is in every lineage, so no account is ahead of it. A charge that committed
        -- after a later one was posted counts from that one's time.
        SELECT time INTO posted FROM accounts WHERE scope = '';
        SELECT date_trunc('hour', greatest(min(time), posted), 'UTC') + interval '1 hour'
        INTO hour_end FROM charges HAVING count(*) > 0;
        EXIT WHEN NOT FOUND;
        WITH batch AS (DELETE FROM charges WHERE time < hour_end RETURNING *),
            spread AS (
                SELECT account, batch.*, max(moment) OVER same AS until,
                    extract(epoch FROM max(moment) OVER same - moment)::numeric AS seconds
                FROM batch, greatest(time, posted) AS moment, unnest(lineage(scope)) AS account
                WINDOW same AS (PARTITION BY account))
        INSERT INTO accounts AS a (scope, time, sandboxes, cpus, memory_mib, storage_mib,
            parked_cpus, parked_memory_mib, sandboxes_created,
            sandbox_seconds, cpu_seconds, memory_mib_seconds, storage_mib_seconds)
        SELECT account, until, sum(sandboxes), sum(cpus), sum(memory_mib), sum(storage_mib),
            sum(parked_cpus), sum(parked_memory_mib), sum(sandboxes_created),
            sum(seconds * sandboxes), sum(seconds * (cpus - parked_cpus)),
            sum(seconds * (memory_mib - parked_memory_mib)), sum(seconds * storage_mib)
        FROM spread GROUP BY account, until
        ON CONFLICT (scope) DO UPDATE SET
            sandboxes = a.sandboxes + excluded.sandboxes,
            cpus = a.cpus + excluded.cpus,
            memory_mib = a.memory_mib + excluded.memory_mib,
            storage_mib = a.storage_mib + excluded.storage_mib,
            parked_cpus = a.parked_cpus + excluded.parked_cpus,
            parked_memory_mib = a.parked_memory_mib + excluded.parked_memory_mib,
            sandboxes_created = a.sandboxes_created + excluded.sandboxes_created,
            time = excluded.time,
            (sandbox_seconds, cpu_seconds, memory_mib_seconds, storage_mib_seconds) = (
                SELECT a.sandbox_seconds + excluded.sandbox_seconds + span * a.sandboxes,
                    a.cpu_seconds + excluded.cpu_seconds + span * (a.cpus - a.parked_cpus),
                    a.memory_mib_seconds + excluded.memory_mib_seconds
                        + span * (a.memory_mib - a.parked_memory_mib),
                    a.storage_mib_seconds + excluded.storage_mib_seconds + span * a.storage_mib
                FROM (SELECT extract(epoch FROM excluded.time - a.time)::numeric) AS _ (span));
        EXIT WHEN hour_end > now();
    END LOOP;
END $$;

-- Quotas ------------------------------------------------------------------------------------------

-- The scopes that have a quota, and exactly what each holds.
CREATE VIEW quota_usage AS
SELECT a.scope, max_sandboxes, max_cpus, max_memory_mib, max_storage_mib,
    (a.sandboxes + coalesce(c.sandboxes, 0))::bigint AS sandboxes,
    (a.cpus + coalesce(c.cpus, 0))::bigint AS cpus,
    (a.memory_mib + coalesce(c.memory_mib, 0))::bigint AS memory_mib,
    (a.storage_mib + coalesce(c.storage_mib, 0))::bigint AS storage_mib
FROM accounts a, LATERAL (
    SELECT sum(sandboxes) AS sandboxes, sum(cpus) AS cpus, sum(memory_mib) AS memory_mib,
        sum(storage_mib) AS storage_mib
    FROM charges
    -- All that is below a scope sorts before its path followed by a `0`.
    WHERE scope >= a.scope AND scope < CASE a.scope WHEN '' THEN '~' ELSE a.scope || '0' END
        AND in_scope(scope, a.scope)) c
WHERE num_nonnulls(max_sandboxes, max_cpus, max_memory_mib, max_storage_mib) > 0;

-- A scope's limits on what `growth` adds to: sandboxes, CPUs, memory and storage, in that order.
CREATE FUNCTION limits_on(account text, growth bigint[])
RETURNS TABLE (most bigint, held bigint, more bigint, unit text, cure text)
LANGUAGE sql STABLE AS $$
    SELECT resource.* FROM quota_usage, LATERAL (VALUES
        (max_sandboxes, sandboxes, growth[1], 'sandboxes', 'Delete a sandbox'),
        (max_cpus, cpus, growth[2], 'CPUs', 'Suspend or delete a sandbox'),
        (max_memory_mib, memory_mib, growth[3], 'MiB of memory', 'Suspend or delete a sandbox'),
        (max_storage_mib, storage_mib, growth[4], 'MiB of storage',
            'Delete a sandbox, snapshot, volume, template or recording')
    ) AS resource (most, held, more, unit, cure)
    WHERE scope = account AND resource.more > 0 AND resource.most IS NOT NULL
$$;

-- Refuses growth for which one scope has no room. It is `counted` if it has been charged already.
CREATE FUNCTION check_scope(account text, growth bigint[], counted boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    passed record;
BEGIN
    SELECT * INTO passed FROM limits_on(account, growth)
    WHERE held + more * (NOT counted)::integer > most LIMIT 1;
    IF FOUND THEN
        -- What the scope holds is left out: a key below it may not know that.
        RAISE USING ERRCODE = 'QU001', MESSAGE = format(
            'This would take scope %s past its quota of %s %s. %s, or have the quota raised. '
            '`caisson usage` shows what is held.',
            coalesce(nullif(account, ''), '/'), passed.most, passed.unit, passed.cure);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION check_quota(
    payer text, more_sandboxes bigint, more_cpus bigint, more_memory bigint, more_storage bigint
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM check_scope(scope, ARRAY[more_sandboxes, more_cpus, more_memory, more_storage], false)
    FROM (SELECT scope FROM quota_usage WHERE scope = ANY(lineage(payer)) ORDER BY 1 DESC) AS _;
END $$;

-- A quota has 16 slots, each held until a commit. One slot admits 1/128 of the quota, while the
-- scope holds no more than 7/8 of it, so that all 16 together cannot pass it. Whatever is larger,
-- or nearer to the limit, takes all the slots, and so sees every charge before it.
CREATE FUNCTION admit(account text, growth bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    first integer := floor(random() * 16);
BEGIN
    BEGIN
        IF NOT EXISTS (SELECT FROM generate_series(first, first + 15) AS slot
            WHERE pg_try_advisory_xact_lock(100 + slot % 16, hashtext(account)))
        THEN
            PERFORM pg_advisory_xact_lock(100 + first, hashtext(account));
        END IF;
        IF NOT EXISTS (SELECT FROM limits_on(account, growth)
            WHERE more > most / 128 OR held > most - 16 * (most / 128))
        THEN
            RETURN;
        END IF;
        -- Lets go of the slot. Two who kept theirs would wait for each other.
        RAISE SQLSTATE 'QU002';
    EXCEPTION WHEN SQLSTATE 'QU002' THEN
        PERFORM pg_advisory_xact_lock(slot, hashtext(account)) FROM generate_series(100, 115) slot;
    END;
    PERFORM check_scope(account, growth, true);
END $$;

-- It is queued by the triggers that charge, and so runs after them all. The last charge stands for
-- its whole transaction, which thus takes its locks in one order.
-- `charges` is mostly dead rows, which only a plain index scan learns to skip.
CREATE FUNCTION enforce_quotas() RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off AS $$
DECLARE
    scopes text[];
    account text;
BEGIN
    IF EXISTS (SELECT FROM charges
        WHERE transaction_id = NEW.transaction_id AND position > NEW.position AND refusable)
    THEN
        RETURN NULL;
    END IF;
    scopes := ARRAY(SELECT DISTINCT unnest(lineage(scope)) FROM charges
        WHERE transaction_id = NEW.transaction_id AND refusable ORDER BY 1 DESC);
    PERFORM pg_advisory_xact_lock_shared(3, hashtext(scope)) FROM unnest(scopes) AS scope;
    FOR account IN SELECT scope FROM quota_usage WHERE scope = ANY(scopes) ORDER BY 1 DESC LOOP
        PERFORM admit(
            account, ARRAY[sum(sandboxes), sum(cpus), sum(memory_mib), sum(storage_mib)]::bigint[])
        FROM charges WHERE transaction_id = NEW.transaction_id AND in_scope(scope, account)
            AND (refusable OR storage_mib <= 0); -- less what it gives back
    END LOOP;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER enforce_quotas AFTER INSERT ON charges INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.refusable) EXECUTE FUNCTION enforce_quotas();

-- Waits for what was admitted under the old quota, so that the next check counts it.
CREATE FUNCTION change_quota() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(3, hashtext(NEW.scope));
    RETURN NULL;
END $$;
CREATE TRIGGER change_quota
    AFTER INSERT OR UPDATE OF max_sandboxes, max_cpus, max_memory_mib, max_storage_mib ON accounts
    FOR EACH ROW WHEN (
        num_nonnulls(NEW.max_sandboxes, NEW.max_cpus, NEW.max_memory_mib, NEW.max_storage_mib) > 0)
    EXECUTE FUNCTION change_quota();
