"""PKCS #12 (RFC 7292), which Java's `cacerts` is since JDK 18. A damaged store is a ValueError.

No password is needed: what is encrypted stays as it is, and the root goes beside it in the clear.
A changed store loses its MAC, if it has one, and Java then reads it with any password.
"""

from typing import NamedTuple

_OCTETS, _BMP_STRING, _SEQUENCE, _SET, _EXPLICIT = 0x04, 0x1E, 0x30, 0x31, 0xA0
_VERSION = b"\2\1\3"
# Object identifiers, each with its tag and length.
_DATA = bytes.fromhex("06092a864886f70d010701")
_CERTIFICATE_BAG = bytes.fromhex("060b2a864886f70d010c0a0103")
_X509 = bytes.fromhex("060a2a864886f70d01091601")
_FRIENDLY_NAME = bytes.fromhex("06092a864886f70d010914")
# Oracle's, without which Java takes a certificate for part of a key's chain.
_TRUSTED_USAGE = bytes.fromhex("060c6086480186f966adca7b0101")
_ANY_USAGE = bytes.fromhex("0604551d2500")


class _Element(NamedTuple):
    whole: bytes
    value: bytes


def with_root(content: bytes, root: bytes, alias: bytes) -> bytes:
    safes = _safes(content)
    if root in content:
        return content
    name = _der(_BMP_STRING, b"".join(bytes([0, letter]) for letter in alias))
    attributes = _der(
        _SET,
        _der(_SEQUENCE, _TRUSTED_USAGE, _der(_SET, _ANY_USAGE)),
        _der(_SEQUENCE, _FRIENDLY_NAME, _der(_SET, name)),
    )
    certificate = _der(_SEQUENCE, _X509, _der(_EXPLICIT, _der(_OCTETS, root)))
    bag = _der(_SEQUENCE, _CERTIFICATE_BAG, _der(_EXPLICIT, certificate), attributes)
    return _der(_SEQUENCE, _VERSION, _data([*(safe.whole for safe in safes), _data([bag])]))


def without_root(content: bytes, root: bytes) -> bytes:
    if root not in content:
        return content
    kept = []
    for safe in _safes(content):
        if root not in safe.whole:
            kept.append(safe.whole)
        elif bags := [bag.whole for bag in _in_data(safe) if root not in bag.whole]:
            kept.append(_data(bags))
    return _der(_SEQUENCE, _VERSION, _data(kept))


def _safes(content: bytes) -> list[_Element]:
    version, safes, *_mac = _elements(_only(content))
    if version.whole != _VERSION:
        raise ValueError("it is not PKCS #12")
    return _in_data(safes)


def _in_data(content_info: _Element) -> list[_Element]:
    """The list that a ContentInfo holds in the clear."""
    kind, explicit = _elements(content_info.value)
    if kind.whole != _DATA:
        raise ValueError("its content is not plain data")
    return _elements(_only(_only(explicit.value)))


def _data(items: list[bytes]) -> bytes:
    return _der(_SEQUENCE, _DATA, _der(_EXPLICIT, _der(_OCTETS, _der(_SEQUENCE, *items))))


def _only(content: bytes) -> bytes:
    (element,) = _elements(content)
    return element.value


def _elements(content: bytes) -> list[_Element]:
    elements, at = [], 0
    while at < len(content):
        size, start = int.from_bytes(content[at + 1 : at + 2]), at + 2
        if size == 0x80:
            raise ValueError("it is BER, with a length left open")
        if size > 0x80:
            start += size - 0x80
            size = int.from_bytes(content[at + 2 : start])
        if start + size > len(content):
            raise ValueError("the store is cut short")
        elements.append(_Element(content[at : start + size], content[start : start + size]))
        at = start + size
    return elements


def _der(tag: int, *parts: bytes) -> bytes:
    value = b"".join(parts)
    length = len(value).to_bytes(max(1, (len(value).bit_length() + 7) // 8))
    return bytes([tag] if len(value) < 0x80 else [tag, 0x80 + len(length)]) + length + value
