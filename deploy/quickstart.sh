#!/bin/bash
# Installs Caisson, starts it, and runs the example in a sandbox: sudo deploy/quickstart.sh
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."

deploy/install.sh

caisson=$PWD/.venv/bin/caisson
link=/usr/local/bin/caisson
# Another program of that name, or another checkout's link, is left alone.
[[ -e $link ]] || ln -sfn "$caisson" "$link"
command=$caisson
[[ ! $link -ef $caisson ]] || command=caisson

"$caisson" up --detach

echo "Running examples/analyse_csv.py. The first run builds the guest's images."
env -u CAISSON_URL -u CAISSON_API_KEY .venv/bin/python examples/analyse_csv.py
[[ -z ${SUDO_UID-} ]] || chown --no-dereference "$SUDO_UID:$SUDO_GID" chart.png

sudo="sudo ${CAISSON_HOME:+CAISSON_HOME=$CAISSON_HOME }"
cat <<END

The sandbox drew $PWD/chart.png, and Caisson is still running. Next:

  eval "\$($sudo$command env)"    # lets this shell use it without sudo
  $command run -- python3 -c 'print(6*7)'
  $sudo$command down
END
