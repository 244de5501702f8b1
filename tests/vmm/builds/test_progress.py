"""The lines are those of Buildx 0.13."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_vmm.builds.in_guest import frames
from caisson_vmm.builds.in_guest.progress import Progress

FAILED = """\
#2 [internal] load metadata for docker.io/library/debian:12
#5 [2/2] RUN login long-token-1 short; exit 7
#5 0.412 ERROR: of the step's own
------
 > [2/2] RUN login long-token-1 short; exit 7:
0.412 ERROR: of the step's own
------
Dockerfile:3
ERROR: failed to solve: process "sh -c login $TOKEN" did not complete successfully: exit code: 7
"""


def test_a_failed_step_has_its_line_status_and_output_and_no_argument():
    progress = Progress({"TOKEN": "long-token-1", "OTHER": "short"})
    shown = "\n".join(map(progress.read, FAILED.splitlines()))
    assert "long-token" not in shown and shown.count("login ${TOKEN} short") == 2
    assert progress.line == 3 and progress.read("#5 [2/2] RUN\tLONG-TOKEN-1").endswith("${TOKEN}")
    assert progress.failure().endswith("status 7. Its output ends with:\nERROR: of the step's own")


def test_an_error_leaves_out_how_the_frontend_was_chosen():
    progress = Progress({})
    progress.read("ERROR: failed with build-arg:BUILDKIT_SYNTAX = docker/dockerfile:1: a: typo")
    assert progress.failure() == "a: typo" and not progress.lost_frontend


def test_a_frontend_that_starts_too_late_is_told_from_a_bad_dockerfile():
    progress = Progress({})
    progress.read("ERROR: failed to solve: frontend grpc server closed unexpectedly")
    assert progress.lost_frontend


@given(st.sampled_from(["https://a.test/b", "git@a.test:b.git", "local"]), st.sampled_from(" \t"))
def test_only_an_add_from_elsewhere_is_remote(source, gap):
    progress = Progress({})
    progress.read("#4 [2/3] RUN curl https://a.test/")
    progress.read(f"#5 [one 3/3] ADD{gap}{source} /b")
    assert progress.remote == (source != "local")


@pytest.mark.parametrize(
    ("step", "mode"),
    [
        ("COPY --link   --chmod=u+x a b", "u+x"),
        ("ONBUILD ADD --chmod=a=r --chown=1 a b", "a=r"),
        ("COPY --chmod=0755 a b", ""),
        ("COPY --chmod= a b", ""),
        ("RUN rsync --chmod=u+x a b", ""),
    ],
)
def test_a_mode_that_is_not_in_octal_is_noticed(step, mode):
    progress = Progress({})
    progress.read(f"#5 [one 2/3] {step}")
    assert progress.symbolic_mode == mode


@given(st.lists(st.binary(max_size=20)))
def test_chunks_come_out_as_they_went_in(chunks):
    stream = io.BytesIO(b"".join(map(frames.framed, chunks)) + frames.END + b"next")
    assert list(frames.chunks(stream)) == list(filter(None, chunks))
    assert stream.read() == b"next"
