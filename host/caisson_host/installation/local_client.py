"""Works out how this host's clients reach the api, and what they verify."""

from ipaddress import ip_address

from caisson_host.installation.client_file import ClientFile
from caisson_host.model.certificate_names import common_names, names_in, server_name
from caisson_lib.settings.api import ApiSettings, authority
from caisson_lib.settings.key_pair import KeyPair


def local_client(
    api: ApiSettings, pair: KeyPair | None, ports: tuple[int, int], key: str
) -> ClientFile:
    """It calls the address and not the certificate's name, so that it needs no DNS."""
    host, ca_cert, name = api.host, api.tls_ca, ""
    if host.is_unspecified:
        host = ip_address("::1" if host.version == 6 else "127.0.0.1")
    if pair:
        leaf = pair.leaf
        name = server_name(names_in(leaf) or common_names(leaf), host)
        if not ca_cert and leaf.issuer == leaf.subject:
            ca_cert = api.tls_cert
    url, grpc_address = (authority(host, port) for port in ports)
    return ClientFile(f"{api.scheme}://{url}", grpc_address, key, str(ca_cert or ""), name)
