"""The code interpreter. It runs apart from the agent, on the template's Python and its ipykernel.

    agent --socket--> server --ZeroMQ--> kernel, kernel, ...
                         \\                  /
                          forked from the fork server, which has imported all that kernels need

A call is one connection. The agent sends a line of JSON: `method`, and the fields of the request
in caisson.api.v1.CodeService. Each line back is `{"reply": fields}`, until `{}` or
`{"reason", "message"}`. Hanging up cancels the call.
"""

PROGRAM = "/run/caisson-interpreter"
ARGV = ("python3", PROGRAM)
SOCKET = f"{PROGRAM}/socket"
# Exists once the default kernel is warm.
READY = f"{PROGRAM}/ready"

MAX_REQUEST_BYTES = 32 << 20
MAX_REPLY_BYTES = 1 << 20


class RefusedError(Exception):
    """`reason` ends the name of an ErrorReason."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
