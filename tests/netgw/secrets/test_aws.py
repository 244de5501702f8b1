"""boto3 holds only placeholders. A real S3 server, or else botocore's own signer, is the judge."""

import base64
import gzip
import json
import random
import re
import zlib
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from io import BytesIO

import boto3
import botocore.auth
import brotli
import pytest
from boto3.s3.transfer import TransferConfig
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError
from botocore.parsers import ResponseParserError

from caisson_proto.api.v1 import audit_pb2 as audit
from tests.support.gateway import receive
from tests.support.seaweedfs import BUCKET
from tests.support.size import size
from tests.support.testbed.ledger import eventually
from tests.support.testbed.s3 import HOST, s3_host

KEY = {
    "AccessKeyId": "ASIAREALKEYID",
    "SecretAccessKey": "the/real+secret/access/key",
    "SessionToken": "FwoGZXIvYXdzE+session/token" * 20 + "==",
}
BLANK = "0" * 64


@pytest.fixture(scope="module")
def server(rig, needs_download):
    with s3_host(rig.internet) as running:
        yield running


@pytest.fixture
def box(server, holding):
    value = "\r\n".join(f"export {name}={text}" for name, text in server.env.items())
    return holding(HOST, value=value, kind="aws")


def client(box, service="s3", host=HOST, **config):
    return boto3.client(
        service,
        endpoint_url=f"https://{host}",
        region_name="us-east-1",
        aws_access_key_id=box.grant.aliases["TOKEN_ACCESS_KEY_ID"],
        aws_secret_access_key=box.grant.aliases["TOKEN_SECRET_ACCESS_KEY"],
        verify=str(box.rig.root),
        config=Config(proxies={}, retries={"total_max_attempts": 1}, **config),
    )


def signed(box, service="s3", *names, day="20130524"):
    """A signature of the guest's, of which only the form matters."""
    credential = f"{box.placeholder}/{day}/us-east-1/{service}/aws4_request"
    listed = ";".join(names or ["host"])
    header = f"AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders={listed}, Signature={BLANK}"
    return {"Authorization": header}


@pytest.mark.parametrize(
    ("sent", "config"),
    [
        ("STREAMING-UNSIGNED-PAYLOAD-TRAILER", {}),
        ("UNSIGNED-PAYLOAD", {"s3": {"payload_signing_enabled": False}}),
        ("[0-9a-f]{64}", {"s3": {"payload_signing_enabled": True}}),
    ],
)
def test_objects_go_up_and_come_down(box, server, sent, config):
    if config:
        config = config | {"request_checksum_calculation": "when_required"}
    s3, hashes = client(box, **config), []
    s3.meta.events.register(
        "before-send.s3.PutObject",
        lambda request, **_: hashes.append(request.headers["X-Amz-Content-SHA256"].decode()),
    )
    data = random.Random(1).randbytes(300_000)
    keys = [f"{box.id}/{name}" for name in ("plain", "a b+c=d&e", "ü/€%41", "t~(x)*!'", "q?r#s")]
    for key in keys:
        s3.put_object(Bucket=BUCKET, Key=key, Body=data, Metadata={"note": "two  spaces"})
        assert s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() == data
    assert len(hashes) == len(keys) and all(re.fullmatch(sent, each) for each in hashes)
    # The gateway asks for a wider range than the one that the guest signed.
    part = s3.get_object(Bucket=BUCKET, Key=keys[0], Range="bytes=1000-1999")["Body"].read()
    assert part == data[1000:2000]
    listed = s3.list_objects_v2(Bucket=BUCKET, Prefix=f"{box.id}/a b+")["Contents"]
    assert [each["Key"] for each in listed] == [keys[1]]
    s3.delete_objects(Bucket=BUCKET, Delete={"Objects": [{"Key": key} for key in keys]})
    assert box.rig.vault.GetSecret(name="TOKEN", scope=box.scope).secret.uses == 2 * len(keys) + 3
    requests = box.records(kind=audit.AUDIT_KIND_REQUEST)
    assert {(*each.secrets, each.reason) for each in requests} == {("TOKEN", "")}


def test_a_multipart_upload_and_a_copy(box):
    s3, data, back = client(box), random.Random(2).randbytes(11 << 20), BytesIO()
    parts = TransferConfig(multipart_threshold=5 << 20, multipart_chunksize=5 << 20)
    s3.upload_fileobj(BytesIO(data), BUCKET, box.id, Config=parts)
    s3.copy_object(Bucket=BUCKET, Key=f"{box.id}-2", CopySource=f"{BUCKET}/{box.id}")
    s3.download_fileobj(BUCKET, f"{box.id}-2", back, Config=parts)
    assert back.getvalue() == data


def test_the_server_does_check_signatures(server, holding):
    wrong = server.env | {"AWS_SECRET_ACCESS_KEY": "not the secret key"}
    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        client(holding(HOST, value=json.dumps(wrong), kind="aws")).list_objects_v2(Bucket=BUCKET)


def test_a_presigned_url_works_in_the_sandbox_and_holds_no_credential(box, server, web):
    s3, where = client(box, signature_version="s3v4"), {"Bucket": BUCKET, "Key": f"{box.id} x"}
    assert web.request("PUT", s3.generate_presigned_url("put_object", where), b"hi").status == 200
    url = s3.generate_presigned_url("get_object", where | {"ResponseContentType": "a/b; c=d"})
    assert web.request("GET", url).data == b"hi"
    assert not any(each in url for each in server.env.values())
    old = client(box, signature_version="s3").generate_presigned_url("get_object", where)
    refused = web.request("GET", old)
    assert refused.status == 400 and b"s3v4" in refused.data


def chunked(pieces, ending):
    for piece in pieces:
        yield b"%x;chunk-signature=%s\r\n%s\r\n" % (len(piece), BLANK.encode(), piece)
    yield b"0;chunk-signature=%s\r\n%s" % (BLANK.encode(), ending)


def put_chunked(box, web, pieces, *, trailer):
    headers = signed(box) | {
        "Content-Encoding": "aws-chunked",
        "X-Amz-Content-Sha256": "STREAMING-AWS4-HMAC-SHA256-PAYLOAD" + "-TRAILER" * trailer,
        "X-Amz-Decoded-Content-Length": str(sum(map(len, pieces))),
    }
    ending = b"\r\n"
    if trailer:
        headers["X-Amz-Trailer"] = "x-amz-checksum-crc32"
        checksum = base64.b64encode(zlib.crc32(b"".join(pieces)).to_bytes(4))
        lines = b"x-amz-checksum-crc32:%s\r\nx-amz-trailer-signature:%s\r\n\r\n"
        ending = lines % (checksum, BLANK.encode())
    headers["Content-Length"] = str(sum(map(len, chunked(pieces, ending))))
    return web.request(
        "PUT", f"https://{HOST}/{BUCKET}/{box.id}", chunked(pieces, ending), headers=headers
    )


@pytest.mark.parametrize("trailer", [False, True])
def test_signed_chunks_are_signed_again(box, web, trailer):
    pieces = [random.Random(n).randbytes(n) for n in (65536, 8192, 1 << 20, 17)]
    response = put_chunked(box, web, pieces, trailer=trailer)
    assert response.status == 200, response.data
    assert client(box).get_object(Bucket=BUCKET, Key=box.id)["Body"].read() == b"".join(pieces)


def test_a_streamed_upload_is_not_held(rig, box, web):
    put_chunked(box, web, [bytes(65536)] * 16, trailer=False)
    before, readings = rig.netgw.resident_bytes(), []
    pieces = [bytes(65536)] * 16 * size(usual=96, full=1024)
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(put_chunked, box, web, pieces, trailer=False)
        while not upload.done():
            readings.append(rig.netgw.resident_bytes())
            wait([upload], 0.1)
    assert upload.result().status == 200
    assert max(readings) - before < 24 << 20


def botocore_agrees(arrived, service):
    header = arrived.header("authorization")
    names = re.search(r"SignedHeaders=(\S+),", header)[1].split(";")
    headers = {name: arrived.header(name) or arrived.header(":authority") for name in names}
    request = AWSRequest(
        arrived.sent_method, f"https://api.test{arrived.target}", headers, arrived.body
    )
    request.context["timestamp"] = arrived.header("x-amz-date")
    kind = botocore.auth.S3SigV4Auth if service == "s3" else botocore.auth.SigV4Auth
    signer = kind(Credentials(*KEY.values()), service, "us-east-1")
    signature = signer.signature(
        signer.string_to_sign(request, signer.canonical_request(request)), request
    )
    assert {"host", "x-amz-date", "x-amz-security-token"} <= set(names)
    assert arrived.header("x-amz-security-token") == KEY["SessionToken"]
    return f"Credential={signer.scope(request)}," in header and header.endswith(signature)


def test_other_services_and_a_session_token(rig, holding, web):
    box = holding("api.test", value=json.dumps({"Credentials": KEY}), kind="aws")
    model = f"arn:aws:bedrock:us-east-1:1:inference-profile/{box.id}:0"
    calls = {
        "bedrock": lambda: client(box, "bedrock-runtime", "api.test").invoke_model(
            modelId=model, body=b"x" * 500_000
        ),
        "dynamodb": lambda: client(box, "dynamodb", "api.test").describe_table(TableName=box.id),
        "lambda": lambda: client(box, "lambda", "api.test").list_functions(Marker=f"{box.id} +/="),
        "s3": lambda: client(box, "s3", "api.test").head_object(Bucket="b", Key=f"{box.id}//./a b"),
        "execute-api": lambda: web.request(
            "POST",
            f"https://api.test/{box.id}//a%2Fb/?b=2&a=&a-b=1&b=1",
            iter([b"of no ", b"known length"]),
            headers=signed(box, "execute-api", "x-gone") | {"Expect": "100-continue"},
        ),
    }
    for service, call in calls.items():
        with suppress(ResponseParserError):
            call()
        arrived = rig.internet.ledger.marked(box.id)[-1]
        assert botocore_agrees(arrived, service), arrived.text
        assert box.placeholder not in arrived.text and KEY["SecretAccessKey"] not in arrived.text
        assert not arrived.header("x-amz-date").startswith("2013")


def test_services_that_issue_credentials_must_be_named(holding, web):
    def status(box, service):
        return web.request("POST", "https://api.test/", b"x", headers=signed(box, service)).status

    box = holding("api.test", value=json.dumps(KEY), kind="aws")
    assert [status(box, name) for name in ("sts", "IAM", "s3express", "sqs")] == [403] * 3 + [200]
    box = holding("api.test", value=json.dumps(KEY), kind="aws", options={"services": "STS, s3"})
    web.clear()
    assert [status(box, name) for name in ("sts", "sqs")] == [200, 403]


def test_what_is_held_for_a_sandbox_is_bounded(holding):
    box = holding("api.test", value=json.dumps(KEY), kind="aws")

    def begin(length):
        connection = box.tls("api.test")
        head = f"POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: {length}\r\n"
        head += f"Expect: 100-continue\r\nAuthorization: {signed(box, 'sqs')['Authorization']}"
        connection.sendall(f"{head}\r\n\r\n".encode())
        return connection, int(receive(connection, b"\r\n\r\n").split()[1])

    assert begin(81 << 20)[1] == 413
    first, status = begin(50 << 20)
    assert (status, begin(50 << 20)[1]) == (100, 429)
    first.close()
    assert eventually(lambda: begin(50 << 20)[1] == 100)


@pytest.mark.parametrize("coding", ["identity", "gzip"])
def test_an_error_that_quotes_what_was_signed_gives_nothing_away(rig, holding, web, coding):
    port, accept = rig.scripted()
    box = holding(f"api.test:{port}", value=json.dumps(KEY), kind="aws")
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(web.request, "GET", f"https://api.test:{port}/", headers=signed(box))
        with accept() as origin:
            head = receive(origin, b"\r\n\r\n").decode()
            signature = re.search(r"Signature=(\w+)", head)[1]
            spaced = head.encode().hex(" ")
            error = f"<Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>{head}"
            error += f"</CanonicalRequest><CanonicalRequestBytes>{spaced}</CanonicalRequestBytes>"
            body = gzip.compress(error.encode()) if coding == "gzip" else error.encode()
            fields = f"Content-Encoding: {coding}\r\nContent-Length: {len(body)}\r\nX: {signature}"
            origin.sendall(f"HTTP/1.1 403 Forbidden\r\n{fields}\r\n\r\n".encode() + body)
            response = asking.result()
    seen = response.data.decode() + str(response.headers)
    assert response.status == 403 and "SignatureDoesNotMatch" in seen and "X-Amz-Date" in seen
    assert KEY["SessionToken"] in head
    for hidden in (
        signature,
        KEY["SessionToken"][:20],
    ):
        assert hidden not in seen and hidden.encode().hex(" ") not in seen


def halves(data):
    return data[: len(data) // 2], data[len(data) // 2 :]


@pytest.mark.parametrize("status", [200, 403])
@pytest.mark.parametrize(
    ("coding", "pieces"),
    [
        ("identity", halves),
        ("gzip", lambda data: [gzip.compress(data)]),
        ("br", lambda data: [brotli.compress(data)]),
    ],
)
def test_an_echoed_signature_is_blanked_in_any_form(rig, holding, web, status, coding, pieces):
    port, accept = rig.scripted()
    box = holding(f"api.test:{port}", value=json.dumps(KEY), kind="aws")
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(web.request, "GET", f"https://api.test:{port}/", headers=signed(box))
        with accept() as origin:
            signature = re.search(rb"Signature=(\w+)", receive(origin, b"\r\n\r\n"))[1]
            fields = f"Content-Encoding: {coding}\r\nTransfer-Encoding: chunked"
            origin.sendall(f"HTTP/1.1 {status} \r\n{fields}\r\n\r\n".encode())
            for piece in [*pieces(b"<%s>" % signature), b""]:
                origin.sendall(b"%x\r\n%s\r\n" % (len(piece), piece))
                wait([asking], 0.05)
            response = asking.result()
    assert (response.status, response.data.decode()) == (status, f"<{BLANK}>")


def test_a_signature_cannot_be_fetched_a_range_at_a_time(rig, holding, web):
    port, accept = rig.scripted()
    box = holding(f"api.test:{port}", value=json.dumps(KEY), kind="aws")
    headers = signed(box) | {"Range": "bytes=0-31"}
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(web.request, "GET", f"https://api.test:{port}/", headers=headers)
        with accept() as origin:
            head = receive(origin, b"\r\n\r\n")
            last = int(re.search(rb"bytes=0-(\d+)", head)[1])
            part = re.search(rb"Signature=(\w+)", head)[1].ljust(last + 1)
            fields = f"Content-Range: bytes 0-{last}/1000000\r\nContent-Length: {len(part)}"
            origin.sendall(f"HTTP/1.1 206 \r\n{fields}\r\n\r\n".encode() + part)
            assert asking.result().data.decode() == BLANK[:32]


def test_an_object_comes_down_part_by_part_and_a_value_across_two_does_not(box, server):
    s3, part, value = client(box), 5 << 20, server.env["AWS_SECRET_ACCESS_KEY"].encode()
    data = bytearray(random.Random(3).randbytes(2 * part + 1000))
    data[part - 4 : part - 4 + len(value)] = value
    config = TransferConfig(multipart_threshold=part, multipart_chunksize=part)
    s3.upload_fileobj(BytesIO(data), BUCKET, box.id, Config=config)
    parts = [s3.get_object(Bucket=BUCKET, Key=box.id, PartNumber=n) for n in (1, 2, 3)]
    assert [(each["ContentLength"], each["PartsCount"]) for each in parts] == [
        (length, 3) for length in (part, part, 1000)
    ]
    hidden = data.replace(value, box.placeholder.encode()[: len(value)].ljust(len(value), b"*"))
    assert b"".join(each["Body"].read() for each in parts) == hidden
