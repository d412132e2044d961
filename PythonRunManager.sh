#!/usr/bin/env bash
# Runs replicas i1 to i2 of every combination of the settings below.
#
#   ./PythonRunManager.sh i1 i2 [--dry-run] [options for MainBlock.py ...]
#
# Edit the settings here, or give them in the environment:
#
#   LR="0.1 0.01" Dataset=CIFAR10 ./PythonRunManager.sh 1 3

: "${FolderName:=Results}"    # where results go
: "${DataFolder:=Data}"       # where the data are, or get downloaded to

# Each of these is a list, with spaces between its values. `./PythonRunManager.sh --list` gives the names.
: "${Dataset:=}"              # Empty: a demonstration on Digits, for 100 epochs unless an option gives a budget
: "${Architecture:=auto}"     # auto: MultiPerceptron for a Table, else CNN
: "${Algorithm:=SGD PCNSGD}"
: "${LR:=0.05}"               # learning rate; auto searches it for each method on validation data
: "${BS:=128}"                # batch size, over all classes
: "${GF:=0}"                  # channels in each GroupNorm group; 0: no GroupNorm
: "${DP:=0}"                  # dropout probability; 0: no dropout
: "${Imbalance:=}"            # class 0 over the last class, or "none". Empty: 10 for the built-in sets, else none
: "${Vary:=}"                 # lists for any other options, as in "momentum=0|0.9 schedule=constant|cosine"

: "${Seed:=}"                 # replica i gets Seed + i. Empty: drawn once, and kept in FolderName
: "${Jobs:=1}"                # runs at a time, spread over the GPUs or the cores
: "${PYTHON:=}"               # the interpreter. Empty: python3 if it has the requirements, else .venv

set -f  # the lists are split at spaces, and never matched against file names
script=${BASH_SOURCE[0]}
while [ -L "$script" ]; do
    target=$(readlink "$script")
    case $target in /*) script=$target ;; *) script=$(dirname "$script")/$target ;; esac
done
here=${PCNGD_HOME:-$(CDPATH='' cd -- "$(dirname -- "$script")" && pwd)}
# shellcheck source=pcngd/shell/python.sh
. "$here/pcngd/shell/python.sh"
name=${PCNGD_HOME:+pcngd-sweep} && name=${name:-$0}
usage="usage: $name i1 i2 [--dry-run] [options for MainBlock.py ...]"

for word in "$@"; do
    case $word in -h | --help) . "$here/pcngd/shell/help.sh" && print_help && exit ;; esac
done
case ${1:-} in
    --list) find_python "$here/requirements.txt" && exec "$PYTHON" "$here/MainBlock.py" "$@" ;;
esac
[ $# -ge 2 ] || refuse "give the first and the last replica; $usage"
[[ $1 =~ ^[0-9]{1,18}$ && $2 =~ ^[0-9]{1,18}$ ]] || refuse "i1 and i2 must be whole numbers from 0, not '$1' and '$2'; $usage"
first=$((10#$1)) last=$((10#$2))
[ "$first" -le "$last" ] || refuse "i1 ($first) is above i2 ($last); give the lower replica first."
for list in Architecture Algorithm LR BS GF DP; do
    [[ ${!list} = *[![:space:]]* ]] || refuse "$list is blank; give at least one value."
done
[[ $Imbalance = *[![:space:]]* ]] || Imbalance=usual
case $FolderName in -*) FolderName=./$FolderName ;; esac
shift 2
if [[ $Dataset != *[![:space:]]* ]]; then
    Dataset=Digits
    set -- --epochs 100 "$@"  # the usual 10 epochs of so few examples are only 40 steps
fi

combinations() {
  for ((i = first; i <= last; i++)); do
    for dataset in $Dataset; do
      for imbalance in $Imbalance; do
        for architecture in $Architecture; do
          for algorithm in $Algorithm; do
            for lr in $LR; do
              for bs in $BS; do
                for gf in $GF; do
                  for dp in $DP; do
                    printf '%s\0' "$i" "$FolderName" "$dataset" "$architecture" "$DataFolder" "$lr" "$bs" "$gf" "$dp" \
                      "$algorithm" "$imbalance"
                  done
                done
              done
            done
          done
        done
      done
    done
  done
}

# Each combination becomes one call of
#   MainBlock.py i FolderName Dataset Architecture DataFolder LR BS GF DP --algorithm … --seed … --imbalance … [options]
find_python "$here/requirements.txt"
export PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH}
exec "$PYTHON" -P -m pcngd.cli.sweep "$Jobs" "$Seed" "$Vary" "$@" < <(combinations)
