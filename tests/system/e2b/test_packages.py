"""The programs that E2B adds to an image, installed by apt from Debian's own packages."""

import pytest

from caisson_api.frontends.e2b.templates.packages import PACKAGES
from tests.support.registry import images
from tests.support.registry.slim_debian import slim_debian
from tests.support.size import only_full

pytestmark = [only_full, pytest.mark.clients("new-sync")]
# The testbed answers for this name.
ARCHIVE = "http://deb.debian.org/slim"
# Perl is the one language that every Debian has.
SERVER = """
use IO::Socket::INET;
$server = IO::Socket::INET->new(LocalPort => 8080, Listen => 5, ReuseAddr => 1);
while ($client = $server->accept) {
    while (<$client> =~ /\\S/) {}
    print $client "HTTP/1.0 200 OK\\r\\n\\r\\n";
    close $client;
}
"""


@pytest.fixture(scope="module")
def image(product, registry):
    """It has an account `user` of its own, with no right to sudo."""
    layer, files = slim_debian(ARCHIVE, [each.deb for each in PACKAGES])
    for name, content in files.items():
        product.internet.repositories.publish(f"{ARCHIVE}/{name}", content)
    accounts = b"root:x:0:0::/root:/bin/bash\n_apt:x:42:65534::/:/bin/false\n"
    accounts += b"user:x:1000:100::/tmp:/bin/bash\n"
    own = images.tar(
        images.entry("etc/passwd", accounts),
        images.entry("etc/shadow", b"root:*:::::::\nuser:*:::::::\n", mode=0o600),
    )
    return registry.push("public/slim:1", images.Image([layer, own]))


def test_a_slim_image_gets_sudo_and_what_the_ready_commands_need(client, image):
    async def use(e2b, image, programs):
        waits = (
            e2b.wait_for_port(8080),
            e2b.wait_for_url("http://127.0.0.1:8080/"),
            e2b.wait_for_process("perl"),
        )
        recipe = (
            e2b.Template()
            .from_image(image)
            .run_cmd(f"sudo tee /server.pl <<'END'{SERVER}END")
            .set_start_cmd("perl /server.pl", " && ".join(each.get_cmd() for each in waits))
        )
        first, second = [], []
        try:
            await e2b.Template.build(recipe, "slim", on_build_logs=first.append)
        finally:
            print(*first, sep="\n", flush=True)
        (wanted,) = (each.message.split() for each in first if "Installing:" in each.message)
        assert {"sudo", "curl", "iproute2", "procps"} <= set(wanted) and "bash" not in wanted
        async with await e2b.Sandbox.create("slim") as box:
            assert (await box.commands.run("id -un; sudo id -un")).stdout == "user\nroot\n"
            await box.commands.run(f"hash {' '.join(programs)}", user="root")

        another = e2b.Template().from_image(image).run_cmd("sudo true && exit 7")
        with pytest.raises(e2b.BuildException, match="status 7"):
            await e2b.Template.build(another, "slim", on_build_logs=second.append)
        assert not any("Installing:" in each.message for each in second)
        await e2b.Template.delete("slim")

    client.run(use, image, [each.program for each in PACKAGES])


def test_a_build_goes_on_under_a_ceiling_that_keeps_the_archive_out(client, image, product, http):
    product.cli("scope", "create", "capped")
    product.cli("scope", "set", "capped", "--allow", "git.test")
    key = http.post("/v1/keys", json={"scope": "capped"}).json()["token"].replace("caisson", "e2b")

    async def use(e2b, image, key):
        for _ in range(2):  # The failure is not cached.
            recipe, log = e2b.Template().from_image(image).run_cmd("hash sudo || exit 7"), []
            with pytest.raises(e2b.BuildException, match="status 7"):
                await e2b.Template.build(recipe, "capped", api_key=key, on_build_logs=log.append)
            said = "\n".join(each.message for each in log)
            assert "Going on without: sudo curl" in said and "No package index" in said

    client.run(use, image, key)
