"""The settings of a cluster whose members are all on loopback."""

import socket
from contextlib import ExitStack


def loopback_cluster(**more):
    """A `[cluster]` table, with ports that are free."""
    table = {"host": "127.0.0.1", "scheduler": "127.0.0.1", "vault": "127.0.0.1"}
    with ExitStack() as stack:
        for key in ("scheduler_port", "vault_port", "worker_port"):
            table[key] = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[
                1
            ]
    return table | more
