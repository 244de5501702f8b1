"""Signatures against the worked examples in S3's API reference, and against botocore."""

from contextlib import nullcontext
from itertools import pairwise
from urllib.parse import quote

import botocore.auth
import pytest
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.policy import Host
from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.policy.secret import Secret
from caisson_netgw.protocols.http import HttpRequest, field
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.secrets.aws import requests, sigv4
from caisson_netgw.secrets.aws.chunks import ChunkSigner
from caisson_netgw.secrets.held_body import BodyBudget, Hold
from caisson_proto.vault.v1.gateway_pb2 import AwsKey, GrantedSecret

KEY = AwsKey(id="AKIAIOSFODNN7EXAMPLE", secret="wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY")
WHEN = b"20130524T000000Z"
BLANK = b"0" * 64
PLACEHOLDER = "caisson_placeholder_" + "a" * 32


def claim(service=b"s3", *signed):
    return sigv4.Claim(PLACEHOLDER.encode(), b"us-east-1", service, frozenset(signed), False)


def request(target, headers, method=b"PUT"):
    fields = [field(name.encode(), value.encode()) for name, value in headers.items()]
    return HttpRequest(method, target.encode(), b"1.1", fields)


def body(pieces, signatures, ending):
    lines = [
        b"%x;chunk-signature=%s\r\n" % (len(p), s) for p, s in zip(pieces, signatures, strict=True)
    ]
    return b"\r\n".join(line + piece for line, piece in zip(lines, pieces, strict=True)) + ending


def signed_again(sent, cuts=(), *, trailers=True):
    """The example of a chunked upload with a trailer."""
    headers = {
        "Host": "s3.amazonaws.com",
        "x-amz-storage-class": "REDUCED_REDUNDANCY",
        "x-amz-content-sha256": requests.SIGNED_TRAILERS.decode(),
        "Content-Encoding": "aws-chunked",
        "x-amz-decoded-content-length": "66560",
        "x-amz-trailer": "x-amz-checksum-crc32c",
    }
    signer = sigv4.Signer(KEY, claim(b"s3", b"content-encoding"), WHEN)
    signer.request(request("/examplebucket/chunkObject.txt", headers), requests.SIGNED_TRAILERS)
    assert signer.latest == b"106e2a8a18243abcf37539882f36619c00e2dfc72633413f02d3b74544bfeb8e"
    chunks = ChunkSigner(signer, Hold(BodyBudget()), trailers=trailers)
    edges = pairwise([0, *sorted(cuts), len(sent)])
    return b"".join(out for a, b in edges for out in chunks.feed(sent[a:b])) + chunks.end()


PIECES = [b"a" * 65536, b"a" * 1024, b""]
NEAR_A_HEADER = st.integers(0, 100) | st.integers(65600, 65750) | st.integers(66700, 66940)


@given(st.lists(NEAR_A_HEADER, max_size=8), st.sampled_from([b"\r\n", b"\n\r\n"]))
def test_chunks_and_trailers_get_the_signatures_of_the_example_however_they_are_cut(cuts, line_end):
    ending = b"x-amz-checksum-crc32c:sOO8/Q==" + line_end + b"x-amz-trailer-signature:%s\r\n\r\n"
    wanted = [
        b"b474d8862b1487a5145d686f57f013e54db672cee1c953b3010fb58501ef5aa2",
        b"1c1344b170168f8e65b41376b44b20fe354e373826ccbbe2c1d40a8cae51e5c7",
        b"2ca2aba2005185cf7159c6277faf83795951dd77a3a99e6e65d5c9f85863f992",
    ]
    last = b"d81f82fc3505edab99d459891051a732e8730629a2e4a59689829ca17fe2e435"
    sent = body(PIECES, [BLANK] * 3, ending % BLANK)
    assert signed_again(sent, cuts) == body(PIECES, wanted, ending % last)


@given(st.integers(0, 190), st.integers(0, 3), st.binary(max_size=3), st.lists(st.integers(0, 200)))
def test_a_damaged_body_is_refused_or_keeps_its_length(at, removed, added, cuts):
    whole = body([b"0123456789", b""], [BLANK] * 2, b"\r\n")
    sent = whole[:at] + added + whole[at + removed :]
    try:
        assert len(signed_again(sent, cuts, trailers=False)) == len(sent)
    except (BadMessage, Refusal):
        assert sent != whole


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"1" * 200,
        body([b"x"], [BLANK], b"\r\n"),
        body([b""], [BLANK], b"\r\n"),
        body([b""], [BLANK], b"a:b\r\n" * 1000),
        b"1;chunk-signature=%s\r\nxyz" % BLANK,
    ],
)
def test_a_body_that_is_not_whole_is_refused(sent):
    with pytest.raises(BadMessage):
        signed_again(sent)


def test_a_chunk_too_large_to_hold_is_refused():
    with pytest.raises(Refusal):
        signed_again(b"ffffffff;chunk-signature=%s\r\n" % BLANK)


TEXT = st.text("aZ0 .~-_/%+=&é:*", max_size=6)


@given(
    st.sampled_from(["s3", "sqs"]),
    st.lists(TEXT | st.sampled_from([".", ".."]), max_size=4),
    st.lists(st.tuples(TEXT.filter(bool), TEXT), max_size=4),
    st.text("ab \t", max_size=8),
)
def test_a_request_is_signed_as_botocore_signs_it(service, segments, query, note):
    target = "/" + "/".join(quote(each, "") for each in segments)
    target += "?" * bool(query) + "&".join(f"{quote(n, '')}={quote(v, '')}" for n, v in query)
    headers = {"Host": "h", "X-Note": note, "X-Amz-Content-Sha256": "UNSIGNED-PAYLOAD"}
    ours = sigv4.Signer(KEY, claim(service.encode(), b"x-note"), WHEN)
    ours.request(request(target, headers), sigv4.UNSIGNED)

    kind = botocore.auth.S3SigV4Auth if service == "s3" else botocore.auth.SigV4Auth
    theirs = kind(Credentials(KEY.id, KEY.secret), service, "us-east-1")
    asked = AWSRequest("PUT", f"https://h{target}", headers | {"X-Amz-Date": WHEN.decode()})
    asked.context["timestamp"] = WHEN.decode()
    text = theirs.string_to_sign(asked, theirs.canonical_request(asked))
    assert ours.latest.decode() == theirs.signature(text, asked)


@pytest.mark.parametrize(
    ("host", "target", "source", "allowed"),
    [
        ("s3.test", "/shop/open/x", "shop/open/y", True),
        ("s3.test", "/shop/open/x", "/shop%2Fopen%2Fy?versionId=1", True),
        ("s3.test", "/shop/open/x", "/shop/closed/y", False),
        ("s3.test", "/shop/open/x", "/shop/open/../closed", False),
        ("s3.test", "/shop/open/x", "/open/y", False),
        ("shop.s3.test", "/open/x", "/shop/open/y", True),
        ("shop.s3.test", "/open/x", "/shop/closed/y", False),
        ("shop.s3.test", "/open/x", "/other/open/y", False),
    ],
)
def test_a_copy_s_source_must_be_within_the_bound_paths(host, target, source, allowed):
    binding = {"hosts": [host], "paths": [target.removesuffix("/x")]}
    signing = requests.Signing(Secret(GrantedSecret(binding=binding), PLACEHOLDER), claim())
    for asked in (
        request(target, {"X-Amz-Copy-Source": source}),
        request(f"{target}?x-amz-copy-source={quote(source, '')}", {}),
    ):
        with nullcontext() if allowed else pytest.raises(Refusal):
            requests.check_signing(asked, signing, Host(host), 443)
