"""The stack of examples/shop: a build, PostgreSQL, and a web server that reads from it."""

import asyncio
from pathlib import Path

import asyncpg
import pytest

from tests.support.installation import PATIENCE
from tests.support.size import only_full
from tests.system.docker.commands import sh

pytestmark = [pytest.mark.slow, only_full]

STACK = Path(__file__).parents[3] / "examples/shop"
STARTED = "SELECT pg_postmaster_start_time()"


def sql(box, statement):
    async def ask(host, port):
        connection = await asyncpg.connect(host=host, port=port, user="postgres", timeout=PATIENCE)
        try:
            return await connection.fetchval(statement)
        finally:
            await connection.close()

    with box.ports.forward(5432) as address:
        return asyncio.run(ask(*address))


def page(box):
    with box.ports.http(8080, timeout=PATIENCE) as web:
        return web.get("/").raise_for_status().text.strip()


def test_a_stack_survives_a_fork_and_a_suspend(product):
    with product.sandbox("docker", allow=["docker"]) as box:
        box.files.upload(STACK, "shop")
        sh(box, "docker compose up --wait", cwd="shop")
        sql(box, "CREATE TABLE orders AS SELECT 1 AS id, 'tea' AS item")
        started = sql(box, STARTED)

        (fork,) = box.fork()
        with fork:
            sql(fork, "INSERT INTO orders VALUES (2, 'rope')")
            assert (page(box), page(fork)) == ("tea", "tea, rope")
            assert sql(fork, STARTED) == started

        box.suspend()
        assert page(box) == "tea"
        assert sql(box, STARTED) == started
        sh(box, "docker compose down", cwd="shop")
