"""boto3 reads compressed objects from a real S3 server, through a gateway that signs for it."""

import base64
import gzip
import random
import zlib
from io import BytesIO

import pytest
from boto3.s3.transfer import TransferConfig

from tests.netgw.secrets.test_aws import box, client, server  # noqa: F401
from tests.support.seaweedfs import BUCKET


@pytest.mark.parametrize("size", [400_000, 6_000_000])
def test_an_object_stored_as_gzip_keeps_its_bytes_its_size_and_its_checksum(box, size):  # noqa: F811
    stored = gzip.compress(base64.b64encode(random.Random(size).randbytes(size)), 1)
    checksum = base64.b64encode(zlib.crc32(stored).to_bytes(4)).decode()
    where = {"Bucket": BUCKET, "Key": f"{box.id}.txt"}
    s3 = client(box)
    s3.put_object(**where, Body=stored, ContentEncoding="gzip", ChecksumCRC32=checksum)
    assert s3.head_object(**where)["ContentLength"] == len(stored)
    got = s3.get_object(**where, ChecksumMode="ENABLED")
    assert (got["ContentEncoding"], got["ContentLength"]) == ("gzip", len(stored))
    assert got["Body"].read() == stored
    assert s3.get_object(**where, Range="bytes=-100")["Body"].read() == stored[-100:]
    s3.put_object(**where, Body=stored * 2, ContentEncoding="gzip")
    in_parts = TransferConfig(size // 4, multipart_chunksize=size // 4, use_threads=False)
    s3.download_fileobj(*where.values(), whole := BytesIO(), Config=in_parts)
    assert whole.getvalue() == stored * 2
