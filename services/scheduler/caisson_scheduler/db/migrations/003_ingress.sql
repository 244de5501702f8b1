ALTER TABLE sandboxes ADD COLUMN ingress jsonb NOT NULL DEFAULT '{}';
