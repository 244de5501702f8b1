ALTER TABLE snapshots ADD COLUMN ends_with_sandbox boolean NOT NULL DEFAULT false;
CREATE INDEX ON snapshots (sandbox_id) WHERE ends_with_sandbox;
