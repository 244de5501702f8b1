-- What each scope holds, with all that is below it, and the integrals of that over time.
-- Only the triggers below change these figures, so no writer of a record can forget to.
CREATE TABLE accounts (
    scope text COLLATE "C" PRIMARY KEY,
    max_sandboxes bigint,
    max_cpus bigint,
    max_memory_mib bigint,
    max_storage_mib bigint,
    sandboxes bigint NOT NULL DEFAULT 0,
    cpus bigint NOT NULL DEFAULT 0,
    memory_mib bigint NOT NULL DEFAULT 0,
    storage_mib bigint NOT NULL DEFAULT 0,
    -- The part of `cpus` and `memory_mib` that is kept for parked sandboxes, and is not metered.
    parked_cpus bigint NOT NULL DEFAULT 0,
    parked_memory_mib bigint NOT NULL DEFAULT 0,
    sandboxes_created bigint NOT NULL DEFAULT 0,
    -- The integrals run up to `time`, and the holdings have not changed since.
    time timestamptz NOT NULL DEFAULT 'epoch',
    sandbox_seconds numeric NOT NULL DEFAULT 0,
    cpu_seconds numeric NOT NULL DEFAULT 0,
    memory_mib_seconds numeric NOT NULL DEFAULT 0,
    storage_mib_seconds numeric NOT NULL DEFAULT 0
) WITH (fillfactor = 20);
INSERT INTO accounts (scope) VALUES ('');

-- An account as it last was in each hour in which it changed. That gives its integrals at every
-- whole hour, with no job that has to run on time.
CREATE TABLE readings (LIKE accounts, PRIMARY KEY (scope, time));

CREATE FUNCTION keep_reading() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO readings SELECT OLD.*;
    RETURN NULL;
END $$;
CREATE TRIGGER keep_reading AFTER UPDATE ON accounts FOR EACH ROW
    WHEN (date_trunc('hour', OLD.time, 'UTC') < date_trunc('hour', NEW.time, 'UTC'))
    EXECUTE FUNCTION keep_reading();

CREATE FUNCTION lineage(scope text) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    names text[] := string_to_array(scope, '/');
    scopes text[] := ARRAY[''];
BEGIN
    FOR depth IN 1..cardinality(names) LOOP
        scopes := scopes || array_to_string(names[:depth], '/');
    END LOOP;
    RETURN scopes;
END $$;

-- Refuses if a scope, or one above it, has no room for this much more.
CREATE FUNCTION check_quota(
    payer text, more_sandboxes bigint, more_cpus bigint, more_memory bigint, more_storage bigint
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    passed record;
BEGIN
    SELECT scope, most, unit, cure INTO passed FROM accounts, LATERAL (VALUES
        (max_sandboxes, sandboxes, more_sandboxes, 'sandboxes', 'Delete a sandbox'),
        (max_cpus, cpus, more_cpus, 'CPUs', 'Suspend or delete a sandbox'),
        (max_memory_mib, memory_mib, more_memory, 'MiB of memory', 'Suspend or delete a sandbox'),
        (max_storage_mib, storage_mib, more_storage, 'MiB of storage',
            'Delete a sandbox, snapshot, volume or template')
    ) AS resource (most, held, more, unit, cure)
    WHERE scope = ANY(lineage(payer)) AND more > 0 AND held + more > most
    ORDER BY scope DESC LIMIT 1;
    IF FOUND THEN
        -- What the scope holds is left out: a key below it may not know that.
        RAISE USING ERRCODE = 'QU001', MESSAGE = format(
            'This would take scope %s past its quota of %s %s. %s, or have the quota raised. '
            '`caisson usage` shows what is held.',
            coalesce(nullif(passed.scope, ''), '/'), passed.most, passed.unit, passed.cure);
    END IF;
END $$;

CREATE FUNCTION charge(
    payer text,
    more_storage bigint,
    more_sandboxes bigint DEFAULT 0,
    more_cpus bigint DEFAULT 0,
    more_memory bigint DEFAULT 0,
    more_parked_cpus bigint DEFAULT 0,
    more_parked_memory bigint DEFAULT 0,
    more_created bigint DEFAULT 0
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz;
BEGIN
    -- The root is in every lineage. Taking it first puts all charges in one order, whichever
    -- scopes a transaction touches, and each later statement sees what the last charge committed.
    SELECT time INTO moment FROM accounts WHERE scope = '' FOR NO KEY UPDATE;
    moment := greatest(moment, clock_timestamp());
    PERFORM check_quota(payer, more_sandboxes, more_cpus, more_memory, more_storage);
    INSERT INTO accounts AS a (scope, time, sandboxes, cpus, memory_mib, storage_mib,
        parked_cpus, parked_memory_mib, sandboxes_created)
    SELECT unnest(lineage(payer)), moment, more_sandboxes, more_cpus, more_memory, more_storage,
        more_parked_cpus, more_parked_memory, more_created
    ON CONFLICT (scope) DO UPDATE SET
        sandboxes = a.sandboxes + more_sandboxes,
        cpus = a.cpus + more_cpus,
        memory_mib = a.memory_mib + more_memory,
        storage_mib = a.storage_mib + more_storage,
        parked_cpus = a.parked_cpus + more_parked_cpus,
        parked_memory_mib = a.parked_memory_mib + more_parked_memory,
        sandboxes_created = a.sandboxes_created + more_created,
        time = moment,
        (sandbox_seconds, cpu_seconds, memory_mib_seconds, storage_mib_seconds) = (
            SELECT a.sandbox_seconds + seconds * a.sandboxes,
                a.cpu_seconds + seconds * (a.cpus - a.parked_cpus),
                a.memory_mib_seconds + seconds * (a.memory_mib - a.parked_memory_mib),
                a.storage_mib_seconds + seconds * a.storage_mib
            FROM (SELECT extract(epoch FROM moment - a.time)::numeric) AS span (seconds));
END $$;

-- A sandbox is `resident` from when a VM is reserved for it. It is `parked` while Caisson has
-- suspended it and means to resume it, and keeps its CPUs and memory so that this cannot be refused.
CREATE FUNCTION standing(state text, worker_id text, operation jsonb, to_wake boolean)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN state IS NULL OR state = 'deleted' THEN 'gone'
        WHEN worker_id IS NOT NULL AND (state <> 'lost' OR operation ? 'epoch') THEN 'resident'
        WHEN to_wake THEN 'parked'
        ELSE 'stored'
    END
$$;

-- Its storage is the most that a suspend could store, so that a suspend needs no more.
CREATE FUNCTION charge_sandbox() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    was text := standing(OLD.state, OLD.worker_id, OLD.operation, OLD.wake_after_start);
    becomes text := standing(NEW.state, NEW.worker_id, NEW.operation, NEW.wake_after_start);
    kept integer := (becomes <> 'gone')::integer - (was <> 'gone')::integer;
    parked integer := (becomes = 'parked')::integer - (was = 'parked')::integer;
    placed integer := (becomes = 'resident')::integer - (was = 'resident')::integer + parked;
    -- One that never started is removed, and was not created after all.
    created integer := CASE TG_OP WHEN 'UPDATE' THEN 0 ELSE kept END;
    cpus bigint := coalesce(NEW.cpus, OLD.cpus);
    memory bigint := coalesce(NEW.memory_mib, OLD.memory_mib);
BEGIN
    PERFORM charge(
        coalesce(NEW.scope, OLD.scope), kept * (coalesce(NEW.disk_mib, OLD.disk_mib) + memory),
        kept, placed * cpus, placed * memory, parked * cpus, parked * memory, created);
    RETURN NULL;
END $$;

-- Deferred, so that accounts are the last rows that a transaction locks, and only for its commit.
CREATE CONSTRAINT TRIGGER charge_new AFTER INSERT ON sandboxes INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.state <> 'deleted') EXECUTE FUNCTION charge_sandbox();
CREATE CONSTRAINT TRIGGER charge_removed AFTER DELETE ON sandboxes INITIALLY DEFERRED
    FOR EACH ROW WHEN (OLD.state <> 'deleted') EXECUTE FUNCTION charge_sandbox();
CREATE CONSTRAINT TRIGGER charge_changed AFTER UPDATE ON sandboxes INITIALLY DEFERRED
    FOR EACH ROW WHEN (standing(OLD.state, OLD.worker_id, OLD.operation, OLD.wake_after_start)
        <> standing(NEW.state, NEW.worker_id, NEW.operation, NEW.wake_after_start))
    EXECUTE FUNCTION charge_sandbox();

CREATE FUNCTION charge_volume() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM charge(coalesce(NEW.scope, OLD.scope), coalesce(NEW.size_mib, -OLD.size_mib));
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER charge AFTER INSERT OR DELETE ON volumes INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION charge_volume();

-- Noted in the row, so that exactly as much is given back.
ALTER TABLE snapshots ADD COLUMN charged_mib bigint;
CREATE FUNCTION snapshot_mib(image_id text) RETURNS bigint LANGUAGE sql STABLE
AS $$ SELECT greatest(1, (max(stored_bytes) + 1048575) / 1048576) FROM objects WHERE id = image_id $$;
UPDATE snapshots SET charged_mib = snapshot_mib(image_id);

CREATE FUNCTION price_snapshot() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.charged_mib := snapshot_mib(NEW.image_id);
    RETURN NEW;
END $$;
CREATE TRIGGER price BEFORE INSERT ON snapshots FOR EACH ROW EXECUTE FUNCTION price_snapshot();

CREATE FUNCTION charge_snapshot() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM charge(coalesce(NEW.scope, OLD.scope), coalesce(NEW.charged_mib, -OLD.charged_mib));
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER charge AFTER INSERT OR DELETE ON snapshots INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION charge_snapshot();

-- Its template's scope, which is still needed when the template has gone.
ALTER TABLE builds ADD COLUMN payer text;
UPDATE builds SET payer = (SELECT scope FROM templates WHERE id = template_id);

CREATE FUNCTION name_payer() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.payer := (SELECT scope FROM templates WHERE id = NEW.template_id);
    RETURN NEW;
END $$;
CREATE TRIGGER name_payer BEFORE INSERT ON builds FOR EACH ROW EXECUTE FUNCTION name_payer();

CREATE FUNCTION charge_build() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    more integer := num_nonnulls(NEW.object_id) - num_nonnulls(OLD.object_id);
BEGIN
    IF more <> 0 THEN
        PERFORM charge(coalesce(NEW.payer, OLD.payer), more * coalesce(NEW.disk_mib, OLD.disk_mib));
    END IF;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER charge AFTER INSERT OR DELETE OR UPDATE OF object_id ON builds
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION charge_build();

-- What exists already. Making the triggers has locked its tables against writers.
SELECT charge(scope, sum(disk_mib + memory_mib)::bigint, count(*),
    sum(cpus * placed)::bigint, sum(memory_mib * placed)::bigint,
    sum(cpus * parked)::bigint, sum(memory_mib * parked)::bigint)
FROM sandboxes, standing(state, worker_id, operation, wake_after_start) AS stands,
    LATERAL (SELECT (stands <> 'stored')::integer, (stands = 'parked')::integer) AS _ (placed, parked)
WHERE state <> 'deleted' GROUP BY scope;

SELECT charge(scope, sum(size_mib)::bigint) FROM (
    SELECT scope, size_mib FROM volumes
    UNION ALL SELECT scope, charged_mib FROM snapshots
    UNION ALL SELECT payer, disk_mib FROM builds WHERE object_id IS NOT NULL
) AS stored GROUP BY scope;
