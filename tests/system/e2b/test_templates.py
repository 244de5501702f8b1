"""E2B's `Template.build`, against a real registry."""

import pytest

from tests.support.registry import images, server
from tests.support.size import only_full


@pytest.fixture(scope="module")
def image(registry, glibc):
    return registry.push("team/small:1", images.Image([glibc]))


@pytest.mark.clients("new-sync")
def test_a_template_is_built_cached_tagged_and_deleted(client, image, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("served")
    (tmp_path / "site/other.txt").touch()

    async def use(e2b, image, login, folder):
        recipe = (
            e2b.Template(file_context_path=folder)
            .from_image(image, *login)
            .copy("site/*.html", "www")
            .set_envs({"GREETING": "hello"})
            .run_cmd("id -un > who; wget -qO fetched http://api.test/")
            .run_cmd("id -un > /who", user="root")
            .set_start_cmd("httpd -f -p 8080 -h www", "wget -qO- http://127.0.0.1:8080/")
        )
        assert not await e2b.Template.exists("site")
        log = []
        built = await e2b.Template.build(recipe, "site", memory_mb=256, on_build_logs=log.append)
        assert any("The image has no apt-get" in entry.message for entry in log)
        async with await e2b.Sandbox.create("site") as box:
            facts = "echo $GREETING $(cat who /who fetched) $(ls www); wget -qO- 127.0.0.1:8080"
            said = (await box.commands.run(facts)).stdout
            assert said == "hello user root hello from api.test index.html\nserved"
            assert (await box.get_info()).memory_mb == 256

        tagged = await e2b.Template.assign_tags("site", ["stable"])
        assert tagged.build_id == built.build_id
        assert {tag.tag for tag in await e2b.Template.get_tags("site")} == {"default", "stable"}
        await e2b.Template.remove_tags("site", "stable")
        with pytest.raises(e2b.SandboxException, match="stable"):
            await e2b.Sandbox.create("site:stable")
        assert (await e2b.Template.get_info("site")).template_id == built.template_id
        assert [each.names for each in await e2b.Template.list().next_items()] == [["site"]]
        assert await e2b.Template.delete("site") and not await e2b.Template.delete("site")

    client.run(use, image, server.LOGIN, str(tmp_path))


@only_full
@pytest.mark.clients("old-sync", "old-async", "new-async")
def test_a_failed_step_is_reported_with_its_log(client, image, tmp_path):
    (tmp_path / "note").write_text("copied\n")

    async def use(e2b, image, login, folder):
        def recipe(password):
            start = e2b.Template(file_context_path=folder).from_image(image, login[0], password)
            return start.copy("note", "/note").run_cmd("cat /note; seq 300; exit 7")

        log = []
        with pytest.raises(e2b.BuildException, match="status 7"):
            await e2b.Template.build(recipe(login[1]), "broken", on_build_logs=log.append)
        assert {"copied", "300"} <= {entry.message for entry in log}
        with pytest.raises(e2b.BuildException, match="401"):
            await e2b.Template.build(recipe("wrong"), "broken")

    client.run(use, image, server.LOGIN, str(tmp_path))


@only_full
def test_javascript_builds(javascript, image):
    javascript(
        """
        const recipe = e2b.Template().fromImage(image, { username, password }).runCmd('exit 9');
        await assert.rejects(e2b.Template.build(recipe, 'broken'), /status 9/);
        assert.equal(await e2b.Template.exists('base'), true);
        """,
        image=image,
        username=server.LOGIN[0],
        password=server.LOGIN[1],
    )


@only_full
@pytest.mark.clients("new-async")
def test_a_template_starts_from_a_dockerfile_or_from_another(client, image):
    async def use(e2b, image, login):
        await e2b.Template.build(e2b.Template().from_image(image, *login), "parent", memory_mb=256)
        derived = e2b.Template().from_template("parent").run_cmd("echo derived $(id -un); exit 7")
        written = e2b.Template().from_dockerfile(f"FROM {image}\nRUN true\n")
        log = []
        with pytest.raises(e2b.BuildException, match="status 7"):
            await e2b.Template.build(derived, "child", on_build_logs=log.append)
        assert "derived user" in {entry.message for entry in log}
        # A Dockerfile brings no login, and the parent's is not kept.
        with pytest.raises(e2b.BuildException, match="401"):
            await e2b.Template.build(written, "child")

    client.run(use, image, server.LOGIN)


def test_an_upload_needs_its_own_url(http):
    template = http.post("/v3/templates", json={"name": "uploads"}).json()["templateID"]
    path = f"/templates/{template}/files/abc"
    url = http.get(path).json()["url"]
    for forged in (path, url.replace("abc", "abd")):
        assert http.put(forged, content=b"x").status_code == 401
    assert not http.get(path).json()["present"]
    assert http.put(url, content=b"x", headers={"authorization": ""}).is_success
    assert http.get(path).json()["present"]
