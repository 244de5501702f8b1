-- Links that sign a browser in. Only the ticket, which is not stored, opens `sealed_key`.
CREATE TABLE tickets (
    digest bytea PRIMARY KEY,
    key_id text NOT NULL REFERENCES keys ON DELETE CASCADE,
    sealed_key bytea NOT NULL,
    expires_at timestamptz NOT NULL
);
