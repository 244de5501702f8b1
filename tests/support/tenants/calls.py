"""Makes any RPC over gRPC or REST, and gives the answer in one form."""

import json
from typing import NamedTuple

import grpc
from google.protobuf.json_format import MessageToJson, ParseDict
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect  # noqa: TID251 (without TLS)

from caisson._model import rest as sdk_rest
from caisson_api.model.rpcs import RPCS
from caisson_lib.base.errors import TRAILER
from caisson_proto.api.v1.error_pb2 import Error, ErrorReason
from tests.support.installation import PATIENCE

BY_NAME = {rpc.method.name: rpc for rpc in RPCS.values()}
assert len(BY_NAME) == len(RPCS)


class Answer(NamedTuple):
    # Empty for a success.
    error: str
    text: str


def _failure(text):
    return Answer(json.loads(text)["reason"].removeprefix("ERROR_REASON_"), text)


class Calls:
    """With `poke`, a stream that never ends is read only until `poke()` has made it speak."""

    def __init__(self, installation, channel):
        self._installation = installation
        self._channel = channel

    def grpc(self, key, name, fields, poke=None):
        rpc = BY_NAME[name]
        request = ParseDict(fields, rpc.request())
        if rpc.method.client_streaming:
            request.last = True
        call = self._channel.stream_stream(f"/{rpc.name}")(
            iter([request.SerializeToString()]), metadata=[("x-api-key", key)], timeout=PATIENCE
        )
        try:
            replies = [poke(lambda: next(call))] if poke else list(call)
        except grpc.RpcError as refusal:
            error = Error.FromString(dict(refusal.trailing_metadata())[TRAILER])
            reason = ErrorReason.Name(error.reason)
            return _failure(json.dumps({"reason": reason, "message": error.message}))
        finally:
            call.cancel()
        return Answer("", "".join(map(_json, map(rpc.response.FromString, replies))))

    def begin(self, key, name, fields):
        """A unary call that goes on until it is cancelled."""
        rpc = BY_NAME[name]
        request = ParseDict(fields, rpc.request()).SerializeToString()
        call = self._channel.unary_unary(f"/{rpc.name}")
        return call.future(request, metadata=[("x-api-key", key)])

    def rest(self, key, name, fields, poke=None):
        rpc, headers = BY_NAME[name], {"authorization": f"Bearer {key}"}
        request, upload = ParseDict(fields, rpc.request()), None
        if rpc.method.client_streaming:
            upload, request.data = request.data, b""
        call = sdk_rest.encode(request)
        if rpc.method.client_streaming and rpc.method.server_streaming:
            return self._websocket(call.target, headers)

        def read():
            with self._installation.http.stream(
                call.method, call.target, content=upload or call.body, headers=headers
            ) as reply:
                if not reply.is_success:
                    return _failure(reply.read().decode())
                text = next(reply.iter_text()) if poke else reply.read().decode(errors="replace")
            _, failed, error = text.partition("event: error\ndata: ")
            return _failure(error) if failed else Answer("", text)

        return poke(read) if poke else read()

    def _websocket(self, target, headers):
        url = self._installation.url.replace("http", "ws", 1) + target
        try:
            with connect(url, additional_headers=headers, proxy=None, open_timeout=PATIENCE):
                return Answer("", "")
        except InvalidStatus as refusal:
            return _failure(bytes(refusal.response.body).decode())


def _json(message):
    return MessageToJson(message, preserving_proto_field_name=True)
