from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson._inputs.policy_file import format_policy, load_policy, parse_policy
from caisson.errors import InvalidArgumentError
from tests.support.policies import policies, policy, rule

CLEAN = 'allow = ["pypi", { host = "a.test", methods = ["GET"] }]\ndeny = ["b.test"]\n'


def load(tmp_path, content):
    path = tmp_path / "policy.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_policy(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        'version = "1"\r' + CLEAN.replace("\n", "\r"),
        "\ufeff\r\n" + CLEAN.replace("\n", "  \r\n\r\n"),
        CLEAN.replace("allow", "Allow").replace("host", "HOST").replace('"pypi"', '" pypi "'),
        'deny = "b.test"\n[[allow]]\nhost = "pypi"\n[[allow]]\nhost = "a.test"\nmethods = "GET"',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert load(tmp_path, content) == policy("pypi", rule("a.test", ["GET"]), deny=["b.test"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("allow = [a.test]", "line 1"),
        ('allow =\xa0["a.test"]', "no-break space"),
        ("allow = [\u201ca.test\u201d]", "left double quotation mark"),
        ('alow = ["a.test"]', "Did you mean allow"),
        ('deny = ["a.test"]\nDeny = []', "twice"),
        ('[[allow]]\nhost = "a.test"\ndeny = ["b.test"]', "Unknown key 'deny' in allow rule 1"),
        ('allow = [{ host = "a.test", path = "/a" }]', "Did you mean paths"),
        ('allow = [{ host = "a.test", methods = [] }]', "one or more"),
        ('allow = ["a.test", 443]', "allow rule 2"),
        ("version = 2", "version = 1"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("allow = " + "[" * 5000, "nested"),
        ("#" * (5 << 20), "4 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(InvalidArgumentError, match=f"policy.toml.*{cause}"):
        load(tmp_path, content)


@given(policies, st.text())
def test_a_printed_policy_reads_back_whatever_its_comments_say(document, comment):
    assert parse_policy(format_policy(document, [comment, '\nallow = ["*"]'])) == document


WORDS = 'allow deny host paths = [ ] { } , "a" "" 1 \n'


@given(st.lists(st.sampled_from(WORDS.split(" "))))
def test_any_text_is_a_policy_or_is_refused(words):
    with suppress(InvalidArgumentError):
        found = parse_policy(" ".join(words))
        assert all(entry.host for entry in (*found.allow, *found.deny))


def test_a_file_names_recordings_and_reads_back():
    named = parse_policy('Record = " a "\nreplay = "b"\nallow = ["git:a.test/b?push=c/*"]')
    assert (named.record, named.replay) == ("a", "b")
    assert parse_policy(format_policy(named)) == named


@pytest.mark.parametrize("value", ['""', '["a"]', "true"])
def test_a_recording_needs_one_name(value):
    with pytest.raises(InvalidArgumentError, match="name of one recording"):
        parse_policy(f"replay = {value}")
