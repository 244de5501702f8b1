"""What Caisson itself reads in a Dockerfile, and in the image that comes of it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_proto.api.v1.build_pb2 import Dockerfile, Recipe
from caisson_proto.api.v1.process_pb2 import Command
from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, Startup
from caisson_vmm.builds.build import logins_of
from caisson_vmm.model.build_plan import DEFAULT_PATH
from caisson_vmm.model.dockerfile import (
    LATEST_FRONTEND,
    base_image,
    first_image,
    prepare,
    template_name,
)
from caisson_vmm.model.image_config import ImageConfig, config_of, spec_of_result

PIECES = ["FROM ", "ARG ", "# syntax=", "#escape=`", "template:a:b", "\\", "\n", "\r\n", "${", "x"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sampled_from(["", "other"]))
def test_every_line_keeps_its_number(text, source):
    assert prepare(text, {}, source).text.count("\n") == text.count("\n")
    assert "\n" not in first_image(text, {}) + base_image(text, {}, "")


@pytest.mark.parametrize(
    ("text", "target", "image"),
    [
        ("FROM a AS tools\nFROM b\nCOPY --from=tools / /", "", "b"),
        ("FROM a AS One\nFROM one as two\nFROM b", "TWO", "a"),
        ("ARG V=1\nFROM --platform=$BUILDPLATFORM \\\n  a:$V AS a\r\nFROM a\r\n", "", "a:1"),
        ("FROM a\nRUN <<-'SQL' psql\nSELECT 1\nFROM users\n\tSQL\nRUN echo $((1<<n))", "", "a"),
        ("FROM a\nCOPY <<A <<B /\nB\nA\nFROM c\nB\nFROM b", "", "b"),
        ("FROM --platform=linux/arm64 a AS other\nFROM a", "", ""),
        ("FROM a\nFROM scratch", "", ""),
        ("FROM a\nFROM ${A#b}", "", ""),
        ("FROM a", "absent", ""),
    ],
)
def test_the_base_is_the_image_that_the_target_descends_from(text, target, image):
    assert base_image(text, {}, target) == image


@given(st.sampled_from(["\n", "\r\n", " \n\n"]), st.sampled_from(["", "\ufeff"]), st.booleans())
def test_how_it_was_saved_makes_no_difference(ending, start, lower):
    lines = [
        "ARG T=1 \\",
        '     R="a.test"',
        "ARG I=$R/app",
        "FROM --platform=$P \\",
        "  ${I}:$T AS one",
        "FROM b",
    ]
    lines = [line[:4].lower() + line[4:] if lower else line for line in lines]
    assert first_image(start + ending.join(lines), {"T": "2"}) == "a.test/app:2"


@pytest.mark.parametrize(
    ("text", "frontends"),
    [
        ("FROM a", ["", LATEST_FRONTEND]),
        (
            "\ufeff# syntax = docker/dockerfile:1.7-labs\r\nFROM a",
            ["", "docker/dockerfile:1.7-labs"],
        ),
        ("#check=skip=all\n#SYNTAX=own.test/frontend\nFROM a", ["own.test/frontend"]),
        ("# syntax=hub.test/docker/dockerfile:1.4\n", ["", "hub.test/docker/dockerfile:1.4"]),
        ("# syntax=docker/dockerfile:1.11\n", ["docker/dockerfile:1.11", ""]),
        ("FROM a\n# syntax=own.test/frontend", ["", LATEST_FRONTEND]),
        ("FROM a\nCOPY --chmod=0755 a b", ["", LATEST_FRONTEND]),
        ("FROM a\nCOPY --chmod=u+x a b", ["", LATEST_FRONTEND]),
        ("FROM a\ncopy --link \\\n --chmod=$MODE a b", [LATEST_FRONTEND]),
        ("FROM a\nADD https://a.test/b.git#v1 https://a.test/c?d.git? .", ["", LATEST_FRONTEND]),
        ('FROM a\nADD --link "https://a.test/b.git?ref=$V&keep-git-dir=1" .', [LATEST_FRONTEND]),
        ("FROM a\nARG TARGETOS TARGETSTAGE", [LATEST_FRONTEND]),
        ("ARG A=${A:-x}\nARG B=$A\nARG A\nFROM a\nARG B=$B", ["", LATEST_FRONTEND]),
        ("ARG A=1\nARG B=$A\nARG A=$B\nFROM $A", [LATEST_FRONTEND]),
        ("# syntax=docker/dockerfile:1.4\nARG TARGETOS=${TARGETOS:-x}\nFROM a", [LATEST_FRONTEND]),
    ],
)
def test_a_frontend_is_pulled_only_if_the_built_in_one_will_not_do(text, frontends):
    assert prepare(text, {}).frontends == frontends


def test_only_the_arguments_that_the_first_image_needs_are_expanded():
    arguments = "ARG R=a.test ARM=${TARGETPLATFORM#linux/amd64}\nARG I=$R/app T=${ARM:+arm}\n"
    assert first_image(arguments + "FROM ${I}", {}) == "a.test/app"
    assert first_image(arguments + "FROM $I:$T", {}) == ""


@pytest.mark.parametrize("comment", ["# escape=`", "# See `docker pull`", "  # RUN this \\"])
def test_a_comment_does_not_hide_the_first_image(comment):
    assert first_image(f"{comment}\nFROM a.test/x\nFROM b.test/y", {}) == "a.test/x"


def test_the_escape_directive_outlives_the_others():
    text = "# syntax=docker/dockerfile:1\n# check=skip=all\n# escape=`\nFROM a"
    assert prepare(text, {}).text == "# escape=`\n#\n#\nFROM a"


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("FROM template:app:v1", {}),
        ("FROM \\\n  template:app:v1", {}),
        ("ARG V=1\nFROM template:${N:-app}:v$V", {}),
        ("ARG B=app:v1\nFROM template:$B", {}),
        ("ARG B\nFROM template:${B}", {"B": "app:v1"}),
        ("ARG B\nFROM $B", {"B": "template:app:v1"}),
    ],
)
def test_a_templates_tag_gets_through_as_part_of_an_images(text, arguments):
    made = prepare(f"{text}\nRUN echo template:app:v1", arguments)
    repository, tag = first_image(made.text, made.arguments).split(":")
    assert (repository, template_name(tag)) == ("template", "app:v1")
    assert made.text.endswith("RUN echo template:app:v1")


@pytest.mark.parametrize(
    ("text", "registries"),
    [("FROM a.test/x\nFROM b.test/y", ["a.test"]), ("FROM template:x", []), ("FROM ${A#b}", [])],
)
def test_a_login_without_a_registry_is_for_the_first_image_alone(text, registries):
    recipe = Recipe(dockerfile={"content": text.encode()}, login={"password": "secret"})
    assert [each.registry for each in logins_of(recipe)] == registries


def result(config, text="", templates=None, **options):
    dockerfile = Dockerfile(content=text.encode(), **options)
    return spec_of_result(ImageConfig.model_validate(config), dockerfile, templates or {})


def test_a_base_images_health_check_is_for_its_own_command():
    config = {"Entrypoint": ["enter"], "Cmd": ["serve"], "Healthcheck": {"Test": ["CMD", "ping"]}}
    startup = result(config).startup
    assert (startup.start.argv, startup.ready.argv) == (["enter", "serve"], ["ping"])
    assert not result(config, "cmd sleep 1").startup.HasField("ready")
    assert result(config, "CMD serve\nHEALTHCHECK CMD ping").startup.HasField("ready")
    assert not result(config, ignore_command=True).HasField("startup")
    assert not result(config, ignore_healthcheck=True).startup.HasField("ready")


def test_a_template_comes_back_from_an_image_as_it_was():
    parent = MachineSpec(env={"A": "b"}, startup=Startup(start=Command(argv=["serve"])))
    config = config_of("parent", parent)
    config |= {"Env": [*config["Env"], f"PATH={DEFAULT_PATH}"], "WorkingDir": "/"}
    assert result(config, templates={"parent": parent}) == parent
    assert result(config).user == "root"
    parent.startup.ready.argv.append("ping")
    config["Healthcheck"] = {"Test": ["NONE"]}
    assert not result(config, templates={"parent": parent}).startup.HasField("ready")
