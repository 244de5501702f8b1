import asyncio
import socket
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.observability import metrics
from caisson_lib.observability.metrics import exposition, gauge, reporting
from caisson_lib.service import metrics_server
from caisson_lib.service.metrics_server import serve_metrics, status_for

SCRAPE = b"GET /metrics HTTP/1.1\r\nhost: a\r\n\r\n"


async def page():
    return b"figures"


async def ask(port, request=SCRAPE):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(request)
        with suppress(ConnectionError):
            return await reader.read()
        return b""
    finally:
        writer.close()


@given(st.integers(0, len(SCRAPE)), st.binary(max_size=8))
def test_any_head_gets_a_status(at, noise):
    head = SCRAPE[:at] + noise + SCRAPE[at:]
    assert status_for(head) in (200, 400, 404)
    assert status_for(head) != 200 or b"/metrics" in head


async def test_only_a_scrape_gets_the_figures():
    async with serve_metrics("127.0.0.1", 0, page) as port:
        assert b" 404 " in await ask(port, SCRAPE.replace(b"metrics", b"other"))
        assert b" 400 " in await ask(port, b"nonsense\r\n\r\n")
        assert await ask(port, SCRAPE.replace(b": a", b": " + b"a" * 20000)) == b""
        assert (await ask(port)).endswith(b"\r\n\r\nfigures")


async def test_silent_peers_are_few_and_are_dropped(monkeypatch):
    monkeypatch.setattr(metrics_server, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(metrics_server, "TIMEOUT_SECONDS", 2)
    async with serve_metrics("127.0.0.1", 0, page) as port:
        silent = [await asyncio.open_connection("127.0.0.1", port) for _ in range(2)]
        assert await ask(port) == b""
        for reader, writer in silent:
            assert await reader.read() == b""
            writer.close()
        assert (await ask(port)).endswith(b"figures")


async def test_scrapes_that_come_together_collect_once(monkeypatch):
    monkeypatch.setattr(metrics_server, "FRESH_SECONDS", 3600)
    taken = []

    async def counted():
        taken.append(1)
        await asyncio.sleep(0.01)
        return b"figures"

    async with serve_metrics("127.0.0.1", 0, counted) as port:
        replies = await asyncio.gather(*(ask(port) for _ in range(8)))
    assert all(reply.endswith(b"figures") for reply in replies)
    assert len(taken) == 1


async def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(SystemExit, match=f"port {port} .* in use.*metrics.port"):
            async with serve_metrics("127.0.0.1", port, page):
                pass


@pytest.mark.parametrize("trouble", [CaissonError(Reason.UNAVAILABLE, "Away."), KeyError(), None])
async def test_a_collector_that_fails_or_hangs_affects_no_other(trouble, monkeypatch):
    monkeypatch.setattr(metrics, "_COLLECT_SECONDS", 0.01)

    async def sound():
        return [gauge("things", "Things.", 7)]

    async def troubled():
        raise trouble or await asyncio.Future()

    with reporting(sound):
        with reporting(troubled):
            text = await exposition("api", "1")
        assert b'caisson_things{component="api"} 7.0' in text
        assert b'caisson_census_ok{component="api"} 0.0' in text
        assert b'caisson_census_ok{component="api"} 1.0' in await exposition("api", "1")
