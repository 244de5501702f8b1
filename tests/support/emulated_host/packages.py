"""The files of installed Debian packages, with all that they depend on."""

import os
import re
import subprocess


def _query(*arguments):
    return subprocess.run(["dpkg-query", *arguments], capture_output=True, text=True).stdout


def _names(field):
    return re.findall(r"(?:^|[,|] *)([a-z0-9][a-z0-9+.-]*)", field)


def installed_files(wanted, without):
    """`without` is a pattern for dependencies that are large and never loaded."""
    fields = "${db:Status-Status}\t${Package}\t${binary:Package}\t${Pre-Depends},${Depends}\n"
    installed = {}
    for line in _query("--show", f"--showformat={fields}").splitlines():
        status, name, qualified, depends = line.split("\t")
        if status == "installed" and qualified in (name, f"{name}:amd64"):
            installed[name] = qualified, _names(depends)
    if missing := sorted(set(wanted) - set(installed)):
        raise SystemExit(f"The emulated host needs `apt-get install {' '.join(missing)}`.")
    chosen, pending = {}, list(wanted)
    while pending:
        name = pending.pop()
        if name in installed and name not in chosen and not re.fullmatch(without, name):
            chosen[name], needs = installed[name]
            pending += needs
    paths = _query("--listfiles", *chosen.values()).splitlines()
    documents = tuple(f"/usr/share/{name}/" for name in ("doc", "info", "locale", "man"))
    return {
        os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        for path in paths
        if path.startswith("/") and not path.startswith(documents)
        if os.path.islink(path) or os.path.isfile(path)
    }
