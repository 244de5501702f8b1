ALTER TABLE workers
    ADD generation integer NOT NULL DEFAULT 0, -- of its certificate
    ADD life bigint NOT NULL DEFAULT 0,
    ADD start_id text NOT NULL DEFAULT '',
    ADD platform text NOT NULL DEFAULT '',
    ADD online_since timestamptz NOT NULL DEFAULT now(),
    ADD draining text NOT NULL DEFAULT '' CHECK (draining IN ('', 'drain', 'leave')),
    ADD condemned boolean NOT NULL DEFAULT false, -- this life gets no further lease
    ADD lost_time timestamptz, -- when its last lease has run out
    ADD removed boolean NOT NULL DEFAULT false; -- the row stays, to refuse its certificates

-- Where an image was made, and so where it can run with its memory.
ALTER TABLE objects ADD platform text NOT NULL DEFAULT '';

-- Creates that have asked for the pool, each counting for less as it ages.
ALTER TABLE pools ADD demand float8 NOT NULL DEFAULT 0;

CREATE INDEX warm_machines_ready ON warm_machines (template, cpus, memory_mib, disk_mib, create_time)
    WHERE filler IS NULL;
CREATE INDEX warm_machines_placed ON warm_machines (worker_id);
