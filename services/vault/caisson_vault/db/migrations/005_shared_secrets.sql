ALTER TABLE secrets ADD COLUMN shared boolean NOT NULL DEFAULT false;

-- Until now every scope below a secret could use it. Members of header sets never reached down.
UPDATE secrets SET shared = true WHERE name NOT LIKE 'headers.%';
