"""Commands against the limits of execve, with this machine's own shells and kernel."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caisson_guest.model.arguments import MAX_STRING_BYTES, fitted, script_index
from caisson_guest.model.errors import INVALID_ARGUMENT, AgentError

ENV = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}


@settings(max_examples=10, deadline=None)
@given(
    st.sampled_from(["/bin/sh", "/bin/bash"]),
    st.text("a é😀$`'\"\\\n", min_size=1, max_size=20),
    st.sampled_from([MAX_STRING_BYTES - 100, MAX_STRING_BYTES, 400_000]),
)
def test_a_script_of_any_length_keeps_its_text_parameters_and_input(shell, unit, size):
    text = unit * (size // len(unit.encode()))
    script = f"# a comment\ncat <<'END'\n{text}\nEND\necho $0 $# $2; cat; exit 3"
    argv = fitted([shell, "-e", "-c", script, "name", "one", "two"], ENV)
    ended = subprocess.run(argv, env=ENV, input=b"typed", capture_output=True, check=False)
    assert (ended.stdout.decode(), ended.returncode) == (f"{text}\nname 2 two\ntyped", 3)


def test_the_longest_command_that_is_allowed_starts():
    def argv(count):
        return ["/bin/true", *["x" * 991] * count]

    assert subprocess.run(fitted(argv(2088), ENV), env=ENV, check=False).returncode == 0
    with pytest.raises(AgentError, match="together they may take"):
        fitted(argv(2089), ENV)


@pytest.mark.parametrize(
    ("line", "index"),
    [
        ("/bin/bash -l -c script", 3),
        ("sh -lc script name", 2),
        ("bash --norc -euo pipefail -c -- script", 6),
        ("bash -l file -c word", None),
        ("bash -c", None),
        ("python3 -c code", None),
    ],
)
def test_only_a_shells_script_is_split(line, index):
    assert script_index(line.split()) == index


@pytest.mark.parametrize(
    ("argv", "env", "cause"),
    [
        (["python3", "-c", "x" * 140_000], {}, "Argument 2 has 140000 bytes"),
        (["true"], {"BIG": "x" * 140_000}, "The variable BIG has 140004 bytes"),
        (["sh", "-c", "x" * 3_000_000], {}, "together they may take"),
    ],
    ids=["argument", "variable", "script"],
)
def test_what_cannot_fit_is_refused_with_its_cause(argv, env, cause):
    with pytest.raises(AgentError, match=cause) as caught:
        fitted(argv, env)
    assert caught.value.reason == INVALID_ARGUMENT
