import time

from caisson_lib.base.errors import Reason
from caisson_proto.api.v1 import audit_pb2
from caisson_vault.audit import reader
from tests.support.vault import refused, request_record

DENIED = audit_pb2.AUDIT_OUTCOME_DENIED


async def pages(vault, **fields):
    found = [await vault.SearchAudit(**fields)]
    while token := found[-1].next_page_token:
        found.append(await vault.SearchAudit(page_token=token, **fields))
    return found


async def search(vault, **fields):
    return [record.sequence for page in await pages(vault, **fields) for record in page.records]


async def test_each_condition_narrows_a_search_and_text_stays_text(vault):
    await vault.log(
        request_record(path="/100%25/a_b", time={"seconds": 100}),
        request_record(path="/100x25/axb", time={"seconds": 200}, outcome=DENIED),
        request_record("other", host="example.com", port=8443, path="/It's\\É"),
        request_record(host="notexample.com", kind=audit_pb2.AUDIT_KIND_DNS, outcome=DENIED),
    )
    await vault.secret()
    for fields, expected in [
        ({}, [5, 4, 3, 2, 1]),
        ({"text": "%"}, [1]),
        ({"text": "a_b"}, [1]),
        ({"text": ".*"}, []),
        ({"text": "\0"}, []),
        ({"text": " it's\\é\r\n"}, [3]),
        ({"text": "get https://API.example.com/100"}, [2, 1]),
        ({"text": "example.com:8443/it"}, [3]),
        ({"text": "secret.set"}, [5]),
        ({"host": " Example.COM. "}, [3]),
        ({"host": "*.example.com"}, [2, 1]),
        ({"outcomes": [DENIED]}, [4, 2]),
        ({"outcomes": [DENIED], "kinds": [audit_pb2.AUDIT_KIND_REQUEST]}, [2]),
        ({"since": {"seconds": 100}, "until": {"seconds": 200}}, [1]),
        ({"since": {"seconds": 101}}, [5, 4, 3, 2]),
        ({"sandbox_id": "other"}, [3]),
        ({"after": 3}, [5, 4]),
    ]:
        assert await search(vault, page_size=2, **fields) == expected, fields
    for fields, words in [
        ({"host": "https://example.com/"}, "search for it as text"),
        ({"page_token": "1:-4"}, "next_page_token"),
        ({"since": {"seconds": 2}, "until": {"seconds": 1}}, "Swap"),
    ]:
        with refused(Reason.INVALID_ARGUMENT, words):
            await vault.SearchAudit(**fields)


async def test_a_call_reads_a_bounded_stretch_and_only_its_own_tenants(vault, monkeypatch):
    await vault.log(request_record(scope="acme/x", path="/needle"), request_record(scope="acme"))
    await vault.log(*[request_record("busy", scope="acme2")] * 2100)
    (page,) = await pages(vault, text="needle")
    assert ([record.sequence for record in page.records], page.cursor) == ([1], 2102)

    monkeypatch.setattr(reader, "MAX_SEARCHED", 1000)
    assert [len(page.records) for page in await pages(vault, text="needle")] == [0, 0, 1]
    assert await search(vault, page_size=700) == list(range(2102, 0, -1))
    tenant = vault.admin_of("acme")
    assert [len(page.records) for page in await pages(tenant)] == [2]
    assert await search(vault.admin_of("acme/x")) == [1]
    assert await search(tenant, sandbox_id="busy") == []
    with refused(Reason.PERMISSION_DENIED):
        await tenant.SearchAudit(scope="acme2")

    await vault.secret()
    assert len(await pages(vault, since={"seconds": int(time.time()) + 7200})) == 1
