-- Tenants' data keys, which the vault holds. The tenant '*' stands for the key that all share.
CREATE TABLE tenant_keys (
    owner bytea PRIMARY KEY, -- the tag in its keys' ids
    tenant text NOT NULL UNIQUE,
    version bigint NOT NULL DEFAULT 0 -- the newest that the vault has made
);

-- Work that has no sandbox.
CREATE TABLE key_loans (
    id text PRIMARY KEY,
    worker_id text NOT NULL REFERENCES workers,
    tenants text[] NOT NULL,
    object_id text, -- it is also lent whichever keys this object needs
    expire_time timestamptz NOT NULL
);
CREATE INDEX ON key_loans (worker_id);

ALTER TABLE workers ADD encrypts boolean NOT NULL DEFAULT false;

-- The defaults describe what an earlier release writes, as its replicas do until they are replaced.
ALTER TABLE objects
    ADD tenant text, -- whose key it is written under
    ADD key_tenants text[] NOT NULL DEFAULT '{}', -- whose keys the things that it was made from need
    ADD plain boolean NOT NULL DEFAULT true;
CREATE INDEX objects_plain ON objects (id) WHERE plain;

-- Whose keys its VM may need: its own tenant's, and those of all that it was started from.
ALTER TABLE sandboxes ADD key_tenants text[] NOT NULL DEFAULT '{}';

-- An encrypted `env` is a JSON string. A replica of an earlier release fails on it, where with a
-- column of its own it would start the VM without its variables.
CREATE INDEX sandboxes_plain_env ON sandboxes (id) WHERE jsonb_typeof(env) = 'object' AND env <> '{}';
CREATE INDEX snapshots_plain_env ON snapshots (id) WHERE jsonb_typeof(env) = 'object' AND env <> '{}';
CREATE INDEX build_lines_plain ON build_lines (build_id) WHERE substr(line, 1, 1) <> '\x01';

CREATE FUNCTION tenant_of(scope text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT split_part(scope, '/', 1) $$;

CREATE FUNCTION distinct_names(names text[]) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT DISTINCT name FROM unnest(names) AS name WHERE name IS NOT NULL ORDER BY 1);
END $$;

-- For one that an earlier release named, going by what refers to it. The root scope may use a
-- tenant's object, but no tenant the root's, so the greatest name is the owner's.
CREATE FUNCTION tenant_by_use(object text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT coalesce(nullif(tenant_of(payer), ''), '*') FROM builds WHERE object_id = object),
        (SELECT tenant_of(scope) FROM volumes WHERE revision_id = object),
        (SELECT tenant_of(scope) FROM old_revisions WHERE id = object),
        (SELECT max(tenant_of(scope)) FROM snapshots WHERE image_id = object),
        (SELECT max(tenant_of(scope)) FROM sandboxes WHERE id IN (
            SELECT id FROM sandboxes WHERE image_id = object
            UNION SELECT sandbox_id FROM starts WHERE image_id = object
            UNION SELECT sandbox_id FROM attachments WHERE revision_id = object
            UNION SELECT sandbox_id FROM holds WHERE object_id = object)));
END $$;

-- Whose keys it takes to read these objects.
CREATE FUNCTION tenants_to_read(ids text[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT unnest(key_tenants || coalesce(tenant, tenant_by_use(id)))
        FROM objects WHERE id = ANY(ids));
END $$;

CREATE FUNCTION revisions_in(mounts jsonb) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT mount ->> 'revision_id' FROM jsonb_array_elements(mounts) AS mount);
END $$;

-- The root scope can name a tenant's template only by its id.
CREATE FUNCTION tenant_of_template(template text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT nullif(tenant_of(scope), '') FROM templates WHERE id = split_part(template, ':', 1)
$$;

UPDATE objects SET tenant = tenant_by_use(id);
UPDATE sandboxes s SET key_tenants = distinct_names(
    ARRAY[tenant_of(scope), tenant_of_template(template)] || tenants_to_read(
        revisions_in(mounts) || image_id || (SELECT image_id FROM starts WHERE sandbox_id = s.id)))
WHERE state <> 'deleted';
UPDATE objects o SET key_tenants = distinct_names(
    ARRAY(SELECT unnest(key_tenants) FROM sandboxes WHERE image_id = o.id)
    || ARRAY(SELECT tenant_of_template(template) FROM snapshots WHERE image_id = o.id)
    || tenants_to_read(revisions_in(mounts)));
DROP FUNCTION tenant_of_template;

CREATE FUNCTION name_key_tenants() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    sources text[] := array_remove(
        ARRAY[substr(NEW.operation ->> 'template_key', 2), NEW.operation ->> 'image_id'], '');
BEGIN
    NEW.key_tenants := ARRAY[tenant_of(NEW.scope)];
    IF array_remove(sources, NULL) <> '{}' OR NEW.mounts <> '[]' OR NEW.parent_id <> '' THEN
        NEW.key_tenants := distinct_names(NEW.key_tenants
            || tenants_to_read(sources || revisions_in(NEW.mounts))
            || (SELECT key_tenants FROM sandboxes WHERE id = NEW.parent_id));
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER name_key_tenants BEFORE INSERT ON sandboxes
    FOR EACH ROW EXECUTE FUNCTION name_key_tenants();

-- They stay after the hold: the VM goes on fetching from an object that has since been deleted.
CREATE FUNCTION add_key_tenants() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    needed text[] := distinct_names(tenants_to_read(ARRAY[NEW.object_id]));
BEGIN
    UPDATE sandboxes SET key_tenants = distinct_names(key_tenants || needed)
    WHERE id = NEW.sandbox_id AND NOT key_tenants @> needed;
    RETURN NULL;
END $$;
CREATE TRIGGER add_key_tenants AFTER INSERT ON holds
    FOR EACH ROW EXECUTE FUNCTION add_key_tenants();

CREATE TABLE erasures (
    tenant text PRIMARY KEY,
    owner integer NOT NULL -- the scheduler that drives it
);

CREATE FUNCTION refuse_erased() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    tenants text[] := ARRAY[tenant_of(NEW.scope)];
    erased text;
BEGIN
    IF TG_TABLE_NAME = 'sandboxes' THEN
        tenants := NEW.key_tenants;
    END IF;
    PERFORM pg_advisory_xact_lock_shared(hashtext('erasures'));
    SELECT tenant INTO erased FROM erasures WHERE tenant = ANY(tenants);
    IF FOUND THEN
        RAISE USING ERRCODE = 'WS001', MESSAGE = format('Tenant %s is being erased.', erased);
    END IF;
    RETURN NEW;
END $$;
-- Triggers fire in the order of their names, so this comes after `name_key_tenants`.
CREATE TRIGGER refuse_erased BEFORE INSERT OR UPDATE OF key_tenants ON sandboxes
    FOR EACH ROW EXECUTE FUNCTION refuse_erased();
CREATE TRIGGER refuse_erased BEFORE INSERT ON volumes FOR EACH ROW EXECUTE FUNCTION refuse_erased();
CREATE TRIGGER refuse_erased BEFORE INSERT ON templates
    FOR EACH ROW EXECUTE FUNCTION refuse_erased();

-- A later migration in this transaction could not alter a table with triggers pending.
SET CONSTRAINTS ALL IMMEDIATE;
SET CONSTRAINTS ALL DEFERRED;
