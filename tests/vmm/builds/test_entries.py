"""Tar streams as the tools in a build's guest read them."""

import io

import pytest

from caisson_vmm.builds.in_guest import StepError, entries
from tests.support.registry.images import entry, tar


def names(content):
    with entries.reading(io.BufferedReader(io.BytesIO(content))) as archive:
        return [member.name for member in entries.members(archive)]


def test_no_bytes_are_an_empty_archive_and_a_few_are_none():
    assert names(b"") == names(bytes(1024)) == []
    assert names(tar(entry("file"))) == ["file"]
    with pytest.raises(StepError, match="not a whole tar archive"):
        names(b"x")
