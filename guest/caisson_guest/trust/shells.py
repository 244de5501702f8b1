"""Keeps the variables in shells that start afresh: by su, sudo, ssh, cron or `env -i bash -l`."""

import re
from collections.abc import Mapping
from contextlib import suppress

from caisson_guest.trust.formats import section
from caisson_guest.trust.tree import Editor, read

# pam_env reads it, for su, sshd and cron.
_ENVIRONMENT = "/etc/environment"
_PROFILE = "/etc/profile.d/00-caisson-trust.sh"
_SUDOERS = "/etc/sudoers.d/caisson-trust"
# What pam_env and a shell both take literally between double quotes.
_PLAIN = re.compile(r"[\w /.,:=+@%*|-]*", re.ASCII)


def add(editor: Editor, gateway: Mapping[str, str], merged: Mapping[str, str]) -> None:
    """`merged` has the image's own values, which are used where they can be written."""
    values = {
        name: merged[name] if _PLAIN.fullmatch(merged[name]) else value
        for name, value in gateway.items()
    }
    assignments = "".join(f'{name}="{value}"\n' for name, value in values.items())
    defaults = "".join(f'export {name}="${{{name}-{value}}}"\n' for name, value in values.items())
    with suppress(OSError):
        editor.write(_ENVIRONMENT, section.first_in(read(_ENVIRONMENT), assignments.encode()))
    with suppress(OSError):
        editor.replace(_PROFILE, defaults.encode())
    with suppress(OSError):
        editor.replace(_SUDOERS, f'Defaults env_keep += "{" ".join(values)}"\n'.encode(), 0o440)
