-- A token's key is never stored: its bearer proves it in the TLS handshake.
CREATE TABLE join_tokens (
    id text PRIMARY KEY,
    uses_left integer NOT NULL CHECK (uses_left >= 0),
    expires_at timestamptz NOT NULL
);

-- A row outlasts its worker, so that the next one of that name gets a higher generation.
CREATE TABLE members (
    name text PRIMARY KEY,
    generation integer NOT NULL,
    public_key bytea NOT NULL,
    token_id text NOT NULL,
    dismissed boolean NOT NULL
);
