CREATE TABLE recordings (
    id text PRIMARY KEY,
    position bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    name text NOT NULL,
    scope text NOT NULL,
    -- Kept by `count_response`. The bytes include those of claims.
    responses bigint NOT NULL DEFAULT 0,
    size_bytes bigint NOT NULL DEFAULT 0,
    create_time timestamptz NOT NULL DEFAULT now(),
    UNIQUE (name, scope)
) WITH (fillfactor = 50);
CREATE TRIGGER refuse_erased BEFORE INSERT ON recordings
    FOR EACH ROW EXECUTE FUNCTION refuse_erased();

-- Whoever changes one first locks its recording.
CREATE TABLE responses (
    recording_id text REFERENCES recordings ON DELETE CASCADE,
    key bytea, -- a digest of the request
    object_id text NOT NULL UNIQUE REFERENCES objects,
    size_bytes bigint NOT NULL,
    sandbox_id text NOT NULL, -- the one that fetches or fetched it
    claimed_until timestamptz, -- null once it is stored
    PRIMARY KEY (recording_id, key)
);
CREATE INDEX responses_claimed ON responses (claimed_until) WHERE claimed_until IS NOT NULL;
CREATE TRIGGER release AFTER DELETE ON responses
    FOR EACH ROW EXECUTE FUNCTION release_object('object_id');

CREATE FUNCTION count_response() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE recordings SET
        responses = responses + (TG_OP <> 'DELETE' AND NEW.claimed_until IS NULL)::integer
            - (TG_OP <> 'INSERT' AND OLD.claimed_until IS NULL)::integer,
        size_bytes = size_bytes + coalesce(NEW.size_bytes, 0) - coalesce(OLD.size_bytes, 0)
    WHERE id = coalesce(NEW.recording_id, OLD.recording_id);
    RETURN NULL;
END $$;
CREATE TRIGGER count AFTER INSERT OR UPDATE OR DELETE ON responses
    FOR EACH ROW EXECUTE FUNCTION count_response();

CREATE FUNCTION charge_recording() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    more bigint := (coalesce(NEW.size_bytes, 0) + 1048575) / 1048576
        - (OLD.size_bytes + 1048575) / 1048576;
BEGIN
    IF more <> 0 THEN
        PERFORM charge(OLD.scope, more);
    END IF;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER charge AFTER UPDATE OR DELETE ON recordings INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION charge_recording();

-- As before, but its advice names recordings too.
CREATE OR REPLACE FUNCTION check_quota(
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
            'Delete a sandbox, snapshot, volume, template or recording')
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
