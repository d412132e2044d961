# shellcheck shell=bash
# Finds an interpreter that has the requirements, or makes one. Expects $here, the checkout.

has_requirements() {  # PYTHON REQUIREMENTS_FILE ...
    local python=$1
    shift
    "$python" "$here/pcngd/shell/has_requirements.py" "$@" >/dev/null 2>&1
}

has_usable_torch() {  # PYTHON
    has_requirements "$1" <(grep '^torch>' "$here/requirements.txt") && "$1" -c 'import torch' 2>/dev/null
}

find_python() {  # REQUIREMENTS_FILE ...; sets PYTHON
    if [ -n "${PYTHON:-}" ]; then
        command -v "$PYTHON" >/dev/null || refuse "PYTHON=$PYTHON is no program; give the path of an interpreter."
        return
    fi
    for PYTHON in python3 "$here/.venv/bin/python"; do
        has_requirements "$PYTHON" "$@" && return
    done
    install_requirements "$@"
}

install_requirements() {  # REQUIREMENTS_FILE ...; into .venv, whose interpreter is $PYTHON
    local file venv=$here/.venv kept=()
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        refuse "python3 must be 3.11 or newer; install it, or set PYTHON to such an interpreter."
    echo "python3 lacks some requirements: installing them in $venv. This happens once, and may take a few minutes."
    python3 -m venv "$venv" || refuse "python3 cannot create $venv; on Debian and Ubuntu, install python3-venv."
    # A torch that is already there was built for this machine's GPU, and takes gigabytes. So .venv borrows python3's
    # packages, and gets only those that are missing or too old. python3's own environment is never changed.
    if ! has_usable_torch "$PYTHON" && has_usable_torch python3; then
        python3 "$here/pcngd/shell/lend_packages.py" \
            >"$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
    fi
    if has_usable_torch "$PYTHON"; then
        kept=("torch==$("$PYTHON" -c 'from importlib.metadata import version; print(version("torch"))')")
        echo "Keeping the installed ${kept[0]}."
    fi
    for file in "$@"; do
        "$PYTHON" -m pip install --quiet --disable-pip-version-check -r "$file" ${kept[@]+"${kept[@]}"} ||
            refuse "installing $file failed; mend what pip reports above, and run this again."
    done
    "$PYTHON" -c 'import torchvision' 2>/dev/null ||
        echo "warning: torchvision does not fit this build of torch, so downloads and its networks will fail;" \
            "install it from where torch came (see pytorch.org), with $PYTHON -m pip." >&2
}

refuse() {
    printf 'error: %s\n' "$1" >&2
    exit 2
}
