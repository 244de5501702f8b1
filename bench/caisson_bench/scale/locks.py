"""For what share of the time each lock is held, by looking at pg_locks every other millisecond.

Only locks that exclude others count. A row's lock cannot be seen, but the weak lock on its table
can, and lasts at least as long.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from caisson_bench.scale.cluster import Cluster

_ADVISORY = "locktype = 'advisory' AND mode = 'ExclusiveLock' AND"
_WRITTEN = "mode = 'RowExclusiveLock' AND relation ="
_LOCKED = "mode IN ('RowShareLock', 'RowExclusiveLock') AND relation ="
# A lock goes by the first that fits it. Of several locks with one name, the busiest counts.
_LOCKS = {
    "the busiest worker": f"{_ADVISORY} objsubid = 2 AND classid = 2",
    "a quota's busiest slot": f"{_ADVISORY} objsubid = 2 AND classid BETWEEN 100 AND 115",
    # A scheduler holds one of class 1 for life, to show that it lives.
    "any other advisory key": f"{_ADVISORY} (objsubid, classid) <> (2, 1)",
    "the accounts": f"{_LOCKED} 'scheduler.accounts'::regclass",
    "the event counter": f"{_LOCKED} 'scheduler.event_range'::regclass",
    "the list of pools": f"{_WRITTEN} 'scheduler.pools'::regclass",
    "the audit log's head": f"{_WRITTEN} 'vault.audit_ends'::regclass",
    "notifications": "locktype = 'object' AND classid = 'pg_database'::regclass AND objid = 0",
}
_WAITING = "waiting"


class Shares(NamedTuple):
    held: dict[str, float]
    # In which some transaction waited for a lock, whether it is named here or not.
    waiting: float


def _script() -> str:
    cases = " ".join(f"WHEN {test} THEN '{n}'" for n, test in enumerate(_LOCKS.values()))
    return f"""CREATE FUNCTION pg_temp.looks() RETURNS SETOF text[] LANGUAGE plpgsql AS $$ BEGIN
            LOOP
                PERFORM pg_sleep(0.002);
                RETURN NEXT ARRAY(SELECT DISTINCT CASE WHEN NOT granted THEN '{_WAITING}'
                    ELSE CASE {cases} END || ' ' || concat(classid, ':', objid) END FROM pg_locks
                    WHERE mode <> 'AccessShareLock');
                EXIT WHEN (SELECT is_called FROM stop_looking);
            END LOOP;
        END $$;
        WITH looks AS MATERIALIZED (SELECT * FROM pg_temp.looks() AS seen)
        SELECT split_part(lock, ' ', 1), count(*)::float8 / (SELECT count(*) FROM looks)
        FROM looks, unnest(seen) AS lock WHERE lock IS NOT NULL GROUP BY lock ORDER BY 2"""


def shares_during(cluster: Cluster, work: Callable[[], object]) -> Shares:
    # A sequence, since a transaction sees its changes at once.
    cluster.sql("CREATE SEQUENCE stop_looking")
    with ThreadPoolExecutor(1) as thread:
        looked = thread.submit(cluster.sql, _script())
        try:
            work()
        finally:
            cluster.sql("SELECT nextval('stop_looking')")
    cluster.sql("DROP SEQUENCE stop_looking")
    most = {key: float(share) for key, share in (n.split("|") for n in looked.result().split())}
    held = {name: most.get(str(number), 0) for number, name in enumerate(_LOCKS)}
    return Shares(held, most.get(_WAITING, 0))
