"""The parsers and translations behind E2B's in-sandbox API."""

import asyncio
import base64
import gzip
import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import Headers

from caisson_api.frontends.e2b.envd import envelopes
from caisson_api.frontends.e2b.envd.bodies import PIECE_BYTES, Form, file_name, gunzipped
from caisson_api.frontends.e2b.envd.events import Translator
from caisson_api.frontends.e2b.envd.sandbox import basic_user
from caisson_api.frontends.e2b.envd.transfers import attributes_of
from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.model.http_status import BodyTooLargeError
from caisson_proto.api.v1.process_pb2 import ProcessEvent

sizes = st.integers(1, 40)
names = st.text(st.characters(min_codepoint=32, codec="utf-8", exclude_characters='"\\'))
contents = st.lists(st.sampled_from([b"\r", b"\n", b"\r\n--", b"--", b"edge", b"x"])).map(b"".join)
forms = st.lists(
    st.tuples(names.filter(bool), contents.filter(lambda data: b"--edge" not in data)),
    min_size=1,
    max_size=4,
)


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


async def arriving(data, size):
    for piece in cut(data, size):
        yield piece


def inflate(data, size):
    async def pieces():
        return [piece async for piece in gunzipped(arriving(data, size))]

    return asyncio.run(pieces())


def as_form(files):
    headers = {"content-type": "multipart/form-data; boundary=edge"}
    parts = [("file", each) for each in files]
    return httpx.Request("POST", "/", files=parts, headers=headers).read()


def read_form(data, size):
    async def files():
        form, found = Form(arriving(data, size), b"edge"), []
        while (name := await form.next_file()) is not None:
            found.append((name, b"".join([piece async for piece in form.content()])))
        return found

    return asyncio.run(files())


def stdout_events(data, size):
    translator = Translator(terminal=False)
    events = [*(ProcessEvent(stdout=piece) for piece in cut(data, size)), ProcessEvent(exited={})]
    *output, end = (each for event in events for each in translator.translate(event))
    assert "end" in end
    return [base64.b64decode(each["data"]["stdout"]) for each in output]


@given(st.lists(st.dictionaries(st.text(), st.text(), max_size=2), max_size=4), sizes)
def test_envelopes_survive_any_split(documents, size):
    decoder = envelopes.Decoder()
    pieces = cut(b"".join(map(envelopes.encode, documents)), size)
    assert [json.loads(each) for piece in pieces for each in decoder.feed(piece)] == documents
    decoder.finish()


@given(st.binary(max_size=12))
def test_other_bytes_are_refused_or_all_accounted_for(data):
    decoder = envelopes.Decoder()
    try:
        payloads = list(decoder.feed(data))
        decoder.finish()
    except (E2bError, BodyTooLargeError):
        return
    assert sum(len(payload) + 5 for payload in payloads) == len(data)


file_names = st.text('a"\\\r\n\t;= é%', min_size=1)


@given(file_names)
def test_a_name_survives_httpxs_escapes(name):
    assert read_form(as_form([(name, b"")]), 50) == [(name, b"")]


@given(file_names)
def test_a_name_survives_htmls_escapes(name):
    escaped = name.replace('"', "%22").replace("\r", "%0D").replace("\n", "%0A")
    assert file_name(f'form-data; name="file"; filename="{escaped}"', b"----form") == name


@pytest.mark.parametrize(
    ("rest", "name"),
    [("filename=a.txt", "a.txt"), (r'filename="a\"b"', 'a"b'), ('filename="a"; name="file"', "a")],
)
def test_other_ways_to_give_a_name(rest, name):
    assert file_name(f"form-data; {rest}", b"edge") == name


def test_a_huge_envelope_is_refused_by_its_head():
    with pytest.raises(BodyTooLargeError):
        list(envelopes.Decoder().feed(b"\0\xff\xff\xff\xff"))


@given(st.one_of(st.text().map(str.encode), st.binary()), st.integers(1, 5))
def test_output_decodes_event_by_event_as_it_does_whole(data, size):
    events = stdout_events(data, size)
    assert b"".join(events) == data
    assert "".join(each.decode(errors="replace") for each in events) == data.decode(
        errors="replace"
    )


def test_a_guest_may_claim_any_signal():
    (event,) = Translator(False).translate(ProcessEvent(exited={"signal": 2**32 - 1}))
    assert event["end"]["exitCode"] == -1


@given(st.lists(st.binary(), min_size=1, max_size=3), sizes)
def test_gzip_members_survive_any_split(members, size):
    assert b"".join(inflate(b"".join(map(gzip.compress, members)), size)) == b"".join(members)


@given(st.binary(), st.data())
def test_gzip_that_is_cut_short_is_refused(content, data):
    packed = gzip.compress(content)
    with pytest.raises(E2bError, match="cut short"):
        inflate(packed[: data.draw(st.integers(0, len(packed) - 1))], 7)


@pytest.mark.parametrize("length", [PIECE_BYTES, 40 * PIECE_BYTES + 1])
def test_well_compressed_data_comes_out_in_small_pieces(length):
    pieces = inflate(gzip.compress(bytes(length)), 1 << 20)
    assert (sum(map(len, pieces)), max(map(len, pieces))) == (length, PIECE_BYTES)


@given(forms, sizes)
def test_a_form_survives_any_split(files, size):
    assert read_form(as_form(files), size) == files


@given(forms, st.data())
def test_a_form_that_is_cut_short_is_refused(files, data):
    whole = as_form(files).removesuffix(b"\r\n")
    with pytest.raises(E2bError):
        read_form(whole[: data.draw(st.integers(0, len(whole) - 1))], 7)


@given(names.filter(lambda name: ":" not in name))
def test_the_user_is_read_from_basic_authorization(name):
    assert basic_user(f"Basic {base64.b64encode(f'{name}:'.encode()).decode()}") == name
    with pytest.raises(E2bError):
        basic_user(f"Basic !{name}")


@pytest.mark.parametrize(
    ("key", "value"), [("", "x"), ("k" * 247, "x"), ("k", "é"), ("k", "x" * 4096)]
)
def test_metadata_that_a_file_cannot_hold_is_refused(key, value):
    with pytest.raises(E2bError, match="etadata"):
        attributes_of(Headers({f"x-metadata-{key}": value}))
