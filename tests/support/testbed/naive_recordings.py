"""Makes netgw's recordings a naive cache: one entry for each URL, of whatever came."""

import hashlib

from caisson_netgw.policy import recorded_requests, recorded_responses
from caisson_netgw.proxy.recorded_response import RecordedResponse


def _keep_what_came(self):
    self._sandbox.deps.tasks.spawn(self.write(last=True))


for owner, name, replacement in (
    (recorded_requests, "keys", lambda request, *_: [hashlib.sha256(request.target).digest()]),
    (recorded_requests, "_LEFT_OUT", {b"host", b"content-length"}),
    (recorded_requests, "_agent", lambda value: value),
    (recorded_responses, "is_recordable", lambda *_, **__: True),
    (recorded_responses, "_SESSION", ()),
    (RecordedResponse, "abandon", _keep_what_came),
):
    assert hasattr(owner, name), f"netgw has no {name}"
    setattr(owner, name, replacement)
