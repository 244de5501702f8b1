"""What a failure of the database means: for the operator its cause, and for a caller an outage."""

import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import asyncpg

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database.url import DatabaseHost, UrlError

FAILURES = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_OUTAGES = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TooManyConnectionsError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.IdleInTransactionSessionTimeoutError,
)
# asyncpg's other errors also stand for misuse, which is a bug and not an outage. The last of these
# is an idle connection that has read the server's parting error, and not yet its end of file.
_HUNG_UP = ("closed", "released", "another operation (2) is in progress")
# OpenSSL's codes for a certificate that names another host, or another address.
_WRONG_NAME = (62, 64)
_OUT_OF_DATE = (9, 10, 23)
_LOGIN = "Check the user, the password and any sslcert in database_url, and the server's rules."
_DATABASE = "Create the database, or name another in database_url."
_PARAMETER = "Correct or remove that parameter of database_url."
# By the start of a SQLSTATE.
_FIXES = {"28": _LOGIN, "3D": _DATABASE, "42501": _LOGIN} | dict.fromkeys(
    ("42704", "42601", "22023", "55P02"), _PARAMETER
)
# PgBouncer gives 08P01 for a refusal and for an outage alike.
_POOLERS_FIXES = {
    "authentication failed": _LOGIN,
    "no such user": _LOGIN,
    "SSL required": "Set sslmode=verify-full in database_url.",
    "no such database": _DATABASE,
    "startup parameter": _PARAMETER,
}


class CannotConnectError(Exception):
    """Its message is for the operator. Waiting does not mend one that is `lasting`."""

    def __init__(self, message: str, *, lasting: bool) -> None:
        super().__init__(message)
        self.lasting = lasting


def explain(host: DatabaseHost, error: Exception) -> CannotConnectError:
    if isinstance(error, UrlError):
        return CannotConnectError(str(error), lasting=True)
    if refusal := _refusal(error):
        return CannotConnectError(f"The database at {host} {refusal}", lasting=True)
    return CannotConnectError(f"The database at {host} {_outage(error)}", lasting=False)


def _refusal(error: Exception) -> str | None:
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _WRONG_NAME:
            fix = "Use a name that it has, or sslmode=verify-ca if its authority serves it alone"
        elif error.verify_code in _OUT_OF_DATE:
            fix = "Renew it, or check this host's clock"
        else:
            fix = "Add sslrootcert=FILE to database_url, with its authority's certificate"
        return f"has a certificate that is refused: {error.verify_message.rstrip('.')}. {fix}."
    if isinstance(error, ssl.SSLError) and "ALERT" in str(error.reason):
        return f"refused TLS ({error.reason}). Check sslcert and the TLS versions in database_url."
    if isinstance(error, ConnectionError) and "rejected SSL upgrade" in str(error):
        return (
            "offers no TLS. Turn it on there, or add sslmode=disable to database_url if the "
            "network between is trusted."
        )
    if isinstance(error, asyncpg.ClientConfigurationError | UnicodeError):
        return f"cannot be used: {error}. Correct database_url."
    if isinstance(error, asyncpg.PostgresError):
        state, said = str(getattr(error, "sqlstate", "")), str(error.args[0]).rstrip(".")
        fixes = [fix for start, fix in _FIXES.items() if state.startswith(start)]
        fixes += [fix for sign, fix in _POOLERS_FIXES.items() if sign in said]
        return f"says: {said}. {fixes[0]}" if fixes else None
    return None


def _outage(error: Exception) -> str:
    if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
        return "is read-only. Promote it, or name the primary in database_url."
    if isinstance(error, asyncpg.ConnectionDoesNotExistError):
        # In TLS 1.3 the alert that refuses a client's certificate is often lost to a reset.
        return "hung up. It is restarting, or does not accept the sslcert of database_url."
    if isinstance(error, asyncpg.PostgresError):
        return f"says: {str(error.args[0]).rstrip('.')}."
    if isinstance(error, TimeoutError):
        return "did not answer in time. Check the firewall, and that a pooler's pool is not full."
    if isinstance(error, socket.gaierror):
        cause = error.strerror
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError):
        cause = os.strerror(error.errno)
    else:
        cause = str(error) or type(error).__name__
    return f"cannot be reached: {cause}. Check that it runs, and the host in database_url."


@contextmanager
def outages_as_errors() -> Iterator[None]:
    """A caller may be any tenant, so it learns nothing of where the database is."""
    try:
        yield
    except (*FAILURES, CannotConnectError) as error:
        hung_up = not isinstance(error, asyncpg.PostgresError) and any(
            sign in str(error) for sign in _HUNG_UP
        )
        if not (hung_up or isinstance(error, (*_OUTAGES, CannotConnectError))):
            raise
        raise CaissonError(
            Reason.UNAVAILABLE,
            f"The database did not answer ({type(error).__name__}). "
            "Try again; if it lasts, run `caisson doctor`.",
        ) from None
