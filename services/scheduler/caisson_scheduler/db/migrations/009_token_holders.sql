-- The keys that have fetched a sandbox's access token. A signed URL names neither.
CREATE TABLE token_holders (
    sandbox_id text REFERENCES sandboxes ON DELETE CASCADE,
    key_id text,
    time timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (sandbox_id, key_id)
);
