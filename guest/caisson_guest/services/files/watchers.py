"""Watches that outlive a call, and keep their changes until they are polled."""

import os
import select
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from caisson_guest.model import errors
from caisson_guest.model.errors import AgentError
from caisson_guest.rpc import wire
from caisson_guest.services.files.watch import Change, Watch
from caisson_proto.api.v1 import file_pb2 as pb

MAX_WATCHERS = 64
# Beyond this, changes wait in the kernel's queue, which reports its own overflow.
_MAX_HELD_BYTES = 128 * 1024
# A folder that never rests must not hold up a poll.
_CATCH_UP_SECONDS = 5

Report = Callable[[Change], pb.WatchFilesResponse]


class Watcher:
    """Its thread has the rights and the root of the thread that made it."""

    def __init__(self, watch: Watch, report: Report) -> None:
        self._watch = watch
        self._report = report
        self._held = pb.PollWatcherResponse()
        self._held_bytes = 0
        self._failure: AgentError | None = None
        self._following = True
        # The thread holds it from each read until those changes are held, or it waits for room.
        self._condition = threading.Condition()
        self._mid_read = False
        with ExitStack() as opened:
            opened.enter_context(watch)
            threading.Thread(target=self._follow, daemon=True).start()
            opened.pop_all()

    def take(self) -> pb.PollWatcherResponse:
        with self._condition:
            self._condition.wait_for(self._has_caught_up, _CATCH_UP_SECONDS)
            if self._failure and not self._held.changes:
                raise self._failure
            taken = self._held
            taken.more = self._is_full()
            self._held, self._held_bytes = pb.PollWatcherResponse(), 0
            self._condition.notify_all()
        return taken

    def end(self) -> None:
        with self._condition:
            if self._following:
                self._watch.end()
            self._condition.notify_all()

    def _is_full(self) -> bool:
        count = len(self._held.changes)
        return self._held_bytes >= _MAX_HELD_BYTES or count == wire.MAX_BATCH_ITEMS

    def _has_caught_up(self) -> bool:
        if not self._following or self._is_full():
            return True
        return not self._mid_read and not self._is_readable(0)

    def _is_readable(self, milliseconds: int | None) -> bool:
        poller = select.poll()
        poller.register(self._watch.descriptor, select.POLLIN)
        return bool(poller.poll(milliseconds))

    def _follow(self) -> None:
        try:
            while not self._watch.ended:
                self._is_readable(None)
                with self._condition:
                    self._hold(self._watch.changes())
        except AgentError as error:
            self._failure = error
        except OSError as error:
            self._failure = errors.from_os_error(error, "go on watching")
        finally:
            with self._condition:
                self._following = False
                os.close(self._watch.descriptor)
                self._condition.notify_all()

    def _hold(self, changes: Iterator[Change]) -> None:
        self._mid_read = True
        for change in changes:
            while self._is_full():
                self._condition.notify_all()
                if self._watch.ended:
                    return
                self._condition.wait()
            self._held.changes.append(report := self._report(change))
            self._held_bytes += report.ByteSize()
        self._mid_read = False
        self._condition.notify_all()


class Watchers:
    """Every method blocks, and so belongs in a call's thread."""

    def __init__(self) -> None:
        self._by_id: dict[str, Watcher] = {}
        self._adding = threading.Lock()

    def add(self, watch: Watch, report: Report) -> str:
        with self._adding:
            if len(self._by_id) >= MAX_WATCHERS:
                raise AgentError(
                    errors.LIMIT_EXCEEDED,
                    f"The sandbox has {MAX_WATCHERS} watchers already. Stop some of them.",
                )
            watcher_id = os.urandom(8).hex()
            self._by_id[watcher_id] = Watcher(watch, report)
        return watcher_id

    def poll(self, request: pb.PollWatcherRequest) -> pb.PollWatcherResponse:
        return _required(self._by_id.get(request.watcher_id)).take()

    def delete(self, request: pb.DeleteWatcherRequest) -> pb.DeleteWatcherResponse:
        _required(self._by_id.pop(request.watcher_id, None)).end()
        return pb.DeleteWatcherResponse()


def _required(watcher: Watcher | None) -> Watcher:
    if watcher is None:
        raise AgentError(errors.FILE_NOT_FOUND, "The sandbox has no such watcher. Create one.")
    return watcher
