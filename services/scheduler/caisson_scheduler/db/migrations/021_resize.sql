-- Some of its stored objects may be of another shape, which a worker of an earlier release would
-- start as they are.
ALTER TABLE sandboxes ADD COLUMN reshaped boolean NOT NULL DEFAULT false;

CREATE FUNCTION note_reshaped() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.reshaped := true;
    RETURN NEW;
END $$;
CREATE TRIGGER note_reshaped BEFORE INSERT OR UPDATE OF operation ON sandboxes
    FOR EACH ROW WHEN (NEW.operation ? 'reshapes') EXECUTE FUNCTION note_reshaped();

-- The storage that a resize gives up is kept until it ends, so that no quota can refuse its undoing.
CREATE FUNCTION kept_for_undoing(sandbox sandboxes) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT greatest((sandbox.operation #>> '{previous_shape, 1}')::bigint - sandbox.memory_mib, 0)
        + greatest((sandbox.operation #>> '{previous_shape, 2}')::bigint - sandbox.disk_mib, 0)
$$;

CREATE FUNCTION charge_resize() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    more bigint := kept_for_undoing(NEW) - kept_for_undoing(OLD);
BEGIN
    IF more <> 0 THEN
        PERFORM charge(NEW.scope, more);
    END IF;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER charge_resize AFTER UPDATE ON sandboxes INITIALLY DEFERRED
    FOR EACH ROW WHEN ((OLD.operation ? 'previous_shape') OR (NEW.operation ? 'previous_shape'))
    EXECUTE FUNCTION charge_resize();
