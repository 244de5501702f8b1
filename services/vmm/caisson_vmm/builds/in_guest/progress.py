"""What Buildx's plain progress says about a build. No I/O."""

import re
from collections import deque
from collections.abc import Mapping

from . import command_failure

_STEP = re.compile(r"(?:#\d+| >) \[[^\]]*\] (?:ONBUILD\s+)?(RUN|ADD)\s", re.IGNORECASE)
_SYMBOLIC_MODE = re.compile(
    r"#\d+ \[[^\]]*\] (?:ONBUILD\s+)?(?:COPY|ADD)\s+(?:--\S+\s+)*--chmod=(?![0-7]+\s|[\"'$])(\S+)",
    re.IGNORECASE,
)
_REMOTE = re.compile(r"://|\w@[\w.-]+:")
_UNPACKING = re.compile(r"#(\d+) extracting (\w+:\w{12})")
_FAILED = re.compile(r"#(\d+) ERROR: failed to register layer")
_PLACE = re.compile(r"Dockerfile:(\d+)")
_OUTPUT = re.compile(r"\d+\.\d+ (.*)")
_ERROR = re.compile(
    r"ERROR: (?:failed to solve: )?(?:failed with build-arg:BUILDKIT_SYNTAX = \S+: )?"
    r"(?:rpc error: code = \w+ desc = )?(.*)"
)
_STATUS = re.compile(r'process ".*" did not complete successfully: exit code: (\d+)')
_LEAST_HIDDEN = 8


class Progress:
    def __init__(self, arguments: Mapping[str, str]) -> None:
        self._arguments = sorted(arguments.items(), key=lambda pair: -len(pair[1]))
        self.remote = False
        # Of a `--chmod`. This BuildKit cannot apply one, and gives other modes without a word.
        self.symbolic_mode = ""
        self.line = 0
        self._error = ""
        # The layer that each image is at, and the one that could not be unpacked.
        self._layers: dict[str, str] = {}
        self._bad_layer: str | None = None
        # Buildx repeats the end of a failed step's output, without the step's number.
        self._output: deque[str] = deque(maxlen=5)

    def read(self, line: str) -> str:
        """Gives the line as the log shows it."""
        if match := _SYMBOLIC_MODE.match(line):
            self.symbolic_mode = match[1]
        if match := _STEP.match(line):
            self.remote |= match[1].upper() == "ADD" and bool(_REMOTE.search(line))
            return match[0] + self._hidden(line[match.end() :])
        if match := _PLACE.fullmatch(line):
            self.line = int(match[1])
        elif match := _UNPACKING.match(line):
            self._layers[match[1]] = match[2]
        elif match := _FAILED.match(line):
            self._bad_layer = self._layers.get(match[1])
        elif match := _OUTPUT.fullmatch(line):
            self._output.append(match[1][:300])
        elif match := _ERROR.match(line):
            self._error = match[1]
        return line

    @property
    def lost_frontend(self) -> bool:
        """BuildKit gives a pulled frontend 10 s to start, which a busy worker may not manage."""
        return self._error == "frontend grpc server closed unexpectedly"

    def failure(self) -> str:
        if match := _STATUS.search(self._error):
            return command_failure(match[1], self._output)
        if self._bad_layer:
            return f"Layer {self._bad_layer} cannot be unpacked: {self._error[:2000]}"
        return self._error[:2000] or "BuildKit ended without saying why."

    def _hidden(self, text: str) -> str:
        """A step's title has its variables filled in, and people pass tokens that way."""
        for name, value in self._arguments:
            if len(value) >= _LEAST_HIDDEN:
                # BuildKit puts a title in upper case as far as its first space.
                text = f"${{{name}}}".join(re.split(re.escape(value), text, flags=re.IGNORECASE))
        return text
