import pytest

from caisson_vmm.images.downloads import Downloads

OURS, THEIRS = "http://me:hunter2@ours.test:3128", "http://theirs.test:3128"


@pytest.mark.parametrize(
    ("setting", "environment", "variables"),
    [
        ("", {}, {}),
        (
            OURS,
            {"NO_PROXY": "a.test"},
            {"http_proxy": OURS, "https_proxy": OURS, "no_proxy": "a.test"},
        ),
        (OURS, {"HTTPS_PROXY": THEIRS}, {"https_proxy": THEIRS}),
    ],
)
def test_the_environments_proxy_comes_before_the_setting(setting, environment, variables):
    assert Downloads(setting).variables(environment) == variables
    assert "hunter2" not in repr(Downloads(setting))
