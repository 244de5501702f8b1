ALTER TABLE scopes ADD COLUMN api_rate text NOT NULL DEFAULT '';

-- Recent API calls. Not logged, so that counting one waits for no disk; a crash forgets them.
CREATE UNLOGGED TABLE call_meters (
    scope text COLLATE "C" PRIMARY KEY,
    slice_times float8[] NOT NULL DEFAULT '{}',
    slice_counts bigint[] NOT NULL DEFAULT '{}'
) WITH (fillfactor = 20);

CREATE INDEX ON keys (issuer_id);
