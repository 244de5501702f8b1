-- Which bound a record counts against. Zero is none, so the records already stored all stay.
ALTER TABLE audit ADD COLUMN category smallint NOT NULL DEFAULT 0;
CREATE INDEX audit_by_tenant ON audit (split_part(scope, '/', 1), category, sequence);
