#!/bin/bash
# Installs what the tests need, then lints, type-checks and tests.
#
#   sudo tests/run.sh                    every check and test, as CI runs it
#   sudo tests/run.sh tests/scheduler    the checks, and the tests in these folders or files
#   sudo tests/run.sh --quick            the checks, the tests that need nothing or only PostgreSQL,
#                                        and the basic end-to-end tests
#   sudo tests/run.sh --full             every check and test, with the longest at full size
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."

packages=(btrfs-progs curl default-jdk-headless git iproute2 libnss3-tools openssh-client openssl python3-pip)
# The tests start these servers themselves.
servers=(nginx pgbouncer squid)
[[ " $* " != *" --full "* ]] || packages+=(buildah)
command -v npm >/dev/null || packages+=(npm)
# Ubuntu has Chromium only as a snap.
grep -qx ID=ubuntu /etc/os-release || packages+=(chromium chromium-headless-shell)
new_servers=()
for server in "${servers[@]}"; do
    [[ -x /usr/sbin/$server ]] || new_servers+=("$server")
done
deploy/install.sh --dev "${packages[@]}" "${servers[@]}"
if ((${#new_servers[@]})) && [[ -d /run/systemd/system ]]; then
    systemctl disable --now "${new_servers[@]}"
fi

export PATH=$PWD/.venv/bin:$PWD/.tools/bin:$PATH:/usr/sbin:/sbin
export PYTHONUNBUFFERED=1
# No test may find the installation that this shell points at.
unset CAISSON_HOME CAISSON_CONFIG CAISSON_URL CAISSON_API_KEY
unset CAISSON_CA_CERT CAISSON_TLS_SERVER_NAME CAISSON_ALLOW_HTTP

# Or else each of the thousands of processes that the tests start would compile its source anew.
unset PYTHONDONTWRITEBYTECODE

exec python -m tests.support.runner "$@"
