"""Gives both listeners the certificate, and follows its files as they are renewed."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from caisson_lib.base.tasks import Tasks
from caisson_lib.rpc.mtls_server import CertificateReloader
from caisson_lib.settings import SettingsError
from caisson_lib.settings.api import ApiSettings
from caisson_lib.settings.key_pair import KeyPair, key_pair_to_serve, read_files

log = logging.getLogger(__name__)

# The content is compared, so it does not matter how a file was replaced, or what its times are.
POLL_SECONDS = 1.0


class _Renewable(ssl.SSLContext):
    """A listener keeps one context for good. This one hands each connection to the newest."""

    newest: ssl.SSLContext

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.newest.wrap_bio(*arguments, **options)


class ServerTls:
    def __init__(self, settings: ApiSettings, pair: KeyPair) -> None:
        self._settings = settings
        self._files: tuple[bytes, bytes] | None = None
        self._problem = ""
        self.context = _Renewable(ssl.PROTOCOL_TLS_SERVER)
        self._use(pair)

    def grpc_credentials(self) -> grpc.ServerCredentials:
        reloader = CertificateReloader(lambda: self._pair)
        return grpc.dynamic_ssl_server_credentials(reloader.first, reloader.fetch)

    def reload(self) -> None:
        """Connections that are open keep the certificate that they began with."""
        before, self._files = self._files, None
        try:
            self._files = read_files(self._settings)
            if self._files != before:
                if (pair := KeyPair.parse(*self._files)) != self._pair:
                    self._use(pair)
                self._problem = ""
        except SettingsError as error:
            if str(error) != self._problem:
                self._problem = str(error)
                log.warning("keeping the old certificate", extra={"error": self._problem})

    def _use(self, pair: KeyPair) -> None:
        self.context.newest, self._pair = pair.context(), pair
        expires = pair.leaf.not_valid_after_utc.isoformat()
        log.info("serving a certificate", extra={"expires": expires})


@asynccontextmanager
async def reloading_tls(settings: ApiSettings) -> AsyncIterator[ServerTls | None]:
    try:
        pair = key_pair_to_serve(settings)
    except SettingsError as error:
        raise SystemExit(str(error)) from None
    tls = ServerTls(settings, pair) if pair else None
    async with Tasks() as tasks:
        if tls:
            tasks.every(POLL_SECONDS, lambda: asyncio.to_thread(tls.reload))
        yield tls
