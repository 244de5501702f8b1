-- A scheduler holds the advisory lock (1, its number) for as long as it lives.
CREATE SEQUENCE scheduler_numbers AS integer CYCLE;

CREATE FUNCTION has_died(scheduler integer) RETURNS boolean LANGUAGE sql
AS $$ SELECT pg_try_advisory_xact_lock_shared(1, scheduler) $$;

CREATE FUNCTION in_scope(scope text, ancestor text) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT ancestor = '' OR scope = ancestor OR starts_with(scope, ancestor || '/') $$;

-- One row. Locking it serialises placement.
CREATE TABLE fleet (quiesced boolean NOT NULL);
INSERT INTO fleet VALUES (false);

CREATE TABLE workers (
    id text PRIMARY KEY,
    address text NOT NULL,
    driver text NOT NULL,
    emulated boolean NOT NULL,
    report bytea NOT NULL, -- its last HeartbeatRequest
    heartbeat_time timestamptz NOT NULL,
    online_until timestamptz NOT NULL
);

CREATE TABLE pools (
    template text,
    cpus bigint,
    memory_mib bigint,
    disk_mib bigint,
    use_time timestamptz NOT NULL,
    PRIMARY KEY (template, cpus, memory_mib, disk_mib)
);

CREATE TABLE warm_machines (
    id text PRIMARY KEY,
    worker_id text NOT NULL REFERENCES workers,
    template text NOT NULL,
    cpus bigint NOT NULL,
    memory_mib bigint NOT NULL,
    disk_mib bigint NOT NULL,
    filler integer, -- the scheduler that is starting it; null once it is ready
    create_time timestamptz NOT NULL DEFAULT now()
);

-- Images and volume revisions in the store. The row exists before the object is written.
CREATE TABLE objects (
    id text PRIMARY KEY,
    stored_bytes bigint NOT NULL DEFAULT 0,
    writer integer, -- the scheduler that is writing it, where no sandbox's operation holds it
    create_time timestamptz NOT NULL DEFAULT now()
);

-- Objects that have lost a reference: the only ones that the collector looks at.
CREATE TABLE released_objects (object_id text NOT NULL REFERENCES objects ON DELETE CASCADE);
CREATE INDEX ON released_objects (object_id);

-- Objects that nothing can refer to any more, until a worker has removed them.
CREATE TABLE garbage (object_id text PRIMARY KEY);

CREATE TABLE sandboxes (
    id text PRIMARY KEY,
    position bigint GENERATED ALWAYS AS IDENTITY,
    scope text NOT NULL,
    template text NOT NULL,
    cpus bigint NOT NULL,
    memory_mib bigint NOT NULL,
    disk_mib bigint NOT NULL,
    labels jsonb NOT NULL,
    env jsonb NOT NULL,
    secrets text[] NOT NULL,
    parent_id text NOT NULL,
    from_pool boolean NOT NULL,
    state text NOT NULL,
    state_reason text NOT NULL DEFAULT '',
    policy bytea NOT NULL, -- a Policy, as it was asked for
    rights bytea NOT NULL, -- a Grant
    in_vault boolean NOT NULL,
    timers jsonb NOT NULL,
    mounts jsonb NOT NULL,
    worker_id text REFERENCES workers,
    last_worker_id text NOT NULL,
    driver text NOT NULL,
    emulated boolean NOT NULL,
    epoch bigint NOT NULL DEFAULT 1,
    image_id text REFERENCES objects,
    wake_after_start boolean NOT NULL DEFAULT false,
    operation jsonb,
    owner integer, -- the scheduler that drives the operation
    turn bigint NOT NULL DEFAULT 1,
    create_time timestamptz NOT NULL DEFAULT now(),
    update_time timestamptz NOT NULL DEFAULT now(),
    wake_time timestamptz NOT NULL DEFAULT now(),
    expire_time timestamptz,
    CHECK ((operation IS NULL) = (owner IS NULL)),
    CHECK (state NOT IN ('starting', 'running', 'paused') OR worker_id IS NOT NULL),
    CHECK (state <> 'suspended' OR image_id IS NOT NULL),
    CHECK (state <> 'deleted' OR num_nonnulls(worker_id, image_id, expire_time) = 0)
);
-- Everything periodic goes through a partial index that ended sandboxes are not in.
CREATE INDEX sandboxes_live ON sandboxes (position) WHERE state <> 'deleted';
CREATE INDEX sandboxes_placed ON sandboxes (worker_id) WHERE worker_id IS NOT NULL;
CREATE INDEX sandboxes_busy ON sandboxes (owner) WHERE owner IS NOT NULL;
CREATE INDEX sandboxes_expiring ON sandboxes (expire_time) WHERE expire_time IS NOT NULL;
CREATE INDEX sandboxes_waking ON sandboxes (position) WHERE wake_after_start;
CREATE INDEX sandboxes_images ON sandboxes (image_id) WHERE image_id IS NOT NULL;
CREATE INDEX sandboxes_ended ON sandboxes (update_time) WHERE state = 'deleted';
CREATE INDEX sandboxes_all ON sandboxes (position);

-- Objects that a sandbox's operation reads or writes.
CREATE TABLE holds (
    sandbox_id text REFERENCES sandboxes ON DELETE CASCADE,
    object_id text REFERENCES objects,
    PRIMARY KEY (sandbox_id, object_id)
);
CREATE INDEX ON holds (object_id);

CREATE TABLE snapshots (
    id text PRIMARY KEY,
    position bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    name text NOT NULL,
    scope text NOT NULL,
    sandbox_id text NOT NULL,
    template text NOT NULL,
    cpus bigint NOT NULL,
    memory_mib bigint NOT NULL,
    disk_mib bigint NOT NULL,
    env jsonb NOT NULL,
    placeholders jsonb NOT NULL,
    mounts jsonb NOT NULL,
    image_id text NOT NULL REFERENCES objects,
    create_time timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX snapshot_names ON snapshots (name, scope) WHERE name <> '';
CREATE INDEX ON snapshots (sandbox_id, position);
CREATE INDEX ON snapshots (image_id);

CREATE TABLE volumes (
    id text PRIMARY KEY,
    position bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    name text NOT NULL,
    scope text NOT NULL,
    size_mib bigint NOT NULL,
    revision_id text NOT NULL UNIQUE REFERENCES objects,
    create_time timestamptz NOT NULL DEFAULT now(),
    UNIQUE (name, scope)
);

CREATE TABLE attachments (
    sandbox_id text REFERENCES sandboxes ON DELETE CASCADE,
    volume_id text REFERENCES volumes,
    read_only boolean NOT NULL,
    PRIMARY KEY (sandbox_id, volume_id)
);
CREATE INDEX ON attachments (volume_id);
CREATE UNIQUE INDEX one_writer ON attachments (volume_id) WHERE NOT read_only;

CREATE FUNCTION release_object() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO released_objects VALUES (to_jsonb(OLD) ->> TG_ARGV[0]);
    RETURN NULL;
END $$;
CREATE TRIGGER release AFTER DELETE ON holds
    FOR EACH ROW EXECUTE FUNCTION release_object('object_id');
CREATE TRIGGER release AFTER DELETE ON snapshots
    FOR EACH ROW EXECUTE FUNCTION release_object('image_id');
CREATE TRIGGER release AFTER DELETE OR UPDATE OF revision_id ON volumes
    FOR EACH ROW EXECUTE FUNCTION release_object('revision_id');
CREATE TRIGGER release AFTER UPDATE OF image_id ON sandboxes
    FOR EACH ROW WHEN (OLD.image_id IS NOT NULL AND OLD.image_id IS DISTINCT FROM NEW.image_id)
    EXECUTE FUNCTION release_object('image_id');

-- Calls that carried an idempotency key, and succeeded or are under way.
CREATE TABLE requests (
    key bytea PRIMARY KEY,
    fingerprint bytea NOT NULL,
    operation_id text NOT NULL UNIQUE,
    sandbox_id text NOT NULL,
    result_ids text[] NOT NULL,
    create_time timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON requests (create_time);

CREATE TABLE events (
    sequence bigint PRIMARY KEY,
    time timestamptz NOT NULL,
    sandbox_id text NOT NULL,
    scope text NOT NULL,
    kind text NOT NULL,
    state text NOT NULL,
    detail text NOT NULL
);
CREATE INDEX ON events (sandbox_id, sequence);

-- One row. A sequence would not do: its numbers can commit out of order, and a reader that had
-- seen a later one would never see the earlier. This row stays locked until the commit.
CREATE TABLE event_range (pruned bigint NOT NULL, newest bigint NOT NULL);
INSERT INTO event_range VALUES (0, 0);

-- Call it last in a transaction. With no kind, it only wakes those who wait for the sandbox.
CREATE FUNCTION announce(sandbox_id text, scope text, kind text, state text, detail text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    number bigint;
BEGIN
    IF kind <> '' THEN
        UPDATE event_range SET newest = newest + 1 RETURNING newest INTO number;
        INSERT INTO events VALUES (number, clock_timestamp(), sandbox_id, scope, kind, state, detail);
    END IF;
    PERFORM pg_notify('caisson_scheduler', '');
END $$;
