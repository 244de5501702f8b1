-- A reader keeps the revision that it saw.
ALTER TABLE attachments ADD revision_id text REFERENCES objects;
UPDATE attachments SET revision_id = (SELECT revision_id FROM volumes WHERE id = volume_id)
WHERE read_only;
CREATE INDEX ON attachments (revision_id);
CREATE TRIGGER release AFTER DELETE ON attachments
    FOR EACH ROW WHEN (OLD.revision_id IS NOT NULL) EXECUTE FUNCTION release_object('revision_id');

-- How often a writer's changes may have been undone or given up.
ALTER TABLE volumes ADD rewinds bigint NOT NULL DEFAULT 0;

-- Revisions that only readers keep. Each counts as a volume until it is collected.
CREATE TABLE old_revisions (
    id text PRIMARY KEY REFERENCES objects ON DELETE CASCADE,
    scope text NOT NULL,
    size_mib bigint NOT NULL
);

CREATE FUNCTION note_old_revision() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO old_revisions SELECT OLD.revision_id, OLD.scope, OLD.size_mib
    WHERE EXISTS (SELECT FROM attachments WHERE revision_id = OLD.revision_id);
    RETURN NULL;
END $$;
CREATE TRIGGER note_old_revision AFTER UPDATE OF revision_id ON volumes FOR EACH ROW
    WHEN (OLD.revision_id <> NEW.revision_id) EXECUTE FUNCTION note_old_revision();

-- Even past the quota, or a reader could keep a writer from saving.
CREATE FUNCTION charge_old_revision() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    payer text := coalesce(NEW.scope, OLD.scope);
BEGIN
    PERFORM charge(payer, 0); -- takes the lock, and brings the integrals up to now
    UPDATE accounts SET storage_mib = storage_mib + coalesce(NEW.size_mib, -OLD.size_mib)
    WHERE scope = ANY(lineage(payer));
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER charge AFTER INSERT OR DELETE ON old_revisions INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION charge_old_revision();

-- A sandbox's private copies of volumes count as its disk does.
CREATE FUNCTION copies_mib(state text, mounts jsonb) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(sum((mount ->> 'size_mib')::bigint), 0)::bigint
    FROM jsonb_array_elements(mounts) AS mount
    WHERE state <> 'deleted' AND (mount ->> 'private_copy')::boolean
$$;

CREATE FUNCTION charge_copies() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    more bigint := copies_mib(NEW.state, NEW.mounts) - copies_mib(OLD.state, OLD.mounts);
BEGIN
    IF more <> 0 THEN
        PERFORM charge(coalesce(NEW.scope, OLD.scope), more);
    END IF;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER charge_new_copies AFTER INSERT OR UPDATE ON sandboxes INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.mounts <> '[]') EXECUTE FUNCTION charge_copies();
CREATE CONSTRAINT TRIGGER charge_removed_copies AFTER DELETE ON sandboxes INITIALLY DEFERRED
    FOR EACH ROW WHEN (OLD.mounts <> '[]') EXECUTE FUNCTION charge_copies();

-- The volumes that an image holds.
ALTER TABLE objects ADD mounts jsonb NOT NULL DEFAULT '[]';
UPDATE objects o SET mounts = s.mounts
FROM (SELECT image_id, mounts FROM snapshots UNION SELECT image_id, mounts FROM sandboxes) s
WHERE o.id = s.image_id AND s.mounts <> '[]';

-- The fork or snapshot that a sandbox was made from, for as long as the sandbox lives.
CREATE TABLE starts (
    sandbox_id text PRIMARY KEY REFERENCES sandboxes ON DELETE CASCADE,
    image_id text NOT NULL REFERENCES objects,
    mounts jsonb NOT NULL,
    placeholders jsonb NOT NULL,
    cold boolean NOT NULL
);
CREATE INDEX ON starts (image_id);
CREATE TRIGGER release AFTER DELETE ON starts
    FOR EACH ROW EXECUTE FUNCTION release_object('image_id');

CREATE FUNCTION forget_start() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM starts WHERE sandbox_id = NEW.id;
    RETURN NULL;
END $$;
CREATE TRIGGER forget_start AFTER UPDATE OF state ON sandboxes
    FOR EACH ROW WHEN (NEW.state = 'deleted') EXECUTE FUNCTION forget_start();

-- One that has had only one VM, and was never stored, still names its start.
INSERT INTO starts SELECT id, image_id, mounts, '{}', false FROM sandboxes
WHERE epoch = 1 AND state IN ('running', 'paused', 'lost') AND image_id IS NOT NULL
    AND operation IS NULL;

-- A lost sandbox's disks are no longer stored before they are booted. End such moves as they stand.
DELETE FROM holds WHERE sandbox_id IN (
    SELECT id FROM sandboxes WHERE operation ->> 'action' = 'salvage');
UPDATE sandboxes SET state = 'suspended', worker_id = NULL, state_reason = operation ->> 'reason'
WHERE operation ->> 'action' = 'salvage' AND operation ? 'stored';
UPDATE sandboxes SET operation = NULL, owner = NULL WHERE operation ->> 'action' = 'salvage';
-- A later migration in this transaction could not alter a table with triggers pending.
SET CONSTRAINTS ALL IMMEDIATE;
SET CONSTRAINTS ALL DEFERRED;
