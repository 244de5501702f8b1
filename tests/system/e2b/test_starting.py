"""How a command is started, and what is said when it cannot be."""

import pytest

from tests.support.e2b_clients.running import scenario

pytestmark = pytest.mark.clients("old-sync", "new-async")


@scenario
async def test_setsid_a_path_and_a_long_script(e2b, sandbox_id):
    box = await e2b.Sandbox.connect(sandbox_id)
    with pytest.raises(e2b.CommandExitException) as caught:
        await box.commands.run("setsid sh -c 'sleep 0.3; echo hi; exit 3'")
    assert (caught.value.stdout, caught.value.exit_code) == ("hi\n", 3)
    path = "/opt/tools:/usr/bin:/bin"
    assert (await box.commands.run("echo $PATH", envs={"PATH": path})).stdout == f"{path}\n"
    assert (await box.commands.run(f"wc -c <<END\n{'x' * 140_000}\nEND")).stdout == "140001\n"


@scenario
async def test_too_many_variables_are_refused_with_the_cause(e2b, sandbox_id):
    many = {f"V{number}": "x" * 60_000 for number in range(40)}
    box = await e2b.Sandbox.connect(sandbox_id)
    with pytest.raises(e2b.InvalidArgumentException, match="its variables"):
        await box.commands.run("true", envs=many)
    with pytest.raises(e2b.SandboxException, match="The variables of the sandbox"):
        await e2b.Sandbox.create(envs=many)


@pytest.mark.clients("new-async")
@scenario
async def test_a_kill_for_memory_is_told_though_the_status_is_zero(e2b, sandbox_id):
    box = await e2b.Sandbox.connect(sandbox_id)
    result = await box.commands.run("tail /dev/zero | cat", timeout=300)
    assert result.exit_code == 0
    assert "ran out of memory" in result.stderr and "ran out of memory" in result.error
