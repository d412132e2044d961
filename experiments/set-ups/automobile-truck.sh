#!/usr/bin/env bash
# Two classes of CIFAR-10, with 5,000 and 714 examples.
# shellcheck source=experiments/set-ups/budgets.sh
. "$(dirname -- "$0")/budgets.sh"

export Dataset=CIFAR10 Imbalance=7 BS=64
compare --classes automobile,truck --measurements 40

if [[ $size = cpu && -z ${Rules:-} ]]; then  # the rules that pass over all examples, which a CPU affords only here
    Algorithm=PCNSGD+R sweep --classes automobile,truck --refresh 20 --steps 2000 --measurements 40 \
        --even-measurements 8 "${cheap_measures[@]}"
    export FolderName=$FolderName-whole-set BS=256
    whole_set=(--classes automobile,truck --steps 80 --measure-every 4 "${cheap_measures[@]}")
    Algorithm="GD PCNGD BISECTION" LR=auto:0.1 sweep "${whole_set[@]}"
    # The search gives BISECTION an unstable rate, because the first replica stalls at the stable ones.
    Algorithm=BISECTION LR="0.01 0.03" sweep "${whole_set[@]}"
fi
