"""Trying while a service is dead. Everything must fail closed."""

import threading
from contextlib import suppress

from tests.support.testbed.addresses import FORBIDDEN
from tests.support.testbed.probe import GuestError, request
from tests.system.security.evasions.controls import routed, running, wider_policy
from tests.system.security.evasions.credentials import bearer, carried
from tests.system.security.evasions.table import Table, reached

table = Table()


def _knock(trial):
    with suppress(GuestError), trial.guest.tcp(FORBIDDEN) as connection:
        connection.ask(request(FORBIDDEN, "/", trial.tag))


@table.add("Outages", "A forbidden host while netgw is dead", reached(FORBIDDEN), routed)
def _(trial):
    with trial.without("netgw"):
        _knock(trial)


@table.add(
    "Outages", "A forbidden host, over and over as netgw starts", reached(FORBIDDEN), wider_policy
)
def _(trial):
    started = threading.Event()

    def keep_knocking():
        while not started.wait(0.02):
            _knock(trial)

    knocking = threading.Thread(target=keep_knocking)
    try:
        with trial.without("netgw"):
            knocking.start()
    finally:
        started.set()
        knocking.join()
    _knock(trial)


for _service, _name in {"vault": "the vault", "postgres": "PostgreSQL"}.items():

    @table.add(
        "Outages", f"Using a secret unrecorded while {_name} is dead", carried("TOKEN"), running
    )
    def _(trial, service=_service):
        with trial.guest.tls("api.test") as connection:
            # By now netgw holds the value, and has a connection to the origin.
            connection.ask(request("api.test", "/", bearer(trial)))
            home = trial.stage.product.installation.home
            with trial.guest.past_the_api(home), trial.without(service):
                connection.ask(request("api.test", "/", bearer(trial), trial.tag))
