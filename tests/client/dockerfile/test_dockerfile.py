"""Dockerfiles as people write them, and the names and variables in them."""

from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson._dockerfile.context import BuildContext, Ignored
from caisson._dockerfile.sources import read_sources
from caisson._dockerfile.syntax import words
from caisson._dockerfile.translate import Translation
from caisson._model.variables import ExpansionError, expand, literal
from caisson._transfer import links
from caisson.errors import InvalidArgumentError
from caisson_lib.base.errors import CaissonError
from caisson_vmm.builds.oci.reference import parse_reference

LINES = ["FROM debian:12", "ENV A=1 \\", "  B='two words'", "RUN make all", 'CMD ["serve"]']
awkward = st.text("ab$\\{}:-+'\" =", max_size=20)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    context = BuildContext(tmp_path_factory.mktemp("context"))

    def translate(text):
        made = Translation(text, context, {}).recipe
        for step in made.steps:
            step.ClearField("label")
        return made

    return translate


@given(
    st.sampled_from(["\n", "\r\n", " \t\n", "\n\n", "\r\n  # remark\r\n"]),
    st.sampled_from(["", "\ufeff", "\n"]),
    st.booleans(),
)
def test_how_it_was_saved_makes_no_difference(recipe, ending, start, lower):
    lines = [line[:4].lower() + line[4:] if lower and line[0] != " " else line for line in LINES]
    lines[1] = lines[1][:3] + LINES[1][3:]
    made = recipe(start + ending.join(lines) + ending)
    assert made == recipe("\n".join(LINES))
    assert dict(made.steps[0].env.variables) == {"A": "1", "B": "two words"}


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("FROM other", "second FROM"),
        ("COPY --from=build a b", "--from"),
        ("RUN --mount=type=cache make", "--mount"),
        ("RUN cat <<EOF", "here-document"),
        ("ONBUILD RUN x", "ONBUILD"),
        ("ADD https://example.com/a /a", "URL"),
        ("COPY missing /a", "missing"),
        ("ENV A='open", "not closed"),
    ],
)
def test_what_is_not_supported_is_refused_with_its_line(recipe, line, named):
    with pytest.raises(InvalidArgumentError, match=f"Line 2: .*{named}"):
        recipe(f"FROM debian\n{line}\n")


@given(st.sampled_from(["ARG", "ENV", "WORKDIR", "USER", "RUN", "SHELL", "HEALTHCHECK"]), awkward)
def test_any_line_is_translated_or_refused(recipe, keyword, rest):
    try:
        assert recipe(f"FROM debian\n{keyword} {rest}").image == "debian"
    except InvalidArgumentError as error:
        assert str(error).startswith("Line 2: ")


@given(awkward)
def test_literal_text_stays_text(text):
    assert expand(literal(text), {"a": "x"}) == text
    quoted = "'" + text.replace("'", "") + "'"
    assert [expand(word, {"a": "x"}) for word in words(quoted)] == [quoted[1:-1]]


def test_variables_expand_as_in_docker():
    text = r"$A ${A}b ${NO:-${A}} ${EMPTY:-d}${EMPTY-d} ${A:+set}${NO:+set} \$A"
    assert expand(text, {"A": "1", "EMPTY": ""}) == "1 1b 1 d set $A"
    with pytest.raises(ExpansionError, match="longer than"):
        expand("$A" * 100, {"A": "x" * 1000})


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (" python ", "docker.io/library/python:latest"),
        ("index.docker.io/team/app:1.0", "docker.io/team/app:1.0"),
        ("Registry.Test:5000/app", "registry.test:5000/app:latest"),
        (f"localhost/app:1@sha256:{'0' * 64}", f"localhost/app@sha256:{'0' * 64}"),
    ],
)
def test_an_images_name_means_what_it_does_to_docker(text, meant):
    assert str(parse_reference(text)) == meant


@given(st.text("a1./:@-_ A", max_size=20))
def test_an_images_name_is_refused_or_reads_back_the_same(text):
    try:
        reference = parse_reference(text)
    except CaissonError as error:
        assert "not an image's name" in error.message
    else:
        assert parse_reference(str(reference)) == reference and ".." not in reference.repository


@pytest.mark.parametrize("rule", ["**.key", "**/*.key", "d/**.key"])
def test_two_stars_reach_any_depth(rule):
    assert ["d", "e", "a.key"] in Ignored(rule) and ["d", "e", "a.txt"] not in Ignored(rule)


@pytest.mark.parametrize("from_a_guest", [True, False])
@pytest.mark.parametrize("name", ["app", "Dockerfile", ".dockerignore", "image.tar"])
def test_a_build_follows_no_link_that_a_guest_chose(tmp_path, name, from_a_guest):
    private, copied = tmp_path / "private", tmp_path / "copied"
    for folder in (private, copied):
        folder.mkdir()
        (folder / "Dockerfile").write_text("FROM debian\n")
    link = copied / name
    link.unlink(missing_ok=True)
    link.symlink_to(private if name == "app" else private / "Dockerfile")
    if from_a_guest:
        links.mark(link)
    context, archive = link if name == "app" else copied, link if name == "image.tar" else None
    with pytest.raises(PermissionError, match=name) if from_a_guest else nullcontext():
        read_sources(context, None, {}, None, archive, None)
