-- Not a key of `timers`, where a replica of an earlier release would refuse it. Zero is off.
ALTER TABLE sandboxes ADD COLUMN checkpoint_seconds bigint NOT NULL DEFAULT 0;

-- What a sandbox comes back from if its VM is lost. It is kept apart from the sandbox's row, as it
-- changes while no operation is recorded. Whoever writes it locks the sandbox's row first.
CREATE TABLE checkpoints (
    sandbox_id text PRIMARY KEY REFERENCES sandboxes ON DELETE CASCADE,
    epoch bigint NOT NULL,
    image_id text REFERENCES objects, -- null until the first is stored
    mounts jsonb NOT NULL DEFAULT '[]', -- the volumes that the image holds
    cold boolean NOT NULL DEFAULT false,
    time timestamptz NOT NULL DEFAULT now(), -- the image has all that was done before this
    -- The object that the VM last saved, or was asked to. Empty if that is not known.
    last_save_id text NOT NULL DEFAULT '',
    -- The next checkpoint or recovery is due at `due_time` or, without one, an interval after this.
    record_time timestamptz NOT NULL,
    due_time timestamptz,
    failures integer NOT NULL DEFAULT 0,
    -- Of the last loss.
    loss_time timestamptz,
    losses integer NOT NULL DEFAULT 0,
    faults integer NOT NULL DEFAULT 0, -- recoveries that failed, other than for a shortage
    recovering boolean NOT NULL DEFAULT false,
    paused boolean NOT NULL DEFAULT false,
    salvage_id text NOT NULL DEFAULT ''
);
CREATE INDEX ON checkpoints (image_id);
CREATE INDEX ON checkpoints (due_time) WHERE recovering;
CREATE TRIGGER release AFTER DELETE ON checkpoints
    FOR EACH ROW WHEN (OLD.image_id IS NOT NULL) EXECUTE FUNCTION release_object('image_id');
CREATE TRIGGER release_replaced AFTER UPDATE OF image_id ON checkpoints
    FOR EACH ROW WHEN (OLD.image_id <> NEW.image_id) EXECUTE FUNCTION release_object('image_id');

-- Checkpoints that a worker may still be writing.
CREATE TABLE checkpoint_attempts (
    object_id text PRIMARY KEY REFERENCES objects,
    position bigint GENERATED ALWAYS AS IDENTITY,
    sandbox_id text NOT NULL REFERENCES sandboxes ON DELETE CASCADE
);
CREATE INDEX ON checkpoint_attempts (sandbox_id);
CREATE TRIGGER release AFTER DELETE ON checkpoint_attempts
    FOR EACH ROW EXECUTE FUNCTION release_object('object_id');

-- A checkpoint belongs to one VM. Whatever ends or replaces that VM on purpose is newer.
CREATE FUNCTION forget_checkpoint() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM checkpoints WHERE sandbox_id = NEW.id
        AND (epoch <> NEW.epoch OR NEW.worker_id IS NULL OR NEW.checkpoint_seconds = 0);
    IF NEW.epoch <> OLD.epoch OR NEW.worker_id IS NULL THEN
        DELETE FROM checkpoint_attempts WHERE sandbox_id = NEW.id;
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER forget_checkpoint AFTER UPDATE ON sandboxes FOR EACH ROW
    WHEN ((NEW.state IN ('suspended', 'deleted') AND NEW.state <> OLD.state)
        OR (NEW.state <> 'lost' AND NEW.epoch <> OLD.epoch)
        OR (NEW.checkpoint_seconds = 0 AND OLD.checkpoint_seconds > 0))
    EXECUTE FUNCTION forget_checkpoint();

ALTER TABLE snapshots
    ADD COLUMN end_time timestamptz,
    -- The disks of a lost VM, which a recovery kept before it replaced them.
    ADD COLUMN salvaged boolean NOT NULL DEFAULT false;
CREATE INDEX ON snapshots (end_time) WHERE end_time IS NOT NULL;

-- A full quota must not keep a sandbox from coming back. A sandbox has only a few of these.
CREATE FUNCTION waive_price() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.charged_mib := 0;
    RETURN NEW;
END $$;
-- Triggers fire in the order of their names, so this comes after `price`.
CREATE TRIGGER price_salvage BEFORE INSERT ON snapshots
    FOR EACH ROW WHEN (NEW.salvaged) EXECUTE FUNCTION waive_price();
