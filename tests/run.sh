#!/bin/bash
# Installs what the tests need, then lints, type-checks and tests.
#
#   sudo tests/run.sh            every test, as CI runs it
#   sudo tests/run.sh --full     the same, with the longest tests at full size
#   sudo tests/run.sh --quick    the checks, the unit tests and the basic end-to-end tests
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."

if [[ $* != "" && $* != --quick && $* != --full ]]; then
    echo "Usage: sudo tests/run.sh [--quick | --full]" >&2
    exit 2
fi
[[ $* != --full ]] || export TESTS_AT_FULL_SIZE=1

if [[ $* != --quick ]] && ! command -v micromamba >/dev/null; then
    echo "Put micromamba on root's PATH. The tests get servers from conda-forge with it." >&2
    exit 1
fi

packages=(btrfs-progs curl default-jdk-headless git iproute2 libnss3-tools openssl python3-pip)
# The tests start these servers themselves.
servers=(nginx pgbouncer squid)
[[ $* != --full ]] || packages+=(buildah)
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

logs=$PWD/.cache/test-logs
rm -rf "$logs"
mkdir -p "$logs"

# Runs one part, and prints its last line, or all that it wrote if it failed.
part() {
    local name=$1 began=$SECONDS
    shift
    if "$@" </dev/null >"$logs/$name.log" 2>&1; then
        echo "passed  $name ($((SECONDS - began)) s)  $(tail -n 1 "$logs/$name.log")"
        touch "$logs/$name.passed"
    else
        flock "$logs" cat "$logs/$name.log"
        echo "FAILED  $name ($((SECONDS - began)) s)"
    fi
}

suite() {
    part "$1" pytest -q -ra --durations=15 -o cache_dir="$logs/$1.cache" "${@:2}"
}

checks() {
    part protos python tools/protos.py check
    part sync-sdk python tools/sync_sdk.py check
    part ruff ruff check
    part format ruff format --check
    part imports lint-imports
    part mypy mypy
    suite unit tests/unit
}

images() {
    part images python -m tests.support.build_images
}

# The longest first. Each lane takes the next that no other has claimed.
suites=(
    "e2e tests/system/e2e --ignore=tests/system/lifecycle --ignore=tests/system/templates"
    "integration tests/integration --ignore=tests/system/database"
    "cluster tests/system/cluster"
    "e2b tests/system/e2b"
    "security tests/system/security"
    "templates tests/system/templates"
    "console tests/system/console"
    "deploy tests/system/deploy"
    # In a process of its own, since gRPC's threads stay in the network namespaces that it enters.
    "database tests/system/database"
    "observability tests/system/observability"
)

remaining_suites() {
    local line words
    for line in "${suites[@]}"; do
        read -ra words <<<"$line"
        if mkdir "$logs/${words[0]}.cache" 2>/dev/null; then
            suite "${words[@]}"
        fi
    done
}

first_lane() {
    part firecracker python -m tests.support.emulated_host
    remaining_suites
}

second_lane() {
    images
    touch "$logs/images.ended"
    remaining_suites
}

third_lane() {
    checks
    # Sandboxes would starve the build.
    until [[ -e $logs/images.ended ]]; do sleep 1; done
    remaining_suites
}

# With job control each lane is a process group that can be interrupted, as its clean-up needs.
set -m
trap 'for lane in $(jobs -p); do kill -INT -- "-$lane"; done; wait; exit 130' INT TERM

side_by_side() {
    local lanes=() lane
    for lane in "$@"; do
        "$lane" &
        lanes+=($!)
    done
    for lane in "${lanes[@]}"; do
        wait "$lane"
    done
}

if [[ $* == --quick ]]; then
    side_by_side checks images
    suite e2e tests/system/e2e/test_public_api.py -m 'not slow'
else
    side_by_side first_lane second_lane third_lane
    # Alone, since its dozens of VMs would leave a neighbour too little of the processor.
    suite lifecycle tests/system/lifecycle
    [[ $* != --full ]] || part systemd python -m tests.support.systemd_host
fi

echo
echo "Summary after $SECONDS s. The logs are in $logs."
status=0
for log in "$logs"/*.log; do
    verdict=passed
    [[ -e ${log%.log}.passed ]] || verdict=FAILED status=1
    printf '%s  %-13s %s\n' "$verdict" "$(basename "$log" .log)" "$(tail -n 1 "$log")"
done
exit "$status"
