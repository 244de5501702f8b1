"""The console's files. What browsers do with them is tested in tests/system/console."""

import hashlib

from caisson_api.frontends.console.files import STATIC, read_files


def test_the_libraries_are_as_their_makers_published_them():
    vendor = STATIC / "vendor"
    lines = (vendor / "SHA256SUMS").read_text().splitlines()
    found = {
        path.relative_to(vendor).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in vendor.glob("*/*")
    }
    assert found and found == {name: digest for digest, name in map(str.split, lines)}


def test_only_the_terminals_frame_may_be_framed_and_no_file_runs_inline_script():
    policies = {
        name: dict(
            each.partition(" ")[::2] for each in file.headers["content-security-policy"].split("; ")
        )
        for name, file in read_files().items()
    }
    framed = [name for name, policy in policies.items() if policy["frame-ancestors"] != "'none'"]
    assert framed == ["terminal/frame.html"]
    assert policies[framed[0]]["sandbox"] == "allow-scripts"
    assert "connect-src" not in policies[framed[0]]
    for policy in policies.values():
        assert policy["default-src"] == policy["trusted-types"] == "'none'"
        assert "unsafe" not in policy["script-src"]
