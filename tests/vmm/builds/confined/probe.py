"""The real fork server, with a program that does what a test says, as one taken over would."""

import ctypes  # noqa: F401
import mmap  # noqa: F401
import sys

from caisson_vmm.builds.confined import fork_server, serve
from caisson_vmm.builds.confined.channel import Message


async def run(call, request):
    scope = {"given": request.descriptor, "Message": Message}
    try:
        exec(request.data, scope)
        outcome = f"ok {scope.get('answer', '')}"
    except Exception as error:
        outcome = type(error).__name__
    await call.send(scope.get("reply") or Message(data=outcome.strip().encode()))


fork_server.PROGRAMS["probe"] = lambda: {"run": run}
if sys.argv[1] == "free":
    serve.confine = lambda *_: None
fork_server.main()
