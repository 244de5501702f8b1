"""Each request has one record, whichever service dies and when."""

import shutil

import pytest

from tests.support.testbed.ledger import eventually


def paths(box):
    return [record.path for record in box.records(method="GET")]


@pytest.mark.parametrize("spooled", [True, False], ids=["spool", "control: spool removed"])
def test_a_killed_gateway_neither_loses_nor_doubles_records(rig, guest, spooled):
    box = guest("api.test")
    box.curl("https://api.test/delivered")
    box.recorded(path="/delivered")
    with rig.vault.killed():
        box.curl("https://api.test/waiting")
        rig.netgw.kill()
    if not spooled:
        shutil.rmtree(rig.netgw.home.state("netgw") / "audit")
    rig.netgw.start()
    box.curl("https://api.test/later")
    box.recorded(path="/later")
    assert paths(box) == ["/delivered", *["/waiting"] * spooled, "/later"]


def test_a_commit_whose_answer_is_lost_is_not_repeated(rig, guest, tmp_path):
    box = guest("api.test")
    address = box.resolve("api.test")
    with rig.vault.killed(CAISSON_TEST_FAILPOINTS=str(tmp_path)):
        pass
    box.curl("https://api.test/first")
    box.recorded(path="/first")
    (tmp_path / "vault.after_record").touch()
    with box.tls("api.test", address=address) as connection:
        connection.sendall(b"GET /unanswered HTTP/1.1\r\nHost: api.test\r\n\r\n")
        box.recorded(path="/unanswered")
    assert eventually((tmp_path / "vault.after_record.reached").exists)
    with rig.vault.killed():
        pass
    box.curl("https://api.test/later")
    box.recorded(path="/later")
    assert paths(box) == ["/first", "/unanswered", "/later"]
