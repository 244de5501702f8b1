import json
from urllib.parse import quote, urlencode

import pytest
from google.protobuf import json_format
from hypothesis import given
from hypothesis import strategies as st

from caisson_api.auth.api_keys import presented_key
from caisson_api.frontends.rest.mapping import has_json_body, parse_request, query_fields
from caisson_api.http.exchange import to_json
from caisson_api.model.http_status import http_status
from caisson_api.model.rpcs import RPCS
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import sandbox_pb2
from caisson_proto.api.v1.error_pb2 import ErrorReason

BY_NAME = {rpc.method.name: rpc for rpc in RPCS.values()}


def parse(name, /, query="", body=b"", **path):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return parse_request(BY_NAME[name], path, query.encode(), body)


def test_a_query_gives_repeated_enum_and_optional_fields():
    listing = parse(
        "ListSandboxes", "states=SANDBOX_STATE_PAUSED&labels=a%3Db&labels=c&page_size=5"
    )
    assert listing == sandbox_pb2.ListSandboxesRequest(
        states=["SANDBOX_STATE_PAUSED"], labels=["a=b", "c"], page_size=5
    )
    watch = parse("WatchEvents", "after=0&follow=True")
    assert watch.HasField("after")
    assert watch.follow


@pytest.mark.parametrize(
    "body",
    [
        b'{"shape": {"memory_mib": 256}}',
        b'{"shape": {"memoryMib": "256"}, "template": null}',
        b'\xef\xbb\xbf\r\n{"shape":\r\n {"memory_mib": 256}}\r\n',
    ],
)
def test_spellings_of_one_body_agree(body):
    assert parse("CreateSandbox", body=body) == sandbox_pb2.CreateSandboxRequest(
        shape={"memory_mib": 256}
    )


@pytest.mark.parametrize(
    ("name", "query", "body", "words"),
    [
        ("ListSandboxes", "pagesize=5", b"", "Did you mean page_size?"),
        ("ListSandboxes", "page_size=5&page_size=6", b"", "page_size: give it once"),
        ("ListSandboxes", "page_size=many", b"", "page_size"),
        ("ListSandboxes", "page_size=-1", b"", "page_size"),
        ("ListSandboxes", "states=paused", b"", "Did you mean SANDBOX_STATE_PAUSED?"),
        ("ListSandboxes", "page_token=%ff", b"", "UTF-8"),
        ("ListSandboxes", "", {"page_size": 5}, "from the query"),
        ("WatchEvents", "follow=perhaps", b"", "true or false"),
        ("WriteFile", "last=true", b"", "Unknown query parameter 'last'"),
        ("CreateSandbox", "template=data", b"", "from a JSON body"),
        ("CreateSandbox", "", [], "must be a JSON object"),
        ("CreateSandbox", "", {"shape": ""}, "shape must be a JSON object"),
        ("CreateSandbox", "", {"shape": {"cpu": 2}}, "Did you mean shape.cpus?"),
        ("CreateSandbox", "", {"secrets": "A"}, "secrets must be a JSON array"),
        ("CreateSandbox", "", {"env": {"A": 1}}, "env takes text"),
        ("CreateSandbox", "", b'{"scope": "a", "scope": "b"}', "twice"),
        ("CreateSandbox", "", {"idempotency_key": "a", "idempotencyKey": "b"}, "give it once"),
        ("CreateSandbox", "", b"[" * 100000, "ordinary depth"),
        ("SendInput", "", {"data": "hello, world!"}, "data must be base64"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(name, query, body, words):
    with pytest.raises(CaissonError) as refusal:
        parse(name, query, body)
    assert refusal.value.reason == Reason.INVALID_ARGUMENT
    assert words in refusal.value.message


def test_the_body_cannot_name_another_sandbox_than_the_path():
    assert parse("PauseSandbox", body={"sandboxId": "a"}, sandbox_id="a").sandbox_id == "a"
    with pytest.raises(CaissonError, match="differs"):
        parse("PauseSandbox", body={"sandboxId": "b"}, sandbox_id="a")


@pytest.mark.parametrize("value", [["hunter2"], {"a": "hunter2"}, "hunter2\ud800"])
def test_a_misshapen_secret_is_not_quoted(value):
    with pytest.raises(CaissonError) as refusal:
        parse("SetSecret", body={"value": value}, name="TOKEN")
    assert "hunter2" not in refusal.value.message


@pytest.mark.parametrize(
    "body",
    [{"on_timeout": "\ud800"}, {"\udfff": 1}, {"labels": {"\ud800": ""}}, {"template": "\ud800"}],
)
def test_half_a_surrogate_pair_is_refused_wherever_it_is(body):
    with pytest.raises(CaissonError, match="without its pair"):
        parse("CreateSandbox", body=body)


@given(st.text(), st.text())
def test_any_text_survives_the_path_and_the_query(sandbox_id, path):
    request = parse("StatFile", urlencode({"path": path}), sandbox_id=quote(sandbox_id, safe=""))
    assert (request.sandbox_id, request.path) == (sandbox_id, path)


@given(st.dictionaries(st.text(), st.text()))
def test_a_reply_is_one_line_that_reads_back(labels):
    sandbox = sandbox_pb2.Sandbox(labels=labels)
    assert len(to_json(sandbox).splitlines()) == 1
    assert json_format.Parse(to_json(sandbox), sandbox_pb2.Sandbox()) == sandbox


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
IN_JSON = SCALARS | st.just("\ud800")


def documents(message, depth=0):
    """Objects with the right keys and values of any type."""

    def values(field):
        inner = IN_JSON
        if field.message_type and depth < 3:
            inner |= documents(field.message_type, depth + 1)
        return inner | st.lists(inner, max_size=2)

    return st.fixed_dictionaries({}, optional={f.name: values(f) for f in message.fields})


@given(st.data())
def test_any_request_is_parsed_or_refused(data):
    for rpc in data.draw(st.lists(st.sampled_from(list(RPCS.values())), min_size=3, max_size=3)):
        query, body = "", b""
        if has_json_body(rpc):
            body = data.draw(documents(rpc.method.input_type))
        elif names := list(query_fields(rpc)):
            query = urlencode(data.draw(st.lists(st.tuples(st.sampled_from(names), SCALARS))))
        try:
            assert isinstance(parse(rpc.method.name, query, body), rpc.request)
        except CaissonError as error:
            assert error.reason == Reason.INVALID_ARGUMENT


def test_only_our_own_failures_are_status_500():
    internal = {
        name.removeprefix("ERROR_REASON_")
        for name, reason in ErrorReason.items()
        if http_status(CaissonError(reason, "")) == 500
    }
    assert internal == {"UNSPECIFIED", "INTERNAL", "TEMPLATE_BUILD_FAILED", "SNAPSHOT_CORRUPT"}


@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": "Bearer k"},
        {"authorization": " bearer   k "},
        {"x-api-key": "k"},
        {"x-api-key": "k", "authorization": "Basic of-a-proxy"},
    ],
)
def test_ways_to_present_a_key(headers):
    assert presented_key(headers) == "k"
