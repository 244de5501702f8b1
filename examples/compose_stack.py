"""Starts a Compose stack with PostgreSQL, and tries a migration on a fork of the running stack.

    python examples/compose_stack.py

The stack is in shop/. Its images are pulled once, and its database never restarts.
"""

import sys
from pathlib import Path

from caisson import CaissonError, Sandbox

STACK = Path(__file__).with_name("shop")
ORDERS = """
CREATE TABLE orders (id serial, item text);
INSERT INTO orders (item) VALUES ('tea'), ('rope');
"""
MIGRATION = "DELETE FROM orders WHERE item = 'rope'; UPDATE orders SET item = upper(item);"


def compose(box: Sandbox, *arguments: str) -> None:
    box.run(["docker", "compose", *arguments], cwd="shop", timeout="15m", check=True)


def sql(box: Sandbox, statements: str) -> None:
    compose(box, "exec", "-T", "db", "psql", "-U", "postgres", "-c", statements)


def page(box: Sandbox) -> str:
    """A port that a container publishes is a port of the sandbox."""
    with box.ports.http(8080, timeout=60) as web:
        return web.get("/").raise_for_status().text.strip()


def main() -> None:
    with Sandbox.create("docker", allow=["docker"], lifetime="1h") as box:
        box.files.upload(STACK, "shop")
        compose(box, "up", "--wait")
        sql(box, ORDERS)
        print(f"at first: {page(box)}")

        (fork,) = box.fork()
        with fork:
            sql(fork, MIGRATION)
            print(f"in the fork: {page(fork)}")
        print(f"in the original: {page(box)}")

        # The request wakes it.
        box.suspend()
        print(f"after a suspend: {page(box)}")


if __name__ == "__main__":
    try:
        main()
    except CaissonError as error:
        sys.exit(str(error))
