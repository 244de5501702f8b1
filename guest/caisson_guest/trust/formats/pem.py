"""Bundles of certificates in PEM. Whatever else is in one stays as it is."""

import binascii
import re

# OpenSSL's TRUSTED form has the certificate's uses after it.
_BLOCK = re.compile(
    rb"-----BEGIN (?:TRUSTED )?CERTIFICATE-----([^-]*)-----END (?:TRUSTED )?CERTIFICATE-----\r?\n?"
)


def certificates(content: bytes) -> list[bytes]:
    """Those in the plain form."""
    plain = (match for match in _BLOCK.finditer(content) if b"TRUSTED" not in match[0][:20])
    return [der for match in plain if (der := _decoded(match[1]))]


def has_other(content: bytes, root: bytes) -> bool:
    return any(not _decoded(match[1]).startswith(root) for match in _BLOCK.finditer(content))


def block(certificate: bytes) -> bytes:
    text = binascii.b2a_base64(certificate, newline=False)
    lines = b"\n".join([text[start : start + 64] for start in range(0, len(text), 64)])
    return b"-----BEGIN CERTIFICATE-----\n" + lines + b"\n-----END CERTIFICATE-----\n"


def with_root(content: bytes, root: bytes) -> bytes:
    if (wanted := block(root)) in content:
        return content
    return content + b"\n" * (content[-1:] not in (b"", b"\n")) + wanted


def without_root(content: bytes, root: bytes) -> bytes:
    for match in reversed(list(_BLOCK.finditer(content))):
        if _decoded(match[1]).startswith(root):
            before, after = content[: match.start()], content[match.end() :]
            # p11-kit writes a name from the subject above each, and an empty line below.
            label = before[before.rfind(b"\n", 0, -1) + 1 :]
            if label.startswith(b"# ") and label[2:].strip() in root:
                before, after = before.removesuffix(label), after.removeprefix(b"\n")
            content = before + after
    return content


def _decoded(text: bytes) -> bytes:
    try:
        return binascii.a2b_base64(text)
    except binascii.Error:
        return b""
