"""A sandbox that is suspended for its worker's want of memory is still running, to E2B's SDKs."""

import pytest

from tests.support.size import only_full

pytestmark = [only_full, pytest.mark.clients("new-async")]


@pytest.fixture
def small_worker(installation):
    def restart(memory_mib):
        installation.configure({"vmm": {"memory_mib": memory_mib}})
        installation.kill("vmm")
        installation.wait_ready()

    before = installation.settings.vmm.memory_mib
    restart(768)
    yield
    restart(before)


async def fill_two(e2b):
    boxes = [await e2b.Sandbox.create(timeout=900) for _ in range(2)]
    fill = "python3 -c \"import time; kept = b'x' * (330 << 20); time.sleep(20); print(len(kept))\""
    commands = [await box.commands.run(fill, background=True, timeout=0) for box in boxes]
    for box, command in zip(boxes, commands, strict=True):
        assert (await command.wait()).stdout == f"{330 << 20}\n"
        assert (await box.get_info()).state == "running"
        await box.kill()
    return [box.sandbox_id for box in boxes]


def test_a_command_is_followed_through_a_preemption(client, small_worker, installation):
    ids = client.run(fill_two)
    events = "".join(installation.cli("events", each).stdout for each in ids)
    assert "short of memory" in events
