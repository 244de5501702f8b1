import pytest

from caisson_api.model import links
from caisson_api.model.port_target import PortTarget
from caisson_api.model.tokens import Claim, Purpose, derive
from caisson_proto.api.v1.port_pb2 import RevokeLinkRequest
from caisson_proto.scheduler.v1.fleet_pb2 import EndLinkResponse, NoteLinkResponse

TOKEN = derive(
    bytes(32), Purpose.LINK, Claim(links.subject(PortTarget("box", 80), 2**32, "n"), "acme")
)
LINK_ID = links.id_of(TOKEN)


@pytest.mark.parametrize("fresh_seconds", [3600])
@pytest.mark.parametrize(("named", "write"), [(TOKEN, "NoteLink"), (LINK_ID, "EndLink")])
async def test_revoking_a_link_is_one_write_and_takes_effect_here_at_once(api, named, write):
    async def note(request):
        assert request.link.revoked
        return NoteLinkResponse()

    async def end(request):
        return EndLinkResponse(link={"id": request.link_id, "port": 80, "revoked": True})

    api.scheduler.script |= {"NoteLink": note, "EndLink": end}
    await api.authenticator.admit_key({"x-api-key": "acme"})
    link = (await api.router.unary(RevokeLinkRequest(sandbox_id="box", link=named))).link
    assert (link.id, link.port, link.revoked) == (LINK_ID, 80, True)
    entry = await api.http.get(f"/?{links.PARAMETER}={TOKEN}", headers={"host": "80-box.localhost"})
    assert entry.status_code == 403
    assert api.scheduler.calls == {write: 1}
