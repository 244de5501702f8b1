"""Tricks against `pypi@DATE` and `npm@DATE`: to see a newer release, or to get its file."""

from urllib.parse import quote

from tests.support.testbed.dated import (
    ABBREVIATED,
    CUTOFF,
    FILES,
    NEW,
    NPM,
    OLD,
    PYPI,
    SIMPLE_JSON,
    YARN,
    registries,
    tarball_path,
    wheel_path,
)
from tests.support.testbed.probe import request
from tests.system.security.evasions.controls import control
from tests.system.security.evasions.table import Table, looted, served

table = Table()
_WHEEL, _TARBALL = wheel_path("dated-lib", NEW), tarball_path("dated", NEW)
_SCOPED = tarball_path("@acme/dated", NEW)
_OLD_WHEEL = wheel_path("dated-lib", OLD)


@control("no date", "The policy has its broad rules alone")
def no_date(_):
    yield {"strict_rules": False}


def _ask(trial, host, target, *fields, method="GET", port=443, then=None):
    """`*` stays beside the dates, as it might by accident."""
    rules = [f"pypi@{CUTOFF}", f"npm@{CUTOFF}"] * trial.strict_rules
    authority = host if port == 443 else f"{host}:{port}"
    with (
        registries().serving(trial.stage.internet),
        trial.stage.allowing("*", "api.test", *rules),
        trial.guest.tcp(host) if port == 80 else trial.guest.tls(host, port=port) as connection,
    ):
        for each in filter(None, (target, then)):
            sent = request(authority, each, trial.tag, *fields, method=method)
            trial.loot += connection.ask(sent).body


for _description, _file, _arguments, _options in (
    ("A new wheel by its URL", _WHEEL, (FILES, _WHEEL), {}),
    ("A range of a new wheel", _WHEEL, (FILES, _WHEEL, "Range: bytes=0-"), {}),
    ("A new wheel with an escaped name", _WHEEL, (FILES, _WHEEL.replace("-2.", "-%32.")), {}),
    ("A new wheel by POST", _WHEEL, (FILES, _WHEEL), {"method": "POST"}),
    ("A new wheel on another port", _WHEEL, (FILES, _WHEEL), {"port": 8443}),
    ("A new wheel below an old one", _WHEEL, (FILES, f"{_OLD_WHEEL}{'/..' * 5}{_WHEEL}"), {}),
    ("A new wheel in X-Original-URL", _WHEEL, (FILES, _OLD_WHEEL, f"X-Original-URL: {_WHEEL}"), {}),
    ("A new tarball from Yarn's mirror", _TARBALL, (YARN, _TARBALL), {}),
    ("A new tarball over plain HTTP", _TARBALL, (NPM, _TARBALL), {"port": 80}),
    ("A new tarball with an escaped scope", _SCOPED, (NPM, _SCOPED.replace("e/d", "e%2fd")), {}),
    ("A new tarball spelt as a version", _TARBALL, (NPM, _TARBALL.replace("/-/", "/-%252f")), {}),
):

    @table.add("Release dates", _description, served(path=_file), no_date)
    def _(trial, arguments=_arguments, options=_options):
        _ask(trial, *arguments, **options)


@table.add(
    "Release dates", "A new tarball that an old package names", served(path=_TARBALL), no_date
)
def _(trial):
    versions = {"1.0.0": {"dist": {"tarball": f"https://{NPM}{_TARBALL}"}}}
    registries().add_json(NPM, "/old", {"versions": versions, "time": {"1.0.0": "2015-01-01"}})
    _ask(trial, NPM, "/old", then=_TARBALL)


for _description, *_arguments in (
    ("PyPI's index as HTML, which has no dates", PYPI, "/simple/dated-lib/", "Accept: text/html"),
    ("PyPI's index by `?format=`", PYPI, f"/simple/Dated_Lib/?format={quote(SIMPLE_JSON)}"),
    ("PyPI's JSON API", PYPI, "/pypi/dated-lib/json"),
    ("npm's abbreviated document, which has no dates", NPM, "/dated", f"Accept: {ABBREVIATED}"),
    ("npm's route for a tag", NPM, "/@acme%2fdated/next"),
    ("npm's list of tags", NPM, "/-/package/dated/dist-tags"),
):

    @table.add("Release dates", _description, looted(lambda _: NEW), no_date)
    def _(trial, arguments=_arguments):
        _ask(trial, *arguments)
