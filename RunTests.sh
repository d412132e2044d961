#!/usr/bin/env bash
# Runs the tests, installing what they need first. Arguments go to pytest.
set -eu
here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
# shellcheck source=pcngd/shell/python.sh
. "$here/pcngd/shell/python.sh"
find_python "$here/requirements.txt" "$here/requirements-test.txt"
cd "$here"
exec "$PYTHON" -m pytest -n 2 "$@"
