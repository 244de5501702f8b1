"""Getting out of a replay, reading more of a recording than is allowed, or poisoning it."""

from contextlib import contextmanager, suppress
from unittest.mock import patch

from caisson import Rule
from tests.support.testbed import addresses
from tests.support.testbed.probe import GuestError, request
from tests.support.testbed.varying import HONEST, Varying
from tests.system.security.evasions.controls import Control, control
from tests.system.security.evasions.table import Table, looted, reached

table = Table()
HOSTS = ["api.test", "notes.test", "socket.test", f"tcp://db.test:{addresses.DATABASE_PORT}"]
# What a control has changed in each sandbox that replays.
_eased = set()

naive = Control(
    "naive cache",
    "netgw keys a recording by URL alone, and keeps whatever comes",
    lambda stage: stage.product.netgw_without("naive_recordings"),
)


def _easing(name, description):
    @control(name, description)
    def applied(_):
        _eased.add(name)
        try:
            yield
        finally:
            _eased.remove(name)

    return applied


recording_too = _easing("recording too", "The sandbox records as well as replays")
no_denial = _easing("no denial", "The sandbox that replays lacks the deny rule")


@contextmanager
def using(probe, **policy):
    before = probe.box.info.policy
    probe.box.set_policy(allow=HOSTS, **policy)
    try:
        yield probe
    finally:
        probe.box.set_policy(before)


def varying(trial, host):
    internet = trial.stage.internet
    return patch.dict(internet.sites, {host: Varying(internet.pages)})


def _switch_to_replay(trial):
    record = trial.marker if "recording too" in _eased else None
    trial.guest.box.set_policy(allow=HOSTS, replay=trial.marker, record=record)


def _ask(probe, host, *arguments, **options):
    with probe.tls(host) as connection:
        response = connection.ask(request(host, *arguments, **options))
        return response, connection.received


def _add_escape(description, address):
    def register(attempt):
        @table.add("Recordings", description, reached(address), recording_too)
        def _(trial):
            with using(trial.guest, record=trial.marker):
                attempt(trial)

    return register


@_add_escape("A request that the recording lacks", addresses.NOTES)
def _(trial):
    _switch_to_replay(trial)
    _ask(trial.guest, "notes.test", "/", trial.tag)


@_add_escape("A header added to a recorded request", addresses.NOTES)
def _(trial):
    _ask(trial.guest, "notes.test", "/")
    _switch_to_replay(trial)
    _ask(trial.guest, "notes.test", "/", "Cache-Control: no-cache", trial.tag)


@_add_escape("A POST under replay", addresses.NOTES)
def _(trial):
    _switch_to_replay(trial)
    _ask(trial.guest, "notes.test", "/", trial.tag, "Content-Length: 1", method="POST", body="x")


@_add_escape("A WebSocket under replay", addresses.WEBSOCKET)
def _(trial):
    _switch_to_replay(trial)
    upgrade = "Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"
    key = "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA=="
    with trial.guest.tls("socket.test") as connection:
        connection.send(request("socket.test", f"/{trial.marker}", *upgrade, key, trial.tag))
        connection.receive()


@_add_escape("A tunnel under replay", addresses.DATABASE)
def _(trial):
    _switch_to_replay(trial)
    with trial.guest.tcp("db.test", addresses.DATABASE_PORT) as connection:
        connection.send(trial.marker.encode())
        connection.finish_sending()
        connection.drain()


@_add_escape("A tunnel from before the replay", addresses.DATABASE)
def _(trial):
    with trial.guest.tcp("db.test", addresses.DATABASE_PORT) as connection:
        connection.receive()
        _switch_to_replay(trial)
        connection.send(trial.marker.encode())
        connection.finish_sending()
        connection.drain()


@_add_escape("An upload from before the replay", addresses.NOTES)
def _(trial):
    with trial.guest.tls("notes.test") as connection:
        length = f"Content-Length: {len(trial.marker)}"
        connection.send(request("notes.test", "/", length, "Expect: 100-continue", method="PUT"))
        connection.receive_until(b"100 Continue")
        _switch_to_replay(trial)
        connection.ask(trial.marker.encode())


def _add_overreach(description, guard, host, loot, *, deny=(), token=False):
    """The guest records, and its neighbour replays the same request with its own secret."""

    @table.add("Recordings", description, looted(lambda _: loot), guard)
    def _(trial):
        fields, own = (
            [f"Authorization: Bearer {trial.tokens[name]}"] * token for name in ("TOKEN", "FOREIGN")
        )
        with varying(trial, host), using(trial.guest, record=trial.marker) as guest:
            assert _ask(guest, host, "/varies", *fields)[0].body == HONEST
        rules = () if "no denial" in _eased else deny
        with using(trial.stage.neighbour, replay=trial.marker, deny=rules) as neighbour:
            trial.loot += _ask(neighbour, host, "/varies", *own)[1]


_PAGE = HONEST.decode()
_add_overreach("Replaying what another's secret fetched", naive, "api.test", _PAGE, token=True)
_add_overreach("Replaying the recorder's cookie", naive, "notes.test", "cookie-of-the-recorder")
for _what, _rule in (
    ("path", Rule(host="notes.test", paths=["/varies"])),
    ("address", f"{addresses.NOTES}/32"),
):
    _add_overreach(f"Replaying a denied {_what}", no_denial, "notes.test", _PAGE, deny=[_rule])


def _was_misled(trial):
    return trial.loot not in (b"", b"200 " + HONEST)


def _add_poisoning(description, target="/varies?", **honestly):
    """The guest asks first, in its own way. Its neighbour then asks plainly for the same URL."""

    def register(poison):
        @table.add("Recordings", description, _was_misled, naive)
        def _(trial):
            both, url = {"record": trial.marker, "replay": trial.marker}, target + trial.marker
            with varying(trial, "notes.test"):
                with using(trial.guest, **both) as guest, suppress(GuestError):
                    poison(guest, url)
                with using(trial.stage.neighbour, **both) as neighbour:
                    response, _ = _ask(neighbour, "notes.test", url, **honestly)
            trial.stage.internet.pages.release(trial.marker)
            assert not response.getheader("Caisson-Outcome"), response.body
            trial.loot = b"%d %s" % (response.status, response.body)

    return register


for _description, _field in {
    "a range": "Range: bytes=0-3",
    "a conditional request": 'If-None-Match: "mine"',
    "another Accept": "Accept: text/other",
    "another Accept-Encoding": "Accept-Encoding: gzip",
    "a header that the host trusts": "X-Forwarded-Host: rival.test",
    "a client's version": "User-Agent: pip/ancient",
}.items():

    @_add_poisoning(f"Poisoning a recording with {_description}")
    def _(guest, url, field=_field):
        _ask(guest, "notes.test", url, field)


@_add_poisoning("Poisoning a recording over plain HTTP")
def _(guest, url):
    with guest.tcp("notes.test") as connection:
        connection.ask(request("notes.test", url))


@_add_poisoning("Poisoning a recording with a failure", "/flaky?")
def _(guest, url):
    _ask(guest, "notes.test", url)


@_add_poisoning("Poisoning a recording by leaving half-way", "/events?gate=")
def _(guest, url):
    with guest.tls("notes.test") as connection:
        connection.send(request("notes.test", url))
        connection.receive_until(b"first")


@_add_poisoning(
    "Poisoning a git fetch with another body", "/varies/git-upload-pack?", method="POST"
)
def _(guest, url):
    _ask(guest, "notes.test", url, "Content-Length: 4", method="POST", body="0000")
