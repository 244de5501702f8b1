CREATE TABLE templates (
    id text PRIMARY KEY,
    name text NOT NULL,
    scope text NOT NULL,
    shared boolean NOT NULL DEFAULT false,
    create_time timestamptz NOT NULL DEFAULT now(),
    UNIQUE (name, scope)
);

CREATE TABLE builds (
    id text PRIMARY KEY,
    position bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    template_id text NOT NULL REFERENCES templates ON DELETE CASCADE,
    state text NOT NULL DEFAULT 'waiting',
    tags text[] NOT NULL,
    shared boolean,
    cpus bigint NOT NULL,
    memory_mib bigint NOT NULL,
    disk_mib bigint NOT NULL,
    object_id text REFERENCES objects, -- while it is being built, and then while it has a tag
    owner integer, -- the scheduler that runs it, until its sandbox is gone
    error text NOT NULL DEFAULT '',
    failed_step text NOT NULL DEFAULT '',
    create_time timestamptz NOT NULL DEFAULT now(),
    end_time timestamptz
);
CREATE INDEX ON builds (template_id, position);
CREATE INDEX builds_objects ON builds (object_id) WHERE object_id IS NOT NULL;
CREATE INDEX builds_owned ON builds (owner) WHERE owner IS NOT NULL;
CREATE TRIGGER release AFTER DELETE OR UPDATE OF object_id ON builds
    FOR EACH ROW WHEN (OLD.object_id IS NOT NULL) EXECUTE FUNCTION release_object('object_id');

CREATE TABLE template_tags (
    template_id text REFERENCES templates ON DELETE CASCADE,
    name text,
    build_id text NOT NULL REFERENCES builds ON DELETE CASCADE,
    update_time timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (template_id, name)
);
CREATE INDEX ON template_tags (build_id);

CREATE TABLE build_lines (
    build_id text REFERENCES builds ON DELETE CASCADE,
    number integer, -- from 0, with no gap
    line bytea NOT NULL, -- a BuildLogLine
    PRIMARY KEY (build_id, number)
);
