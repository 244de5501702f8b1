"""Who may log in to the private PostgreSQL, and what each owns."""

from caisson_lib.base.home import Home
from caisson_lib.model.roles import SUPERUSER, role_of

# Each has a schema of its name.
_OWNERS = ("scheduler", "vault")

# An earlier release, or a restore of a dump, leaves everything to the superuser.
_HAND_OVER = """
DO $$ DECLARE item record; BEGIN
    IF to_regrole('{role}') IS NULL THEN CREATE ROLE {role} LOGIN; END IF;
    IF to_regnamespace('{schema}') IS NULL THEN CREATE SCHEMA {schema}; END IF;
    FOR item IN
        SELECT 'SCHEMA' AS kind, nspname::text AS name, nspowner AS owner, oid AS schema
            FROM pg_namespace
        UNION ALL SELECT 'TABLE', oid::regclass::text, relowner, relnamespace FROM pg_class
            WHERE relkind IN ('r', 'p', 'v', 'm') OR relkind = 'S' AND NOT EXISTS (
                SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass
                    AND objid = pg_class.oid AND deptype IN ('a', 'i'))
        UNION ALL SELECT 'ROUTINE', oid::regprocedure::text, proowner, pronamespace FROM pg_proc
        UNION ALL SELECT 'TYPE', oid::regtype::text, typowner, typnamespace FROM pg_type
            WHERE typtype IN ('d', 'e', 'r')
                OR typrelid IN (SELECT oid FROM pg_class WHERE relkind = 'c')
    LOOP
        IF item.schema = '{schema}'::regnamespace AND item.owner <> '{role}'::regrole THEN
            EXECUTE format('ALTER %s %s OWNER TO {role}', item.kind, item.name);
        END IF;
    END LOOP;
END $$
"""


def statements() -> str:
    """One to a line, for a server in single-user mode."""
    each = (_HAND_OVER.format(role=role_of(owner), schema=owner) for owner in _OWNERS)
    first = ("SET search_path = pg_catalog", "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    return "".join(" ".join(statement.split()) + "\n" for statement in (*first, *each))


def login_files(home: Home, server_uid: int) -> dict[str, str]:
    """The kernel says who calls. Root may be any role, and a service only its own.

    PostgreSQL wants a name for each uid, so the server has a passwd file of its own.
    """
    roles = {role_of(owner): home.uid(owner) for owner in _OWNERS}
    accounts = {"root": 0, "postgres": server_uid, **roles}
    logins = [("root", SUPERUSER), *((name, role) for role in roles for name in ("root", role))]
    return {
        "passwd": "".join(f"{n}:x:{uid}:{uid}::/:/bin/false\n" for n, uid in accounts.items()),
        "hba": "local all all peer map=callers\n",
        "ident": "".join(f"callers {name} {role}\n" for name, role in logins),
    }
