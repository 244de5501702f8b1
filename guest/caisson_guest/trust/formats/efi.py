"""UEFI's signature lists, in which `update-ca-trust` also writes the system's roots."""

# EFI_CERT_X509_GUID, with which each list starts. Its size follows.
MAGIC = bytes.fromhex("a159c0a5e494a74a87b5ab155c2bf072")


def without_root(content: bytes, root: bytes) -> bytes:
    """p11-kit gives each certificate a list of its own."""
    found = content.find(root)
    start = content.rfind(MAGIC, 0, max(found, 0))
    if start < 0:
        return content
    end = start + int.from_bytes(content[start + len(MAGIC) :][:4], "little")
    return content[:start] + content[end:] if end == found + len(root) else content
