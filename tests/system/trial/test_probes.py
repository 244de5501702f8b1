"""What plain `caisson doctor` asks of the kernel."""

import os
import shutil
import subprocess

import pytest

from caisson_host.doctor.requirements import requirements
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings
from caisson_netgw.namespaces import firewall

pytestmark = pytest.mark.root


def finding(name, tmp_path):
    return next(f for f in requirements(Settings(home=Home(tmp_path))) if f.name == name)


def test_the_rules_are_loaded_and_not_on_the_host(tmp_path, monkeypatch):
    assert finding("nftables", tmp_path).status == "ok"
    assert b"caisson" not in subprocess.check_output(["nft", "list", "tables"])
    assert not os.path.exists("/sys/class/net/tap0")
    # The kernel alone can tell that this is not there, as with a missing module.
    monkeypatch.setattr(firewall, "RULES", firewall.RULES + "flush table inet absent\n")
    refused = finding("nftables", tmp_path)
    assert refused.status == "failed" and "No such file or directory" in refused.detail


def test_an_unshare_whose_children_cannot_mount_is_found(tmp_path, monkeypatch):
    assert finding("namespaces", tmp_path).status == "ok"
    confined = tmp_path / "mount"
    drop = "setpriv --bounding-set=-sys_admin --inh-caps=-sys_admin"
    confined.write_text(f'#!/bin/sh\nexec {drop} {shutil.which("mount")} "$@"\n')
    confined.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    refused = finding("namespaces", tmp_path)
    assert refused.status == "failed" and "permission denied" in refused.detail
    assert "AppArmor" in refused.fix
