#!/usr/bin/env bash
# The rules that pass over the whole training set at every step, on 1,400 automobiles and 200 trucks of 8×8 pixels.
# A CPU affords them only on so small a problem. The set-ups run them at full size under their size gpu.
# shellcheck source=experiments/set-ups/budgets.sh
. "$(dirname -- "$0")/set-ups/budgets.sh"

export Dataset=CIFAR10 Imbalance=7
shrink_on_a_cpu CIFAR10 8
problem=(--classes automobile,truck --majority 1400 --measurements 16 --even-measurements 20 "${cheap_measures[@]}")

BS=256 search_each "GD:0.1 PCNGD:1 BISECTION:0.03" "${problem[@]}" --steps 400

# PCNSGD+R in both its forms, exact and with old whole-set gradients, beside the rules that need no such pass.
export FolderName=$FolderName-rescaled BS=64
problem+=(--steps 1000)
search_each "SGD:0.03 SGD+O:0.03 PCNSGD:0.3 PCNSGD+O:0.1" "${problem[@]}"
Vary="refresh=1|20" search_each PCNSGD+R:0.03 "${problem[@]}"
search_each PCNSGD+R:0.3 "${problem[@]}" --rescale product
