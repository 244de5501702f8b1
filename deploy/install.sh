#!/bin/bash
# Installs what Caisson needs on Debian 12+ or Ubuntu 24.04+, and Caisson itself into .venv.
#
#   sudo deploy/install.sh [--dev] [PACKAGE...]
#
# --dev adds the linters and test tools. PACKAGEs are further apt packages.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."
umask 022

fail() {
    echo "$1" >&2
    exit 1
}

installed() {
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

apt_get() {
    DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
        apt-get -qq -o DPkg::Lock::Timeout=600 -o Acquire::Retries=3 "$@" </dev/null
}

install_packages() {
    local package missing=()
    for package in "$@"; do
        installed "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]}"
    # Caisson runs a PostgreSQL of its own, so the package is told not to make and start one.
    no_cluster=/etc/postgresql-common/createcluster.d/caisson-install.conf
    mkdir -p "${no_cluster%/*}"
    trap 'rm -f "$no_cluster"' EXIT
    echo 'create_main_cluster = false' >"$no_cluster"
    # One broken third-party source should not stop packages that come from the others.
    apt_get update || echo "apt-get update failed in part; going on with the lists that it has." >&2
    apt_get install --yes --no-install-recommends "${missing[@]}"
    rm "$no_cluster"
}

[[ $(uname -sm) == "Linux x86_64" ]] || fail "Caisson's services need Linux on x86_64."
command -v apt-get >/dev/null || fail "This script needs Debian or Ubuntu. See docs/operating/operations.md."
((EUID == 0)) || fail "This needs root. Run it with sudo."

groups=(--no-dev --inexact)
if [[ ${1-} == --dev ]]; then
    groups=()
    shift
fi

packages=(
    ca-certificates debian-archive-keyring e2fsprogs fuse3 libseccomp2 mmdebstrap mount nftables
    python3 python3-venv qemu-system-x86 util-linux "$@"
)
compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || packages+=(postgresql)
install_packages "${packages[@]}"

/usr/bin/python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "Caisson needs Python 3.11 or later, as in Debian 12 and Ubuntu 24.04."

# The host's own trust store, which is where a company's proxy has its certificate.
export SSL_CERT_FILE=${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}
export PIP_CERT=${PIP_CERT:-$SSL_CERT_FILE}
# A copy of its own, since one that the host has may be too old for the lock file.
if [[ ! -x .tools/bin/uv ]]; then
    echo "Installing uv into .tools"
    /usr/bin/python3 -m venv .tools
    .tools/bin/pip install --quiet --disable-pip-version-check 'uv>=0.13,<0.14'
fi

echo "Installing Caisson into .venv"
env -u VIRTUAL_ENV -u UV_PROJECT_ENVIRONMENT .tools/bin/uv sync --quiet --frozen \
    --compile-bytecode --python /usr/bin/python3 --all-extras "${groups[@]}"
