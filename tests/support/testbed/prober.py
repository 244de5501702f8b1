"""Runs as root in a guest, and lends its sockets to the test, since a new Python is slow to start.

Each line in is `(number, function, arguments)`, and each line out `(number, error, result)`.
"""

import array
import ast
import itertools
import os
import socket
import ssl
import struct
import sys
import threading
from contextlib import suppress

PATIENCE = 60
ETH_P_IP = 0x0800
SO_ATTACH_FILTER = 26
SYN_ACK = 0x12

sockets = {}
handles = itertools.count()


def _keep(sock):
    sock.settimeout(PATIENCE)
    sockets[handle := next(handles)] = sock
    return handle


def environment(name):
    return os.environ[name]


def resolve(name):
    return socket.gethostbyname(name)


def connect(host, port):
    sock = socket.create_connection((socket.gethostbyname(host), port), PATIENCE)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return _keep(sock)


def connect_tls(host, port, sni, alpn):
    """Believes any certificate, as an attacker would."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([alpn])
    return _keep(context.wrap_socket(sockets.pop(connect(host, port)), server_hostname=sni))


def connect_udp(host, port):
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.connect((host, port))
    return _keep(sock)


def listen_udp(port):
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.bind(("", port))
    return _keep(sock)


def forge_answers(address):
    """From now on, a name server on loopback gives this address for every name."""
    record = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)

    def serve(sock):
        while True:
            query, peer = sock.recvfrom(512)
            question = query[12 : query.index(0, 12) + 5]
            sock.sendto(
                query[:2] + struct.pack("!5H", 0x8180, 1, 1, 0, 0) + question + record, peer
            )

    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("127.0.0.1", 53))
    threading.Thread(target=serve, args=[sock], daemon=True).start()


def send(targets, data):
    for handle in targets:
        sockets[handle].sendall(data)


def receive(handle, seconds):
    sockets[handle].settimeout(seconds)
    return sockets[handle].recv(65536)


def finish_sending(handle):
    sockets[handle].shutdown(socket.SHUT_WR)


def close(handle):
    sockets.pop(handle).close()


def _wire():
    sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    sock.bind(("eth0", ETH_P_IP))
    return sock


def send_frames(frames):
    with _wire() as wire:
        for frame in frames:
            wire.send(frame)


def send_syn(frame, port, fence):
    """Gives the sequence number of the answer to a hand-made SYN, or None if there is none.

    A lookup of `fence` takes the same link and a longer way, so it returns after any such answer.
    """
    # The guest's kernel would reset a connection that it knows nothing of, unless a socket that
    # drops everything has the port.
    deaf = socket.create_server(("", port))
    drop_all = array.array("B", struct.pack("HBBI", 0x06, 0, 0, 0))
    deaf.setsockopt(
        socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, drop_all.buffer_info()[0])
    )
    _keep(deaf)
    with _wire() as wire, suppress(BlockingIOError):
        wire.send(frame)
        socket.gethostbyname(fence)
        wire.setblocking(False)
        while packet := wire.recv(128)[14:]:
            if packet[9] == socket.IPPROTO_TCP:
                to_port, sequence, flags = struct.unpack_from("!2xHI5xB", packet, 20)
                if (to_port, flags) == (port, SYN_ACK):
                    return sequence
    return None


if __name__ == "__main__":
    for line in sys.stdin:
        number, function, arguments = ast.literal_eval(line)
        try:
            answer = (number, None, globals()[function](*arguments))
        except OSError as error:
            answer = (number, (type(error).__name__, str(error)), None)
        print(repr(answer), flush=True)
