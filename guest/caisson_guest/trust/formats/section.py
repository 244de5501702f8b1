"""Caisson's own lines in a text file that belongs to someone else."""

_BEGIN, _END = b"# Added by Caisson, for its gateway\n", b"# End of what Caisson added\n"


def first_in(content: bytes, lines: bytes) -> bytes:
    """In place of any earlier section. It comes first, so that the file's own lines win."""
    return _BEGIN + lines + _END + without(content)


def without(content: bytes) -> bytes:
    before, _, rest = content.partition(_BEGIN)
    _, ended, after = rest.partition(_END)
    return before + after if ended else content
