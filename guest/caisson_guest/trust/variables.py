"""The variables for clients that bring roots of their own."""

import os
from collections.abc import Mapping

from caisson_guest.trust import BUNDLE, JAVA_OPTIONS, JAVA_STORE, ROOT

JAVA = "JAVA_TOOL_OPTIONS"
JAVA_STORE_OPTION = "-Djavax.net.ssl.trustStore="
PEM_FILES = {
    "AWS_CA_BUNDLE": BUNDLE,
    "CURL_CA_BUNDLE": BUNDLE,
    "DENO_CERT": ROOT,
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": BUNDLE,
    "HTTPLIB2_CA_CERTS": BUNDLE,
    "NODE_EXTRA_CA_CERTS": ROOT,
    "PIP_CERT": BUNDLE,
    "REQUESTS_CA_BUNDLE": BUNDLE,
    "SSL_CERT_FILE": BUNDLE,
}
WITH_JAVA = PEM_FILES | {JAVA: JAVA_STORE_OPTION + JAVA_STORE}


def installed() -> Mapping[str, str]:
    """Those of this tree. One from an earlier release has none: the vmm sends its own."""
    try:
        return WITH_JAVA if os.stat(JAVA_OPTIONS).st_size else PEM_FILES
    except OSError:
        return {}


def merged(gateway: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """Its own values win. Java's options add up, unless they are empty or name a store."""
    both = {**gateway, **own}
    if JAVA in gateway and own.get(JAVA) and JAVA_STORE_OPTION not in own[JAVA]:
        both[JAVA] = f"{gateway[JAVA]} {own[JAVA]}"
    return both
