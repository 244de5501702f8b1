import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_vmm.builds.oci.reference import parse_reference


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
