-- The tenant in whose share the pool is kept. Null for one that is asked for, but not kept.
ALTER TABLE pools ADD tenant text;

CREATE TABLE pool_uses (
    tenant text,
    template text,
    cpus bigint,
    memory_mib bigint,
    disk_mib bigint,
    use_time timestamptz NOT NULL,
    popularity float8 NOT NULL, -- as `pools.demand`, but it ages more slowly
    PRIMARY KEY (tenant, template, cpus, memory_mib, disk_mib)
);
INSERT INTO pool_uses SELECT '', template, cpus, memory_mib, disk_mib, use_time, 1 FROM pools;
