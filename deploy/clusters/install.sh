#!/usr/bin/env bash
# Installs the checkout that holds this script into ~/.eyrie/venv.
#
#     install.sh head [PACKAGE...]    takes the tested versions, and notes what it installed
#     install.sh worker               takes the head's versions, however much later it joins
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
checkout=$here/../..
role=${1:?give head or worker}
shift
# shellcheck source=deploy/clusters/environment.sh
source "$here/environment.sh"

python=${EYRIE_PYTHON:-python3}
pip=~/.eyrie/venv/bin/pip
versions=~/.eyrie/versions.txt

if [[ ! -x $pip ]]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and
        "Eyrie needs Python 3.11 or newer: name one as EYRIE_PYTHON in ~/.eyrie/node.env")'
    "$python" -m venv ~/.eyrie/venv
fi

rm -rf "$checkout/build"  # setuptools would reuse what an earlier install left there
if [[ $role == head ]]; then
    "$pip" install --progress-bar off --constraint "$checkout/deploy/constraints.txt" "$checkout" "$@"
    "$pip" list --format freeze --exclude eyrie-serve > "$versions"
else
    "$pip" install --progress-bar off --constraint "$versions" "$checkout" "$@"
fi
