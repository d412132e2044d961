# shellcheck shell=bash
# Finds an interpreter that has the requirements, or makes one. Expects $here, the checkout.

has_requirements() {  # PYTHON REQUIREMENTS_FILE ...
    local python=$1
    shift
    "$python" "$here/pcngd/shell/has_requirements.py" "$@" >/dev/null 2>&1
}

find_python() {  # REQUIREMENTS_FILE ...; sets PYTHON
    local file venv=$here/.venv
    if [ -n "${PYTHON:-}" ]; then
        command -v "$PYTHON" >/dev/null || refuse "PYTHON=$PYTHON is no program; give the path of an interpreter."
        return
    fi
    for PYTHON in python3 "$venv/bin/python"; do
        has_requirements "$PYTHON" "$@" && return
    done
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        refuse "python3 must be 3.11 or newer; install it, or set PYTHON to such an interpreter."
    echo "python3 lacks the requirements: installing them in $venv. This happens once, and takes a few minutes."
    python3 -m venv "$venv" || refuse "python3 cannot create $venv; on Debian and Ubuntu, install python3-venv."
    for file in "$@"; do
        "$PYTHON" -m pip install --quiet --disable-pip-version-check -r "$file" ||
            refuse "installing $file failed; mend what pip reports above, and run this again."
    done
}

refuse() {
    printf 'error: %s\n' "$1" >&2
    exit 2
}
