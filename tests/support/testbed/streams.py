"""The origins that are not plain request and response: gRPC, WebSocket and opaque TCP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.support.testbed import addresses
from tests.support.testbed.web import server_context

DATABASE_GREETING = b"the server speaks first\n"


@contextmanager
def grpc_origin(certificate, ledger):
    """`Shout` answers each message as it comes, and ends with a trailer. `Fail` has only those."""

    def shout(messages, context):
        ledger.record(addresses.GRPC, repr(context.invocation_metadata()).encode())
        count = 0
        for message in messages:
            count += 1
            yield message.upper()
        context.set_trailing_metadata([("messages", str(count))])

    def fail(_, context):
        context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")

    methods = {
        "Shout": grpc.stream_stream_rpc_method_handler(shout),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
    }
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler("Test", methods)])
        pem = certificate.read_bytes()
        server.add_secure_port(f"{addresses.GRPC}:443", grpc.ssl_server_credentials([(pem, pem)]))
        server.start()
        try:
            yield
        finally:
            server.stop(None).wait()


@contextmanager
def websocket_origin(certificate, ledger):
    """Echoes messages. `/echo` first sends back the Authorization header, whole or in `pieces`."""

    def converse(socket):
        request = socket.request
        record = ledger.record(addresses.WEBSOCKET, request.serialize())
        with suppress(ConnectionClosed):
            if request.path.startswith("/echo"):
                text = request.headers.get("Authorization", "")
                socket.send(list(text) if "pieces" in request.path else text)
            for message in socket:
                record(message.encode() if isinstance(message, str) else message)
                socket.send(message)

    context = server_context(certificate, ["http/1.1"])
    with serve(converse, addresses.WEBSOCKET, 443, ssl=context, ping_interval=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield


def database_origin(ledger):
    """Greets, echoes, and says goodbye after the client has closed its half."""

    def converse(connection):
        record = ledger.record(connection.getsockname()[0])
        connection.sendall(DATABASE_GREETING)
        while data := connection.recv(65536):
            record(data)
            connection.sendall(data)
        connection.sendall(b"goodbye")

    return converse
