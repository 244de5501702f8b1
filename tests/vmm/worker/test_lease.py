import json

import pytest

from caisson_lib.base.home import Home
from caisson_lib.settings import parse_settings
from caisson_vmm.worker.lease import WorkerLease


def test_a_lease_file_is_read_unless_its_format_is_newer(tmp_path):
    settings = parse_settings(Home(tmp_path), "", {})
    path = settings.home.state("vmm") / "tenure.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"version": 1, "life": 7, "lease_seconds": 30}))
    assert WorkerLease(settings, None, None).incarnation == 7

    path.write_text(json.dumps({"version": 2, "life": 7, "lease_seconds": 30}))
    with pytest.raises(SystemExit, match="newer release"):
        WorkerLease(settings, None, None)
