-- The root keys that an operator has shown a copy of, so that `caisson doctor` can ask for one.
CREATE TABLE root_key_copies (
    root_key_id text PRIMARY KEY,
    checked_at timestamptz NOT NULL DEFAULT now()
);
