-- `preempted` says what a sandbox was doing when it was suspended for its worker's want of memory:
-- `busy`, `idle` or `paused`. It counts only with `wake_after_start`, by which it keeps its quota.
ALTER TABLE sandboxes
    ADD COLUMN reserve_memory boolean NOT NULL DEFAULT false,
    ADD COLUMN preempted text NOT NULL DEFAULT '';
