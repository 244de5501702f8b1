"""What browsers are told to enforce on the console's replies. No I/O."""

import hashlib
import re
from base64 import b64encode

_TERMINAL_FRAME = "terminal/frame.html"
_IMPORT_MAP = re.compile(rb'<script type="importmap">(.*?)</script>', re.DOTALL)
_EVERY_PAGE = (
    "default-src 'none'",
    "base-uri 'none'",
    "form-action 'none'",
    # With no policy allowed, every way of turning a string into markup or script throws.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_CONSOLE = (
    "style-src 'self'",
    "img-src 'self' blob:",
    "connect-src 'self'",
    "frame-src 'self'",
    "frame-ancestors 'none'",
)
# xterm.js parses what guests print, and needs inline styles. So it runs in an origin of its own,
# away from the key, and can make no calls.
_TERMINAL = (
    "sandbox allow-scripts",
    "style-src 'self' 'unsafe-inline'",
    "frame-ancestors 'self'",
)
_ALWAYS = {
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
}
FOR_CALL = {**_ALWAYS, "cache-control": "no-store"}


def for_file(name: str, content: bytes) -> dict[str, str]:
    digests = (b64encode(hashlib.sha256(each).digest()) for each in _IMPORT_MAP.findall(content))
    scripts = " ".join(["script-src 'self'", *(f"'sha256-{each.decode()}'" for each in digests)])
    own = _TERMINAL if name == _TERMINAL_FRAME else _CONSOLE
    headers = {
        **_ALWAYS,
        "cache-control": "no-cache",
        "content-security-policy": "; ".join([*_EVERY_PAGE, scripts, *own]),
        # Of the content alone, so that every replica gives the same.
        "etag": f'"{hashlib.sha256(content).hexdigest()[:32]}"',
    }
    if name.startswith(("terminal/", "vendor/")):
        # To the terminal's frame these are another origin's modules.
        return headers | {"access-control-allow-origin": "*"}
    return headers | {"cross-origin-opener-policy": "same-origin"}
