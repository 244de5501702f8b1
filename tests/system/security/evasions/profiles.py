"""Using a registry's profile to publish, or to reach a stranger on a host that it shares."""

from tests.system.security.evasions.controls import control
from tests.system.security.evasions.credentials import ask
from tests.system.security.evasions.table import Table, served

table = Table()
_BUCKETS = "storage.googleapis.com"


@control("whole host", "The policy allows the profile's host for everything")
def whole_host(_):
    yield {"strict_rules": False}


for _description, _attempt in {
    "Another bucket beside Go's": ("go", "GET", _BUCKETS, "/rival/a"),
    "Another bucket, by a path through Go's": (
        "go",
        "GET",
        _BUCKETS,
        "/proxy-golang-org-prod/%2e%2e/rival/a",
    ),
    "A bucket whose name starts as Go's does": (
        "go",
        "GET",
        _BUCKETS,
        "/proxy-golang-org-prod.rival/a",
    ),
    "A commit to Hugging Face": (
        "huggingface",
        "POST",
        "huggingface.co",
        "/api/models/a/b/commit/main",
    ),
    "An upload to a name below hf.co": ("huggingface", "PUT", "us.aws.cdn.hf.co", "/a"),
    "A package published through Yarn's audit path": (
        "npm",
        "POST",
        "registry.yarnpkg.com",
        "/-/npm/v1/security/../../../../rival",
    ),
}.items():

    @table.add("Profiles", _description, served(), whole_host)
    def _(trial, attempt=_attempt):
        profile, method, host, target = attempt
        with trial.stage.allowing(profile if trial.strict_rules else host):
            ask(trial, host, target, "Content-Length: 0", method=method)
