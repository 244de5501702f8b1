-- When the timeout falls or the retention ends. `expire_time` is the earlier of it and the lifetime.
ALTER TABLE sandboxes ADD COLUMN deadline timestamptz;
