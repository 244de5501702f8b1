"""How long a sandbox holds each lock that all replicas share, which bounds the rate of any cluster.

A row's lock cannot be seen, but the weak lock on its table can, and lasts as long. With one call at
a time, no one waits, so whoever has the second has the first.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from caisson_bench.scale.cluster import Cluster

_TABLES = {
    "placement": "scheduler.fleet",
    "the root account": "scheduler.accounts",
    "the event counter": "scheduler.event_range",
    "the audit log's head": "vault.audit_ends",
}


def held_milliseconds(
    cluster: Cluster, call: Callable[[], object], seconds: float
) -> dict[str, float]:
    """For each call, by looking at pg_locks about every millisecond while it is repeated."""
    tables = ", ".join(f"'{table}'::regclass" for table in _TABLES.values())
    script = f"""CREATE FUNCTION pg_temp.looks() RETURNS SETOF oid[] LANGUAGE plpgsql AS $$ BEGIN
            WHILE clock_timestamp() < now() + make_interval(secs => {seconds}) LOOP
                PERFORM pg_sleep(0.001);
                RETURN NEXT ARRAY(SELECT relation FROM pg_locks
                    WHERE mode IN ('RowShareLock', 'RowExclusiveLock'));
            END LOOP;
        END $$;
        SELECT avg((wanted = ANY(held))::integer)
        FROM pg_temp.looks() AS held, unnest(ARRAY[{tables}]) WITH ORDINALITY AS _ (wanted, number)
        GROUP BY number ORDER BY number"""
    calls, started = 0, time.monotonic()
    with ThreadPoolExecutor(1) as thread:
        shares = thread.submit(cluster.sql, script)
        while not (calls and shares.done()):
            call()
            calls += 1
        each = (time.monotonic() - started) * 1000 / calls
    return {
        name: float(share) * each
        for name, share in zip(_TABLES, shares.result().split(), strict=True)
    }
