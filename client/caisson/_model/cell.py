"""Gathers a cell's events, in bounded memory. No I/O."""

from collections import defaultdict

from caisson._model.capture import Capture
from caisson._model.convert import to_record
from caisson.records.code import CodeError, Display, Execution
from caisson_proto.api.v1.code_pb2 import CodeResult, RunCodeResponse

# Counted for each result and each piece of one, so that empty ones are bounded too.
_OVERHEAD = 64


class Cell:
    def __init__(self, max_output: int) -> None:
        self._limit = max_output
        self._streams = {"stdout": Capture(), "stderr": Capture()}
        self._results: list[Display] = []
        self._results_size = 0
        self._pieces: dict[str, list[str]] = defaultdict(list)
        self._pieces_size = 0
        self._dropped = False
        self._error: CodeError | None = None
        self._count = 0

    def add(self, event: RunCodeResponse) -> Display | None:
        """Gives a result once it is whole, unless it alone is over the limit."""
        match event.WhichOneof("event"):
            case "started":
                self._count = event.started
            case "stdout" | "stderr" as name:
                self._streams[name].add(getattr(event, name).encode(), self._limit)
            case "error":
                self._error = to_record(CodeError, event.error)
            case "result":
                return self._join(event.result)
        return None

    def execution(self) -> Execution:
        stdout, stderr = self._streams.values()
        return Execution(
            # Only a cut through the first character can be invalid.
            stdout=stdout.data.decode(errors="ignore"),
            stderr=stderr.data.decode(errors="ignore"),
            results=self._results,
            error=self._error,
            execution_count=self._count,
            truncated=self._dropped or stdout.truncated or stderr.truncated,
        )

    def _join(self, part: CodeResult) -> Display | None:
        for media_type, text in part.data.items():
            self._pieces_size += len(media_type) + len(text) + _OVERHEAD
            if self._pieces_size <= self._limit:
                self._pieces[media_type].append(text)
        if part.continued:
            return None
        data = {media_type: "".join(pieces) for media_type, pieces in self._pieces.items()}
        result, size = Display(data=data, main=part.main), self._pieces_size
        self._pieces.clear()
        self._pieces_size = 0
        if self._results_size + size + _OVERHEAD <= self._limit:
            self._results.append(result)
            self._results_size += size + _OVERHEAD
        else:
            self._dropped = True
        return result if size <= self._limit else None
