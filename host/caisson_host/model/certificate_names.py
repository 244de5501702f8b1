"""Which names a certificate is good for, and by which this host's clients know it. No I/O."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address

from cryptography import x509
from cryptography.x509.oid import NameOID


def names_in(certificate: x509.Certificate) -> list[str]:
    try:
        listed = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return []
    hosts = [name.lower() for name in listed.get_values_for_type(x509.DNSName)]
    return hosts + [str(address) for address in listed.get_values_for_type(x509.IPAddress)]


def common_names(certificate: x509.Certificate) -> list[str]:
    """OpenSSL falls back on these. Browsers do not."""
    found = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return [str(each.value).lower() for each in found]


def covers_names_below(names: Sequence[str], domain: str) -> bool:
    """Clients refuse a wildcard that stands straight below a top-level name."""
    return f"*.{domain}" in names and "." in domain


def server_name(names: Sequence[str], address: IPv4Address | IPv6Address) -> str:
    """The name to verify when calling this address. Empty if the address itself will do."""
    if str(address) in names:
        return ""
    if address.is_loopback and "localhost" in names:
        return "localhost"
    ranked = sorted(names, key=lambda name: (name == "localhost", name.startswith("*")))
    return ranked[0].replace("*", "api") if ranked else ""
