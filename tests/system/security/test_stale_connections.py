"""A connection that has lost its other end fails at once, and no other does."""

from contextlib import closing

import pytest

# Each line of input has it say whether the outbound streams, and those inside, still stand.
READER = """
import select, socket, sys

def outbound(family, prefix):
    stream = socket.socket(family)
    stream.connect((prefix + socket.gethostbyname("api.test"), 80))
    stream.sendall(b"GET /events?gate=never HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n")
    seen = b""
    while b"first\\n\\n\\r\\n" not in seen:
        seen += stream.recv(4096)
    return stream

def state(stream, seconds):
    try:
        return "open" if not select.select([stream], [], [], seconds)[0] else repr(stream.recv(9))
    except ConnectionError:
        return "failed"

server = socket.create_server(("", 0))
inside = [
    socket.create_connection((address, server.getsockname()[1]))
    for address in ("127.0.0.1", "169.254.100.2")
]
streams = []
for line in sys.stdin:
    if line == "open\\n":
        streams = [outbound(socket.AF_INET, ""), outbound(socket.AF_INET6, "::ffff:")]
    seconds = 10 * (line == "wait\\n")
    print(*(state(each, seconds) for each in streams), *(state(each, 0) for each in inside))
"""
INTACT, CUT = "open open open open", "failed failed open open"


@pytest.fixture(scope="module")
def box(product):
    with product.sandbox(allow=["api.test"]) as box:
        yield box


@pytest.fixture(scope="module")
def reader(box):
    return box.processes.start(["python3", "-uc", READER], open_stdin=True)


def ask(process, word):
    process.send(f"{word}\n")
    text = ""
    with closing(process.output(timeout=120)) as output:
        while not text.endswith("\n"):
            text += next(output).data.decode()
    return text.strip()


def test_a_pause_and_a_snapshot_cut_nothing_and_every_copy_is_cut(product, box, reader):
    assert ask(reader, "open") == INTACT
    box.pause()
    snapshot = box.snapshot()
    assert ask(reader, "look") == INTACT
    offset = reader.offset
    (fork,) = box.fork()
    with fork, product.sandbox(snapshot) as made:
        assert ask(fork.processes.attach(reader.pid, offset=offset), "look") == CUT
        assert made.run("ss -Htn dport = :80", check=True).stdout == ""
    assert box.run("ss -Htn dport = :80").stdout.count("ESTAB") == 2
    box.rollback(snapshot)
    reader.offset = len(INTACT) + 1
    assert ask(reader, "look") == CUT


def test_a_suspend_cuts(box, reader):
    assert ask(reader, "open") == INTACT
    box.suspend()
    assert ask(reader, "look") == CUT


def test_a_crash_of_netgw_is_no_clean_end_of_a_stream(product, reader):
    assert ask(reader, "open") == INTACT
    with product.without("netgw"):
        assert ask(reader, "wait") == CUT
