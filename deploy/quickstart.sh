#!/bin/bash
# Installs Caisson, starts it, and runs the example in a sandbox: sudo deploy/quickstart.sh
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."
source deploy/progress.sh

caisson=$PWD/.venv/bin/caisson
link=/usr/local/bin/caisson

start() {
    .venv/bin/python -m caisson_host.commands.unit_file deploy/systemd/caisson.service "$caisson" &&
        "$caisson" up --detach
}

example() {
    result=$(env -u CAISSON_URL -u CAISSON_API_KEY .venv/bin/python examples/analyse_csv.py)
}

step "Installing Caisson" 35 150 deploy/install.sh

# Another program of that name, or another checkout's link, is left alone.
[[ -e $link ]] || ln -sfn "$caisson" "$link"
command=caisson
[[ $link -ef $caisson ]] || printf -v command %q "$caisson"

step "Starting Caisson" 45 3 start
# Where it listens, on which driver, and any warning.
sed '/^Starting /d; /^Still waiting /d' "$step_output" >&2

step "Running examples/analyse_csv.py" 100 15 example
[[ -z ${SUDO_UID-} ]] || chown --no-dereference "$SUDO_UID:$SUDO_GID" chart.png

sudo="sudo ${CAISSON_HOME:+CAISSON_HOME=$(printf %q "$CAISSON_HOME") }"
cat <<END

$result

Caisson is still running. Next:

  eval "\$($sudo$command env)"    # lets this shell use it without sudo
  $command run -- python3 -c 'print(6*7)'
  $sudo$command down
END
