"""Which sandboxes have stored objects of another shape than their own. A trigger notes them."""

from caisson_lib.database import Connection


async def is_reshaped(connection: Connection, sandbox_id: str) -> bool:
    query = "SELECT reshaped FROM sandboxes WHERE id = $1"
    return bool(await connection.fetchval(query, sandbox_id))
