import random

from caisson_guest.rpc import bulk
from caisson_proto.api.v1.file_pb2 import WriteFileRequest

FIELD = WriteFileRequest.DATA_FIELD_NUMBER
EDGES = [2**bits + off for bits in (1, 7, 14, 21) for off in (-1, 0, 1)]


def test_it_agrees_with_protobuf_at_every_length_of_a_length():
    chance = random.Random(1)
    for size in (*EDGES, *chance.sample(range(1, 70_000), 50)):
        data = chance.randbytes(size)
        encoded = WriteFileRequest(data=data).SerializeToString()
        assert bulk.prefix(FIELD, size) + data == encoded
        assert bulk.only_bytes(FIELD, encoded) == data
        for other in ({"last": True}, {"path": "a"}):
            more = WriteFileRequest(data=data, **other).SerializeToString()
            assert bulk.only_bytes(FIELD, more) is None
        assert bulk.only_bytes(FIELD, encoded[:-1]) is None


def test_whatever_it_accepts_protobuf_reads_the_same():
    chance, accepted = random.Random(2), 0
    for _ in range(20_000):
        message = bytes(chance.choices([FIELD << 3 | 2, 0, 1, 2, 0x81], k=chance.randrange(6)))
        if (data := bulk.only_bytes(FIELD, message)) is not None:
            accepted += 1
            assert WriteFileRequest.FromString(message) == WriteFileRequest(data=bytes(data))
    assert accepted > 100
