-- Columns of type bytea that are not keys or digests hold protobuf messages.

-- Everything encrypted: secrets' values, the authority's key and the audit log's key.
CREATE TABLE envelopes (
    label text PRIMARY KEY,
    root_key_id text NOT NULL,
    wrapped_key bytea NOT NULL,
    ciphertext bytea NOT NULL
);

CREATE TABLE keys (
    id text PRIMARY KEY,
    position bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    digest bytea NOT NULL UNIQUE,
    name text NOT NULL,
    scope text COLLATE "C" NOT NULL,
    role integer NOT NULL,
    issuer_id text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz,
    revoked_at timestamptz
);

-- Numbers secrets, their revisions, and limits, so that none is ever used twice.
CREATE SEQUENCE serials;

CREATE TABLE scopes (
    path text COLLATE "C" PRIMARY KEY,
    ceiling bytea,
    updated_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE limits (
    id bigint PRIMARY KEY DEFAULT nextval('serials'),
    scope text COLLATE "C" NOT NULL REFERENCES scopes ON DELETE CASCADE,
    secret text NOT NULL,
    per_sandbox boolean NOT NULL,
    rate text NOT NULL,
    budget bigint,
    UNIQUE (scope, secret, per_sandbox)
);

CREATE TABLE secrets (
    scope text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    id bigint NOT NULL UNIQUE DEFAULT nextval('serials'),
    revision bigint NOT NULL DEFAULT nextval('serials'),
    version bigint NOT NULL DEFAULT 1,
    label text NOT NULL REFERENCES envelopes,
    binding bytea NOT NULL,
    rate text NOT NULL,
    budget bigint,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (scope, name)
);

-- The use of a secret or a limit. `sandbox_id` is empty unless the limit counts each on its own.
CREATE TABLE meters (
    owner bigint NOT NULL,
    sandbox_id text NOT NULL,
    uses bigint NOT NULL,
    slice_times float8[] NOT NULL,
    slice_counts bigint[] NOT NULL,
    PRIMARY KEY (owner, sandbox_id)
) WITH (fillfactor = 50);
CREATE INDEX ON meters (sandbox_id);

CREATE TABLE grants (
    sandbox_id text PRIMARY KEY,
    scope text COLLATE "C" NOT NULL,
    worker_id text NOT NULL,
    policy bytea NOT NULL
);

-- It outlives its secret, so that a revoked one never gives way to a namesake further up.
CREATE TABLE granted_secrets (
    sandbox_id text NOT NULL REFERENCES grants ON DELETE CASCADE,
    name text COLLATE "C" NOT NULL,
    secret_scope text COLLATE "C" NOT NULL,
    placeholder text NOT NULL,
    PRIMARY KEY (sandbox_id, name)
);

CREATE TABLE audit (
    sequence bigint PRIMARY KEY,
    scope text COLLATE "C" NOT NULL,
    sandbox_id text COLLATE "C" NOT NULL,
    body bytea NOT NULL,
    link bytea NOT NULL
);
CREATE INDEX ON audit (sandbox_id, sequence);

-- The chain's two ends. Every writer locks or swaps `head`, which puts all changes in one order.
CREATE TABLE audit_ends (
    name text PRIMARY KEY CHECK (name IN ('start', 'head')),
    sequence bigint NOT NULL DEFAULT 0,
    link bytea NOT NULL DEFAULT '',
    seal bytea NOT NULL DEFAULT ''
);
INSERT INTO audit_ends (name) VALUES ('start'), ('head');
