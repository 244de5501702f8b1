"""Blocking servers on threads of the test process."""

import selectors
import socket
import threading
from contextlib import suppress


class Listening:
    """Sockets are made in the namespace that the calling thread is in."""

    def __init__(self):
        self._selector = selectors.DefaultSelector()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()

    def watch(self, sock, readable):
        self._selector.register(sock, selectors.EVENT_READ, readable)

    def tcp(self, address, port, serve):
        """Calls `serve(connection)` on a thread for each connection."""

        def run(connection):
            with connection, suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                serve(connection)

        def accept(listener):
            threading.Thread(target=run, args=[listener.accept()[0]], daemon=True).start()

        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.watch(socket.create_server((address, port), family=family, backlog=256), accept)

    def udp(self, address, port, answer):
        def reply(sock):
            data, peer = sock.recvfrom(65535)
            if response := answer(data):
                sock.sendto(response, peer)

        sock = socket.socket(type=socket.SOCK_DGRAM)
        sock.bind((address, port))
        self.watch(sock, reply)

    def _run(self):
        while not self._stopped.is_set():
            for key, _ in self._selector.select(0.5):
                with suppress(OSError):
                    key.data(key.fileobj)
