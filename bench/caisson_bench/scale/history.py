"""Ended sandboxes by the million, copied in SQL from one that was made and deleted by calls."""

from caisson_bench.scale.cluster import Cluster

TABLES = ("sandboxes", "events", "requests", "token_holders")
# Less than the day for which idempotency keys are kept, so that none is pruned during a run.
_SPAN = "interval '20 hours'"


def add_ended(cluster: Cluster, count: int) -> None:
    """Each has a label of its own, its events, the keys of its calls and a holder of its token."""
    varied = {
        "id": "ended.id",
        "labels": "jsonb_build_object('job', number::text)",
        "create_time": "ended.time",
        "update_time": "ended.time",
        "wake_time": "ended.time",
    }
    columns = cluster.sql(
        """SELECT column_name FROM information_schema.columns
        WHERE (table_schema, table_name, is_identity, is_generated)
            = ('scheduler', 'sandboxes', 'NO', 'NEVER')"""
    ).split()
    cluster.sql(
        f"""CREATE TEMPORARY TABLE model AS SELECT * FROM sandboxes WHERE state = 'deleted' LIMIT 1;
        CREATE TEMPORARY TABLE steps AS
            SELECT row_number() OVER (ORDER BY sequence) AS step, count(*) OVER () AS steps, *
            FROM events WHERE sandbox_id = (SELECT id FROM model);
        CREATE TEMPORARY TABLE ended AS
            SELECT number, left(md5(number::text), 20) AS id,
                now() - {_SPAN} * (1 - number::float8 / {count}) AS time
            FROM generate_series(1, {count}) AS number;
        ANALYZE model, steps, ended;

        INSERT INTO sandboxes ({", ".join(columns)})
        SELECT {", ".join(varied.get(name, f"model.{name}") for name in columns)}
        FROM ended, model ORDER BY number;

        INSERT INTO events (sequence, time, sandbox_id, scope, kind, state, detail)
        SELECT (SELECT newest FROM event_range) + (number - 1) * steps + step,
            ended.time, id, scope, kind, state, detail
        FROM ended, steps ORDER BY 1;
        UPDATE event_range SET newest = (SELECT max(sequence) FROM events);

        INSERT INTO requests (key, fingerprint, operation_id, sandbox_id, result_ids, create_time)
        SELECT sha256((id || kind)::bytea), sha256(id::bytea), left(md5(id || kind), 20),
            id, ARRAY[id], ended.time
        FROM ended, steps;

        INSERT INTO token_holders (sandbox_id, key_id, time) SELECT id, 'bench', time FROM ended;
        """
    )


def stored_bytes(cluster: Cluster) -> dict[str, int]:
    """Of each table that history is kept in, with its indexes."""
    return {name: int(cluster.sql(f"SELECT pg_total_relation_size('{name}')")) for name in TABLES}
