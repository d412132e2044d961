#!/usr/bin/env bash
# Two classes of CIFAR-10, with 5,000 and 714 examples.
# shellcheck source=experiments/set-ups/budgets.sh
. "$(dirname -- "$0")/budgets.sh"

export Dataset=CIFAR10 Imbalance=7 BS=64
compare "SGD:0.03 SGD+O:0.03 PCNSGD:0.3 PCNSGD+O:0.1" --classes automobile,truck --measurements 40

if [ "$size" = cpu ]; then  # the rules that pass over all examples, which a CPU affords only here
    search_each PCNSGD+R:0.03 --classes automobile,truck --refresh 20 --steps 2000 --measurements 40 \
        --even-measurements 8 "${cheap_measures[@]}"
    export FolderName=$FolderName-whole-set BS=256
    search_each "GD:0.1 PCNGD:1 BISECTION:0.03" --classes automobile,truck --steps 80 --measure-every 4 \
        "${cheap_measures[@]}"
fi
