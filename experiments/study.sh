# What every study begins with. A study is called as
#
#   experiments/NAME.sh DataFolder [cpu|gpu] [options for the runner, such as --dry-run]
#
# and goes on where it stopped. FolderName, Jobs, LR and Replicas ("1 3") may be set in the environment.

experiments=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
[[ ${2:-} != -* ]] || set -- "$1" cpu "${@:2}"
size=${2:-cpu}
if [[ ${1:--} = -* || $size != [cg]pu ]]; then
    echo "usage: $0 DataFolder [cpu|gpu] [options]" >&2 && exit 2
fi
given_rates=${LR:-}
export DataFolder=$1 Seed=2023 Architecture=CNN LR=${LR:-auto} GF=0 DP=0
export FolderName=${FolderName:-Results/$(basename "$0" .sh)$([ "$size" = cpu ] || echo -gpu)}
options=(--wandb off --device "$([ "$size" = cpu ] && echo cpu || echo cuda)" "${@:3}")

# A run that diverges is a result, so the study goes on after one, and tells of it by its exit status.
failed=0
trap 'exit $(($? > failed ? $? : failed))' EXIT
sweep() {
    # shellcheck disable=SC2086
    "$experiments/../PythonRunManager.sh" ${Replicas:-1 3} "$@" "${options[@]}" || failed=$?
    [ $failed -le 1 ] || exit
}

# search_from RATE [options]: a sweep whose search starts at the rate that is known from earlier runs.
search_from() {
    LR=${given_rates:-auto:$1} sweep "${@:2}"
}

# shrink_on_a_cpu NAME SIDE: the size cpu trains on a copy of CIFAR with smaller images (benchmarks/small_cifar.py).
shrink_on_a_cpu() {
    [ "$size" = cpu ] || return 0
    local copy=$FolderName/$1-$2x$2.npz
    [ -e "$copy" ] || python_module benchmarks.small_cifar "$DataFolder" "$1" "$2" "$copy"
    export Dataset=Arrays DataFolder=$copy
}

# Runs a module of the checkout, but not in a dry run.
python_module() {
    [[ " ${options[*]} " != *" --dry-run "* ]] || return 0
    local here=$experiments/..
    # shellcheck source=pcngd/shell/python.sh
    . "$here/pcngd/shell/python.sh"
    find_python "$here/requirements.txt"
    PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} "$PYTHON" -m "$@" || exit
}
