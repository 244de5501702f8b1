"""Records every packet that enters a namespace, whether or not anything listens for it."""

import socket

_ETH_P_ALL = 3
_SO_RCVBUFFORCE = 33
_SNAP_BYTES = 4096
_DESTINATION = {0x0800: (socket.AF_INET, slice(16, 20)), 0x86DD: (socket.AF_INET6, slice(24, 40))}


def capture(listening, ledger):
    sock = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ETH_P_ALL))
    sock.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 128 * 1024 * 1024)

    def read(sock):
        packet, (_, protocol, direction, *_) = sock.recvfrom(_SNAP_BYTES)
        if direction != socket.PACKET_OUTGOING:
            family, where = _DESTINATION.get(protocol, (None, None))
            ledger.record(family and socket.inet_ntop(family, packet[where]), packet)

    listening.watch(sock, read)
