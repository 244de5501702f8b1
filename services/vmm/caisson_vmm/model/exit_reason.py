"""Why a VM ended, going by its console. A guest can write anything there, so it is only quoted."""

import re

from caisson_lib.model import guest_exits

_QUOTED_LINES = 8
_QUOTED_CHARS = 600
_STAMP = r"\[ *\d+\.\d+\] "
_PANIC = re.compile(rf"{_STAMP}Kernel panic - not syncing: (.{{0,120}})")
# The last words of Linux's kernel/reboot.c. Without a way to power off, it halts instead.
# After a SysRq key they may not reach the console.
_SHUTDOWN = re.compile(rf"{_STAMP}(?:reboot: Power|reboot: System halted|sysrq: Power Off)")
_REBOOT = re.compile(rf"{_STAMP}(?:reboot: Restarting|reboot: machine restart|sysrq: Resetting)")


def has_shut_down(console: str) -> bool:
    """Whether the guest's kernel says so. Its VMM may run on all the same."""
    return bool(_SHUTDOWN.search(console.rpartition("\n")[2]))


def why_ended(console: str) -> str:
    """On one line, to stand in a sentence."""
    if has_shut_down(console):
        cause = guest_exits.POWERED_OFF
    elif _REBOOT.search(_end(console)):
        cause = guest_exits.REBOOTED
    elif panics := _PANIC.findall(console):
        cause = f"its guest's kernel panicked ({panics[-1]})"
    else:
        cause = "its VM ended: the process crashed or was killed"
    return cause + quoted(console)


def quoted(console: str) -> str:
    return f'. Its console ends with "{_end(console)}"' if console else ""


def _end(console: str) -> str:
    return " | ".join(console.splitlines()[-_QUOTED_LINES:])[-_QUOTED_CHARS:]
