#!/usr/bin/env bash
# CIFAR-100's 20 superclasses, each 0.85 of the one before: from 2,500 examples to 113.
# shellcheck source=experiments/set-ups/budgets.sh
. "$(dirname -- "$0")/budgets.sh"

export Dataset=CIFAR100 Imbalance=21.93 BS=60
problem=(--classes superclasses --tau-threshold 0.15)
compare "${problem[@]}"

add_rates SGD 0.03 "${problem[@]}"  # the search gives it a rate at which only the first replica trains well
