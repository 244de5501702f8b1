"""What needs each stored object, as a user knows it."""

from caisson_lib.database import Connection
from caisson_proto.api.v1.store_pb2 import Dependent

# Only those that are stored whole. An operation holds an object before it is written.
_DEPENDENTS = """
    SELECT 'sandbox' AS kind, id, '' AS name, scope FROM sandboxes
    WHERE state <> 'deleted' AND id IN (
        SELECT id FROM sandboxes WHERE image_id = $1
        UNION SELECT sandbox_id FROM checkpoints WHERE image_id = $1
        UNION SELECT sandbox_id FROM starts WHERE image_id = $1
        UNION SELECT sandbox_id FROM attachments WHERE revision_id = $1
        UNION SELECT sandbox_id FROM attachments JOIN volumes v ON v.id = volume_id
            WHERE v.revision_id = $1 AND NOT read_only
        UNION SELECT s.id FROM builds b
            JOIN template_tags g ON g.build_id = b.id
            JOIN templates t ON t.id = b.template_id
            JOIN sandboxes s ON s.state <> 'deleted' AND s.image_id IS NULL
                AND s.create_time >= g.update_time
                AND split_part(s.template, ':', 1) IN (t.id, t.name)
                AND coalesce(nullif(split_part(s.template, ':', 2), ''), 'default') = g.name
                AND tenant_of(t.scope) IN ('', tenant_of(s.scope))
            WHERE b.object_id = $1)
    UNION ALL SELECT 'snapshot', id, name, scope FROM snapshots WHERE image_id = $1
    UNION ALL SELECT 'volume', id, name, scope FROM volumes WHERE revision_id = $1
    UNION ALL SELECT 'template', t.id, t.name || ':' || g.name, t.scope FROM builds b
        JOIN template_tags g ON g.build_id = b.id JOIN templates t ON t.id = b.template_id
        WHERE b.object_id = $1
    UNION ALL SELECT 'recording', id, name, scope FROM recordings
        WHERE id = (SELECT recording_id FROM responses
            WHERE object_id = $1 AND claimed_until IS NULL)
    ORDER BY 1, 2, 3"""


async def of_object(connection: Connection, object_id: str) -> list[Dependent]:
    """A sandbox does not record its template's build, so that is told by the tag's age."""
    return [Dependent(**row) for row in await connection.fetch(_DEPENDENTS, object_id)]


async def page_of_objects(connection: Connection, after: str, limit: int) -> list[str]:
    query = "SELECT id FROM objects WHERE id > $1 ORDER BY id LIMIT $2"
    return [row[0] for row in await connection.fetch(query, after, limit)]
