"""E2B's `base` as an installation has it by default. The other tests make it Caisson's `base`."""

import pytest

from caisson_lib.settings.api import ApiSettings
from tests.support.size import only_full

pytestmark = [only_full, pytest.mark.clients("new-sync")]


@pytest.fixture(scope="module", autouse=True)
def usual_default(product):
    def restart_with(template):
        with product.without("api"):
            product.installation.configure({"api": {"e2b_default_template": template}})

    restart_with(ApiSettings().e2b_default_template)
    yield
    restart_with("base")


def test_the_default_has_node_and_a_compiler_and_is_called_base(client):
    async def use(e2b):
        # The template has yet to boot. A create that is given up must leave no sandbox to list.
        with pytest.raises(Exception, match="timed out"):
            await e2b.Sandbox.create(request_timeout=0.3)
        async with await e2b.Sandbox.create(request_timeout=300) as box:
            await box.files.write("a.c", "int main(void) { return 42; }")
            ran = await box.commands.run("cc a.c && ./a.out; node -p $?+1", timeout=300)
            assert ran.stdout == "43\n"
            info = await box.get_info()
            assert (info.template_id, info.name) == ("base", "base")
            found = await e2b.Sandbox.list(e2b.SandboxQuery(template="base")).next_items()
            assert [each.sandbox_id for each in found] == [box.sandbox_id]

    client.run(use)


def test_a_build_from_base_has_them_too(client):
    async def use(e2b):
        recipe = (
            e2b.Template().from_template("base").run_cmd("which cc && node -e 'process.exit(7)'")
        )
        with pytest.raises(e2b.BuildException, match="status 7"):
            await e2b.Template.build(recipe, "from-base")

    client.run(use)
