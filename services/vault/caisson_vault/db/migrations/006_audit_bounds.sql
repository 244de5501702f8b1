-- Which bound a record counts against. Zero is none, so the records already stored all stay.
ALTER TABLE audit ADD COLUMN category smallint NOT NULL DEFAULT 0;
CREATE INDEX audit_by_tenant ON audit (split_part(scope, '/', 1), category, sequence);

-- Runs of records that a bound has removed: those past `after`, up to `last`.
CREATE TABLE audit_gaps (
    after bigint PRIMARY KEY,
    after_link bytea NOT NULL,
    last bigint NOT NULL UNIQUE,
    last_link bytea NOT NULL,
    seal bytea NOT NULL
);

-- The number of the newest record that the log has from each of the gateways' spools.
CREATE TABLE spools (
    worker_id text NOT NULL,
    id text NOT NULL,
    delivered bigint NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (worker_id, id)
) WITH (fillfactor = 20);

CREATE INDEX ON keys (scope);
