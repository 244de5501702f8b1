"""Makes signal handlers run while the main thread is blocked.

Python runs a handler in the main thread, when a signal interrupts its call or the call ends. One
that arrives just before a call that blocks, or in another thread, would wait as long as the call.
"""

import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_REPEAT_SECONDS = 0.05


@contextmanager
def prompt_handlers() -> Iterator[None]:
    """Follows each signal with SIGURG, which does nothing but interrupt the main thread."""
    if sys.platform == "win32":
        yield
        return
    main, handled, ended = threading.get_ident(), True, False
    reader, writer = socket.socketpair()

    def note(*_: object) -> None:
        nonlocal handled
        handled = True

    def watch() -> None:
        nonlocal handled
        with reader:
            while number := reader.recv(1):
                handled = number[0] == signal.SIGURG
                # SIGURG can arrive too early as well.
                while not (handled or ended):
                    signal.pthread_kill(main, signal.SIGURG)
                    time.sleep(_REPEAT_SECONDS)

    with writer:
        writer.setblocking(False)
        threading.Thread(target=watch, daemon=True).start()
        handler = signal.signal(signal.SIGURG, note)
        wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            ended = True
            signal.set_wakeup_fd(wakeup)
            signal.signal(signal.SIGURG, handler)
