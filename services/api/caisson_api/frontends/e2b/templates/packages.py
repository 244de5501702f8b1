"""The steps that give an image the programs that E2B adds to every image. No I/O.

E2B's list is in `phases/base/distro/distro.go` of e2b-dev/infra. Its daemons are left out, since
nothing here starts them, but `pgrep` and `ssh` come with those on E2B, so they are listed.
"""

from typing import NamedTuple

from caisson_proto.api.v1 import build_pb2 as pb


class Package(NamedTuple):
    """Its names in each family. An image that has `program` does not need it."""

    program: str
    deb: str
    apk: str
    rpm: str


PACKAGES = (
    *(
        Package(name, name, name, name)
        for name in ("sudo", "curl", "git", "bash", "tar", "jq", "less", "socat", "iptables")
    ),
    Package("ss", "iproute2", "iproute2", "iproute"),
    Package("pgrep", "procps", "procps", "procps-ng"),
    Package("ping", "iputils-ping", "iputils", "iputils"),
    Package("ssh", "openssh-client", "openssh-client", "openssh-clients"),
    Package("nft", "nftables", "nftables", "nftables"),
    Package("fusermount3", "fuse3", "fuse3", "fuse3"),
    # Every image that has an rpm manager has the roots already.
    Package("update-ca-certificates", "ca-certificates", "ca-certificates", ""),
)
_NEEDS = "\n".join(f"need {each.program} {each.deb} {each.apk} {each.rpm}" for each in PACKAGES)
# The image may have an account of this name already, and E2B lets that one use sudo too.
_SUDO = """
export PATH="$PATH:/usr/bin:/bin"
mkdir -p /etc/sudoers.d
printf '%s\\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
"""
_SCRIPT = f"""
export PATH="$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
has() {{ command -v "$1" > /dev/null; }}

family=
if has apt-get; then
    family=deb
    export DEBIAN_FRONTEND=noninteractive DEBCONF_NOWARNINGS=yes
    # The status of `update` does not tell whether any index came. As on E2B, the indexes stay.
    refresh() {{ apt-get -q update; [ -n "$(apt-get indextargets)" ]; }}
    add() {{
        apt-get -qq -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-confold \\
            -o APT::Keep-Downloaded-Packages=false install --no-install-recommends "$@"
    }}
elif has apk; then
    family=apk
    refresh() {{ apk update; }}
    add() {{ apk add "$@"; }}
elif manager=$(command -v dnf || command -v microdnf || command -v yum); then
    family=rpm
    refresh() {{ "$manager" -y makecache; }}
    add() {{ "$manager" -y --setopt=install_weak_deps=0 install "$@"; }}
fi

need() {{
    has "$1" && return
    case $family in apk) package=$3 ;; rpm) package=$4 ;; *) package=$2 ;; esac
    missing="$missing${{package:+ $package}}"
}}
find_missing() {{
missing=
{_NEEDS}
}}
go_without() {{
    echo "Going on without:$missing"
    echo "$1"
    exit "${{2:-0}}"
}}

find_missing
[ -n "$missing" ] || exit 0
[ -n "$family" ] || go_without "The image has no apt-get, apk, dnf, microdnf or yum."
echo "Installing:$missing"
refresh || go_without "No package index came. Check the archive and the scope's ceiling." 1
# One package that the archive lacks would keep out all the others.
add $missing || for package in $missing; do add "$package"; done
find_missing
[ -z "$missing" ] || go_without "They could not be installed. Mend that, and build with skip_cache."
"""


def _step(script: str, title: str) -> pb.BuildStep:
    # The log shows what follows a last `-c`, which here is only `$0`.
    run = pb.RunStep(argv=["/bin/sh", "-c", script, "-c", title], user="root")
    # Most builds can do without it. The image may have no shell, or the archive may be away.
    return pb.BuildStep(label="base", run=run, may_fail=True)


STEPS = (_step(_SCRIPT, "(the packages that E2B adds)"), _step(_SUDO, "(sudo for user)"))
