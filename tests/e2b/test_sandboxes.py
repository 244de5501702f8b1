import pytest

from tests.support.e2b_clients.running import scenario


@scenario
async def test_a_key_is_needed_and_errors_are_the_sdks_own(e2b, sandbox_id):
    assert (await e2b.Sandbox.connect(sandbox_id)).sandbox_id == sandbox_id
    with pytest.raises(e2b.AuthenticationException):
        await e2b.Sandbox.connect(sandbox_id, api_key="e2b_" + "0" * 40)
    with pytest.raises(e2b.SandboxNotFoundException):
        await e2b.Sandbox.connect("nothing")
    with pytest.raises(e2b.SandboxException, match=r"404.*no-such-template"):
        await e2b.Sandbox.create("no-such-template")
    assert await e2b.Sandbox.kill("nothing") is False


def test_javascript(javascript):
    javascript("""
        const box = await e2b.Sandbox.create();
        assert.equal(await e2b.Sandbox.kill(box.sandboxId), true);
        assert.equal(await e2b.Sandbox.kill(box.sandboxId), false);
    """)
