"""Users' templates and their tags. A change to tags holds the template's row."""

from collections.abc import Sequence
from typing import NamedTuple

import asyncpg

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Connection
from caisson_lib.model.scopes import lineage, within
from caisson_proto.api.v1.template_pb2 import Template, TemplateTag
from caisson_scheduler.model.ids import is_name, new_id
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.template_names import BUILT, DEFAULT_TAG

MAX_PER_SCOPE = 1000
MAX_TAGS = 256
_VISIBLE = "(in_scope(scope, $1) OR (shared AND in_scope($1, scope)))"


class TemplateVersion(NamedTuple):
    """A build that sandboxes can start from."""

    build_id: str
    object_id: str
    shape: Shape

    @property
    def key(self) -> str:
        return BUILT + self.object_id


def _parse(row: asyncpg.Record) -> Template:
    return Template(
        id=row["id"],
        name=row["name"],
        scope=row["scope"],
        shared=row["shared"],
        create_time=row["create_time"],
    )


def not_found(name: str) -> CaissonError:
    return CaissonError(
        Reason.TEMPLATE_NOT_FOUND,
        f"There is no template {name[:260]!r}. `caisson template ls` shows those that exist.",
    )


async def ensure(connection: Connection, name: str, scope: str) -> str:
    """Gives the template's id, and holds its row."""
    template_id: str = await connection.fetchval(
        """INSERT INTO templates (id, name, scope) VALUES ($1, $2, $3)
        ON CONFLICT (name, scope) DO UPDATE SET name = $2 RETURNING id""",
        new_id(),
        name,
        scope,
    )
    count = await connection.fetchval("SELECT count(*) FROM templates WHERE scope = $1", scope)
    if count > MAX_PER_SCOPE:
        raise CaissonError(
            Reason.LIMIT_EXCEEDED, f"A scope can have {MAX_PER_SCOPE} templates. Delete some."
        )
    return template_id


async def find(connection: Connection, name: str, visible: str, scope: str) -> Template | None:
    """By an id that `visible` may see, or by name: in `scope`, else the nearest shared above."""
    if not is_name(name):
        return None
    row = await connection.fetchrow(
        f"""SELECT * FROM templates WHERE (id = $2 AND {_VISIBLE})
            OR (name = $2 AND scope = ANY($4) AND (scope = $3 OR shared))
        ORDER BY id = $2 DESC, length(scope) DESC LIMIT 1""",
        visible,
        name,
        scope,
        lineage(scope),
    )
    return _parse(row) if row else None


async def require(connection: Connection, name: str, scope: str) -> Template:
    if template := await find(connection, name.strip(), scope, scope):
        return template
    raise not_found(name)


async def require_own(connection: Connection, name: str, scope: str) -> Template:
    """One that the scope may change. Holds its row."""
    template = await require(connection, name, scope)
    if not within(template.scope, scope):
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            f"Template {template.name!r} is shared by a scope above this key's, and only a key of "
            "that scope can change it.",
        )
    if not await lock(connection, template.id):
        raise not_found(name)
    return template


async def lock(connection: Connection, template_id: str) -> bool:
    query = "SELECT true FROM templates WHERE id = $1 FOR NO KEY UPDATE"
    return bool(await connection.fetchval(query, template_id))


async def all_visible(connection: Connection, scope: str) -> list[Template]:
    query = f"SELECT * FROM templates WHERE {_VISIBLE} ORDER BY name, scope"
    return [_parse(row) for row in await connection.fetch(query, scope)]


async def add_tags(connection: Connection, templates: Sequence[Template]) -> dict[str, str]:
    """Fills in their tags. Gives the key of each one's default version, by the template's id."""
    by_id = {template.id: template for template in templates}
    rows = await connection.fetch(
        """SELECT t.*, cpus, memory_mib, disk_mib, object_id FROM template_tags t
        JOIN builds b ON b.id = build_id WHERE t.template_id = ANY($1) ORDER BY name""",
        list(by_id),
    )
    for row in rows:
        tag = TemplateTag(
            name=row["name"],
            build_id=row["build_id"],
            shape=Shape(row["cpus"], row["memory_mib"], row["disk_mib"]).to_proto(),
            update_time=row["update_time"],
        )
        by_id[row["template_id"]].tags.append(tag)
    return {r["template_id"]: BUILT + r["object_id"] for r in rows if r["name"] == DEFAULT_TAG}


async def version(connection: Connection, template: Template, tag: str | None) -> TemplateVersion:
    """A tagged build's id serves as a tag too."""
    tag = DEFAULT_TAG if tag is None else tag
    row = is_name(tag) and await connection.fetchrow(
        """SELECT b.id, object_id, cpus, memory_mib, disk_mib FROM template_tags t
        JOIN builds b ON b.id = build_id WHERE t.template_id = $1 AND $2 IN (name, b.id)
        ORDER BY name = $2 DESC LIMIT 1""",
        template.id,
        tag,
    )
    if not row:
        raise CaissonError(
            Reason.TEMPLATE_NOT_FOUND,
            f"Template {template.name!r} has no finished build with the tag {tag[:128]!r}. "
            "`caisson template ls` shows its tags, and `caisson template builds` its builds.",
        )
    return TemplateVersion(row[0], row[1], Shape(*row[2:]))


async def names_by_key(connection: Connection, keys: Sequence[str]) -> dict[str, str]:
    """`name`, or `name:tag`, for each of the workers' keys that stands for a tagged build."""
    rows = await connection.fetch(
        """SELECT DISTINCT ON (object_id) object_id, t.name, g.name FROM builds b
        JOIN templates t ON t.id = b.template_id JOIN template_tags g ON g.build_id = b.id
        WHERE object_id = ANY($1) ORDER BY object_id, g.name <> $2, g.name""",
        [key.removeprefix(BUILT) for key in keys if key.startswith(BUILT)],
        DEFAULT_TAG,
    )
    return {BUILT + key: name if tag == DEFAULT_TAG else f"{name}:{tag}" for key, name, tag in rows}


async def tag(connection: Connection, template_id: str, build_id: str, tags: Sequence[str]) -> None:
    await connection.execute(
        """INSERT INTO template_tags SELECT $1, unnest($2::text[]), $3
        ON CONFLICT (template_id, name) DO UPDATE SET build_id = $3, update_time = now()""",
        template_id,
        tags,
        build_id,
    )
    query = "SELECT count(*) FROM template_tags WHERE template_id = $1"
    if await connection.fetchval(query, template_id) > MAX_TAGS:
        raise CaissonError(
            Reason.LIMIT_EXCEEDED, f"A template can have {MAX_TAGS} tags. Remove some."
        )
    await _release_untagged(connection, template_id)


async def untag(connection: Connection, template_id: str, tags: Sequence[str]) -> None:
    query = "DELETE FROM template_tags WHERE template_id = $1 AND name = ANY($2)"
    await connection.execute(query, template_id, tags)
    await _release_untagged(connection, template_id)


async def share(connection: Connection, template_id: str, shared: bool) -> None:
    await connection.execute("UPDATE templates SET shared = $2 WHERE id = $1", template_id, shared)


async def delete(connection: Connection, template_id: str) -> None:
    await connection.execute("DELETE FROM templates WHERE id = $1", template_id)


async def drop_outdated_pools(connection: Connection) -> None:
    await connection.execute(
        """DELETE FROM pools WHERE starts_with(template, $1)
            AND NOT EXISTS (SELECT FROM builds WHERE object_id = substr(template, 2))""",
        BUILT,
    )


async def _release_untagged(connection: Connection, template_id: str) -> None:
    await connection.execute(
        """UPDATE builds b SET object_id = NULL
        WHERE template_id = $1 AND state = 'ready' AND object_id IS NOT NULL
            AND NOT EXISTS (SELECT FROM template_tags WHERE build_id = b.id)""",
        template_id,
    )
