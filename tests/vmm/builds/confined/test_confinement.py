"""What a build's parser cannot do once it is taken over. The control is the same process, free."""

import asyncio
import json
import os
import socket
import sys
from contextlib import closing
from pathlib import Path

import pytest

from caisson_vmm.builds.confined import parser, process
from caisson_vmm.builds.confined.channel import Message
from caisson_vmm.builds.confined.span import Span
from caisson_vmm.builds.oci.image_spec import OciConfig
from caisson_vmm.model.buildkit_report import Report
from caisson_vmm.model.errors import BuildError

pytestmark = pytest.mark.root


@pytest.fixture(scope="module")
def servers():
    probe = str(Path(__file__).with_name("probe.py"))
    with (
        closing(process.ForkServer(sys.executable, "-P", probe, "confined")) as confined,
        closing(process.ForkServer(sys.executable, "-P", probe, "free")) as free,
    ):
        yield {True: confined, False: free}


@pytest.fixture
def attempt(servers, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the bucket's")

    async def attempt(code, confined=True, given=None):
        monkeypatch.setattr(process, "SERVER", servers[confined])
        request = Message(data=f"import ctypes, os, socket\n{code}".encode(), descriptor=given)
        with closing(process.Confined("probe", tmp_path)) as probe:
            return (await probe.ask("run", request)).decode()

    return attempt


@pytest.mark.parametrize(
    "code",
    [
        "open('{folder}/chunk').read()",
        "open('{folder}/planted', 'w')",
        "os.listdir('/')",
        "os.stat('{folder}')",
        "open('/proc/{vmm}/environ').read()",
        "os.kill({vmm}, 0)",
        "socket.socket()",
        "socket.socket(socket.AF_UNIX)",
        "os.fork() or os._exit(0)",
        "os.setuid(0)",
        "assert not ctypes.CDLL(None).unshare(0x20000)",
    ],
)
async def test_it_is_refused(attempt, tmp_path, code):
    (tmp_path / "chunk").write_text("a tenant's")
    code = code.format(folder=tmp_path, vmm=os.getpid())
    assert await attempt(code) in ("PermissionError", "AssertionError")
    assert await attempt(code, confined=False) == "ok"


@pytest.mark.parametrize("how", ["connect(to)", "sendto(b'x', socket.MSG_FASTOPEN, to)"])
async def test_a_socket_that_it_is_given_reaches_no_other_address(attempt, how):
    with socket.create_server(("127.0.0.1", 0)) as other:
        code = f"to = {other.getsockname()}; socket.socket(fileno=given).{how}"
        for confined, outcome in [(True, "PermissionError"), (False, "ok")]:
            with socket.socket() as given:
                assert await attempt(code, confined, given.fileno()) == outcome


async def test_a_file_that_it_is_lent_cannot_be_written(attempt, tmp_path):
    code = "os.write(given, b'x')"
    with (tmp_path / "layer").open("w+b") as file:
        with parser._lent(Span.of(file)) as lent:
            assert await attempt(code, given=lent.descriptor) == "OSError"
        assert await attempt(code, given=file.fileno()) == "ok"


async def test_it_has_none_of_the_vmms_variables_and_bounded_memory(attempt):
    assert await attempt("answer = 'AWS_SECRET_ACCESS_KEY' in os.environ") == "ok False"
    assert await attempt("bytes(1 << 28)") == "ok"
    assert await attempt("bytes(1 << 31)") == "MemoryError"


async def test_one_that_will_not_end_is_killed(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "SERVER", servers[True])
    with closing(process.Confined("probe", tmp_path)) as probe:
        pid = (await probe.ask("run", Message(data=b"import os; answer = os.getpid()"))).split()[1]
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await probe.ask("run", Message(data=b"import time; time.sleep(600)"))
        folder = Path("/proc", pid.decode())
        assert folder.exists()
    async with asyncio.timeout(60):
        while folder.exists():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    "code",
    [
        "os._exit(0)",
        "reply = Message(data=bytes(33 << 20))",
        "reply = Message(['not', 'fields'])",
        "reply = Message({'error': 'x' * 5000})",
        "reply = Message({'error': 'x', 'wait': 'soon'})",
    ],
)
async def test_a_death_or_a_malformed_answer_fails_only_the_build(attempt, code):
    with pytest.raises(BuildError, match="has failed"):
        await attempt(code)
    assert await attempt("") == "ok"


async def test_its_words_reach_the_log_as_one_plain_line(attempt):
    with pytest.raises(BuildError) as raised:
        await attempt(r"reply = Message({'error': 'one\n\x1b[2Jtwo'})")
    assert raised.value.message == "one two"


async def test_shared_memory_counts_against_its_bound(attempt):
    code = "import mmap; mmap.mmap(-1, 1 << %d, mmap.MAP_SHARED)"
    assert await attempt(code % 28) == "ok"
    assert await attempt(code % 31) == "OSError"


def test_an_answer_of_too_many_values_is_not_read():
    def answer(count):
        return json.dumps({"config": {"Env": ["A=b"] * count}}).encode()

    assert len(parser._read(OciConfig, answer(100_000)).config.env) == 100_000
    with pytest.raises(BuildError, match="has failed"):
        parser._read(OciConfig, answer(300_000))


async def test_a_refusal_that_quotes_much_still_names_its_cause(tmp_path):
    report = json.dumps({"ask": "x" * 5000}).encode()
    with closing(parser.Parser(tmp_path)) as own, pytest.raises(BuildError, match="is malformed"):
        await own.parse(Report, report, "The report")
