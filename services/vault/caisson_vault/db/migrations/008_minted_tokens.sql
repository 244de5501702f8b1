-- One replica at a time mints a secret's token. No other tries before `mint_after`, which also
-- makes the pause after a failure. The token itself is in the secret's envelope.
ALTER TABLE secrets
    ADD COLUMN mint_lease text NOT NULL DEFAULT '',
    ADD COLUMN mint_after timestamptz,
    ADD COLUMN mint_error text NOT NULL DEFAULT '';
