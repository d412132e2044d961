#!/usr/bin/env bash
# Runs replicas i1 to i2 of every combination of the settings below.
#
#   ./PythonRunManager.sh i1 i2 [options for MainBlock.py ...]
#
# Edit the settings here, or give them in the environment:
#
#   LR="0.1 0.01" Dataset=CIFAR10 ./PythonRunManager.sh 1 3

: "${FolderName:=Results}"    # where results go
: "${DataFolder:=Data}"       # where the data are, or get downloaded to

# Each of these is a list, with spaces between its values.
: "${Dataset:=Digits}"        # Digits CIFAR10 CIFAR100 MNIST FashionMNIST Arrays ImageFolder Table ColoredMNIST PACS DomainFolder
: "${Architecture:=CNN}"      # Linear MultiPerceptron CNN VGG16 ResNet18 ResNet32 MLP:200x200 timm:NAME
: "${Algorithm:=SGD PCNSGD}"  # GD SGD SGD+O PCNGD PCNSGD PCNSGD+O PCNSGD+R; more in docs/clients.md and docs/domains.md
: "${LR:=0.3 0.1}"            # learning rate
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
# shellcheck source=pcngd/shell/sweep.sh
. "$here/pcngd/shell/sweep.sh"

{  # read whole before it runs, so that this file can be edited during a sweep
begin_sweep "$@"
shift 2

for ((i = first; i <= last; i++)); do
  for dataset in $Dataset; do
    for imbalance in $(imbalances_for "$dataset"); do
      for architecture in $Architecture; do
        for algorithm in $Algorithm; do
          for lr in $LR; do
            for bs in $BS; do
              for gf in $GF; do
                for dp in $DP; do
                  for varied in "${variations[@]}"; do
                    # shellcheck disable=SC2206
                    options=(--algorithm "$algorithm" --seed $((Seed + i)) $varied)
                    [ "$imbalance" = none ] || options+=(--imbalance "$imbalance")
                    launch "replica $i: $dataset imbalance=$imbalance $architecture $algorithm LR=$lr BS=$bs GF=$gf DP=$dp$varied" \
                      "$PYTHON" "$here/MainBlock.py" "$i" "$FolderName" "$dataset" "$architecture" "$DataFolder" \
                      "$lr" "$bs" "$gf" "$dp" "${options[@]}" "$@"
                  done
                done
              done
            done
          done
        done
      done
    done
  done
done

end_sweep
}
