"""The forms in which hosts commonly echo a value."""

import base64
import json
from urllib.parse import quote_from_bytes

# A shorter run of base64 would turn up by chance.
_MIN_ENCODED = 8


def encoded_forms(value: bytes, placeholder: bytes) -> dict[bytes, bytes]:
    """Each form, with what replaces it."""
    escaped = json.dumps(value.decode(errors="replace"))[1:-1].encode()
    forms = dict.fromkeys(
        (value, escaped, escaped.replace(b"/", b"\\/"), quote_from_bytes(value, "").encode()),
        placeholder,
    )
    for offset in range(3):
        encoded = _base64_at(value, offset)
        if len(encoded) >= _MIN_ENCODED:
            for form in (encoded, encoded.replace(b"+", b"-").replace(b"/", b"_")):
                forms.setdefault(form, _base64_at(placeholder, offset))
    return forms


def _base64_at(data: bytes, offset: int) -> bytes:
    """The characters that depend on `data` alone, when it follows `offset` other bytes."""
    encoded = base64.b64encode(bytes(offset) + data)
    return encoded[(offset * 8 + 5) // 6 : (offset + len(data)) * 8 // 6]
