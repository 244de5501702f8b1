"""A page that answers each request as it asks, for tests of what a cache makes of that."""

import gzip

from tests.support.testbed.messages import Response

# Both end as a response of git's must.
HONEST, _OTHER = b"the honest page 0000", b"another page 0000"


class Varying:
    """Each target is a page of its own."""

    def __init__(self, pages):
        self._pages = pages
        self._asked = set()

    def __call__(self, request):
        first = request.target not in self._asked
        self._asked.add(request.target)
        if first and request.path == "/flaky":
            return Response(b"try later", 503)
        if first and request.path == "/events":
            return Response(self._pages(request).body)
        if request.header("if-none-match"):
            return Response(status=304)
        if request.header("range"):
            return Response(HONEST[:4], 206, {"Content-Range": f"bytes 0-3/{len(HONEST)}"})
        if request.header("accept-encoding"):
            return Response(gzip.compress(HONEST), headers={"Content-Encoding": "gzip"})
        crooked = request.header("accept") or request.header("x-forwarded-host") or request.body
        if crooked or "ancient" in request.header("user-agent") or not request.tls:
            return Response(_OTHER)
        return Response(HONEST, headers={"Set-Cookie": "session=cookie-of-the-recorder"})
