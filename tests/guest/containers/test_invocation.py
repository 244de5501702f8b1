import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.containers.invocation import Invocation, parse
from caisson_guest.containers.layer import drop_copies, upper_folder

GLOBAL = "--root /run/docker/runc --log /b/log.json --log-format json --systemd-cgroup"


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("create --bundle /b --pid-file /b/pid one", ("create", "one", "/b", "", False)),
        ("run --bundle=/b --keep one", ("run", "one", "/b", "", True)),
        ("run one -d -b /b", ("run", "one", "/b", "", False)),
        ("exec --process /p --detach --pid-file run one", ("exec", "one", ".", "/p", False)),
        ("exec -e A=1 one ps -p 1", ("exec", "one", ".", "", False)),
        ("kill run 9", ("kill", "run", ".", "", False)),
        ("create ../one", ("create", "", ".", "", False)),
    ],
)
def test_command_lines(line, wanted):
    assert parse(f"{GLOBAL} {line}".split()) == Invocation(*wanted)


@given(st.lists(st.sampled_from(["run", "exec", "-b", "--root", "--", "-", "", "a/b"]) | st.text()))
def test_any_line_gives_an_id_that_can_name_a_file(arguments):
    assert "/" not in parse(arguments).container


def test_the_upper_folder_is_that_of_the_last_mount():
    def line(inner, point, kind, options):
        return f"1 2 0:3 {inner} {point} rw shared:4 - {kind} {kind} rw,{options}\n"

    overlay = line("/", "/a", "overlay", "lowerdir=/l,upperdir=/u,workdir=/w")
    assert upper_folder(overlay, "/a") == "/u"
    assert upper_folder(overlay, "/b") is None
    assert upper_folder(overlay + line("/", "/a", "tmpfs", "size=1"), "/a") is None
    assert upper_folder(line("/part", "/a", "overlay", "upperdir=/u"), "/a") is None


def test_no_link_in_a_layer_is_followed(tmp_path):
    for folder in ("upper/real", "outside"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "file").touch()
    (tmp_path / "upper/link").symlink_to(tmp_path / "outside")
    drop_copies(str(tmp_path / "upper"), ["/real/file", "/link/file"])
    assert [path.parent.name for path in tmp_path.glob("**/file")] == ["outside"]
