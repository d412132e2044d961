# shellcheck shell=bash disable=SC2154
# What PythonRunManager.sh does around its loops: checks, the seed, the pool of jobs, the summary.
# It keeps to bash 3.2, which macOS ships.

# shellcheck source=pcngd/shell/python.sh
. "$here/pcngd/shell/python.sh"

begin_sweep() {
    local name usage="usage: $0 i1 i2 [options for MainBlock.py ...]"
    case ${1:-} in -h | --help)
        sed -n '2,/^set -f/p' "$script" | sed '$d'
        exit 0 ;;
    esac
    [ $# -ge 2 ] || refuse "give the first and the last replica; $usage"
    if ! is_count "$1" || ! is_count "$2"; then
        refuse "i1 and i2 must be whole numbers from 0, not '$1' and '$2'; $usage"
    fi
    first=$((10#$1)) last=$((10#$2))
    [ "$first" -le "$last" ] || refuse "i1 ($first) is above i2 ($last); give the lower replica first."
    if ! is_count "$Jobs" || [ "$Jobs" -lt 1 ]; then refuse "Jobs must be a whole number from 1, not '$Jobs'."; fi
    [ -z "$Seed" ] || is_count "$Seed" || refuse "Seed must be a whole number from 0, not '$Seed'."
    for name in Dataset Architecture Algorithm LR BS GF DP; do
        [[ ${!name} = *[![:space:]]* ]] || refuse "$name is blank; give at least one value."
    done
    Jobs=$((10#$Jobs))
    note_overrides "${@:3}"
    list_variations "${@:3}"
    case $FolderName in \~/*) FolderName=$HOME/${FolderName#??} ;; -*) FolderName=./$FolderName ;; esac

    find_python "$here/requirements.txt"
    scratch=$(mktemp -d) || exit 1
    trap 'rm -rf "$scratch"' EXIT
    trap 'stop_sweep 130' INT
    trap 'stop_sweep 143' TERM
    trap 'stop_sweep 129' HUP
    export PCNGD_REFUSALS=$scratch/refusals
    choose_seed
    [ "$Jobs" -eq 1 ] || find_devices
    started=0 refused=0 failures=() pids=() labels=()
}

note_overrides() {  # an option wins over its variable, whose list would only repeat the same run
    while [ $# -gt 0 ]; do
        case $1 in --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;; esac
        # shellcheck disable=SC2034
        case $1 in
            --algorithm) Algorithm=${2:-$Algorithm} ;;
            --imbalance) Imbalance=none ;;
            --seed) [ "$first" -eq "$last" ] || echo "warning: --seed makes all replicas the same run; set Seed instead." >&2 ;;
        esac
        shift
    done
}

list_variations() {  # sets variations: every combination of Vary's lists, as options
    local entry name value earlier longer
    variations=("")
    for entry in $Vary; do
        [[ $entry =~ ^-*([a-z][a-z_-]*)=.*[^|] ]] || refuse "Vary takes words such as 'momentum=0|0.9', not '$entry'."
        name=--${BASH_REMATCH[1]//_/-} longer=()
        case $name in --algorithm | --imbalance | --seed) refuse "$name has a variable of its own; take it out of Vary." ;; esac
        case " $* ${variations[0]}" in *" $name"[\ =]*) refuse "$name is given twice; list all its values once, in Vary." ;; esac
        for earlier in "${variations[@]}"; do
            for value in $(printf %s "${entry#*=}" | tr '|' ' '); do longer+=("$earlier $name=$value"); done
        done
        variations=("${longer[@]}")
    done
}

is_count() { [[ $1 =~ ^[0-9]{1,18}$ ]]; }

imbalances_for() {
    case $Imbalance in *[![:space:]]*) printf '%s\n' "$Imbalance" && return ;; esac
    # Only the balanced sets are cut unasked.
    case $(printf %s "$1" | tr '[:upper:]' '[:lower:]') in
        digits | cifar10 | cifar100 | mnist | fashionmnist) echo 10 ;;
        *) echo none ;;
    esac
}

choose_seed() {
    local draft
    seed_file=$FolderName/sweep_seed.txt
    if [ ! -e "$seed_file" ]; then
        [ -d "$FolderName" ] || made_folder=yes
        draft=$(mkdir -p "$FolderName" 2>/dev/null && mktemp "$seed_file.XXXXXX" 2>/dev/null) ||
            refuse "cannot write to $FolderName; choose another FolderName."
        echo "${Seed:-$(((($(date +%s) % 100000) * 32768 + RANDOM) % 2000000000))}" >"$draft"
        chmod a+r "$draft"
        # A link fails where the file exists, so sweeps that start together agree on one seed.
        if ln "$draft" "$seed_file" 2>/dev/null || { [ ! -e "$seed_file" ] && mv "$draft" "$seed_file"; }; then
            made_seed=yes
        fi
        rm -f "$draft"
    fi
    [ -n "$Seed" ] || Seed=$(tr -d '[:space:]' <"$seed_file")
    is_count "$Seed" || refuse "$seed_file does not hold a seed; set Seed, or restore the file."
    Seed=$((10#$Seed))
}

find_devices() {
    local cores
    cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > Jobs ? cores / Jobs : 1))}
    # shellcheck disable=SC2207
    gpus=($(echo "${CUDA_VISIBLE_DEVICES-$(nvidia-smi --query-gpu=uuid --format=csv,noheader 2>/dev/null | grep ^GPU-)}" | tr , ' '))
}

launch() {  # LABEL COMMAND ...
    local slot label=$1
    shift
    wait_for_slot
    started=$((started + 1))
    labels[slot]=$label
    if [ "$Jobs" -eq 1 ]; then
        [ "$started" -eq $((refused + 1)) ] || echo
        "$@" </dev/null &
    else
        echo "[$started] $label"
        mkfifo "$scratch/$started"
        prefix_lines "[$started] " <"$scratch/$started" &
        (
            [ ${#gpus[@]} -eq 0 ] || export CUDA_VISIBLE_DEVICES=${gpus[slot % ${#gpus[@]}]}
            exec "$@"
        ) </dev/null >"$scratch/$started" 2>&1 &
    fi
    pids[slot]=$!
}

prefix_lines() {
    local line
    trap '' INT TERM  # a run that is stopped still has something to say
    while IFS= read -r line || [ -n "$line" ]; do printf '%s%s\n' "$1" "$line"; done
}

wait_for_slot() {  # sets slot
    while :; do
        for ((slot = 0; slot < Jobs; slot++)); do
            if [ "$Jobs" -eq 1 ] || [ -z "${pids[slot]:-}" ] || ! kill -0 "${pids[slot]}" 2>/dev/null; then
                collect "$slot"
                return
            fi
        done
        sleep 0.1
    done
}

collect() {  # SLOT
    local status=0
    [ -n "${pids[$1]:-}" ] || return 0
    wait "${pids[$1]}" || status=$?
    pids[$1]=
    case $status in
        0) ;;
        130) stop_sweep 130 ;;
        2) refused=$((refused + 1)) failures+=("${labels[$1]} (refused)") ;;
        *) failures+=("${labels[$1]} (exit status $status)") ;;
    esac
}

stop_sweep() {  # STATUS
    local pid
    trap '' INT TERM HUP
    for pid in "${pids[@]}"; do [ -z "$pid" ] || kill -TERM "$pid" 2>/dev/null; done
    wait
    echo "The sweep was stopped. The same command goes on from here." >&2
    exit "$1"
}

end_sweep() {
    local slot
    for ((slot = 0; slot < Jobs; slot++)); do collect "$slot"; done
    wait
    if [ "$refused" -eq "$started" ]; then
        # Nothing ran, so leave nothing behind, unless another sweep has come to rely on the seed.
        if [ -n "${made_seed:-}" ] && [ "$(ls -A "$FolderName")" = sweep_seed.txt ]; then
            rm -f "$seed_file"
            [ -z "${made_folder:-}" ] || rmdir "$FolderName"
        fi
        exit 2
    fi
    printf '\n%d of %d runs are done, in %s\n' $((started - ${#failures[@]})) "$started" "$FolderName"
    [ ${#failures[@]} -eq 0 ] && exit 0
    printf 'Failed:\n' >&2
    printf '  %s\n' "${failures[@]}" >&2
    [ "$refused" -eq ${#failures[@]} ] && exit 2
    exit 1
}
